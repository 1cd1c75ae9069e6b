"""Gives a region's results a backward pass, which runs the region again in PyTorch.

So inference is fast even where the caller has not turned gradients off.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

Function = Callable[..., Sequence[Tensor]]


@dataclass(frozen=True)
class Differentiable:
    eager: Function
    weights: Collection[int]  # among its inputs
    requires_grad: Sequence[bool]  # of each result

    def __call__(self, compiled: Function, inputs: Sequence[Any]) -> Any:
        # Eager autograd may not have needed an input, which the model is then free to overwrite, or
        # to have made in inference mode.
        def needs_copy(place: int, x: Any) -> bool:
            return isinstance(x, Tensor) and (place not in self.weights or x.is_inference())

        kept = (x.clone() if needs_copy(place, x) else x for place, x in enumerate(inputs))
        return _Recomputed.apply(self, compiled, *kept)


class _Recomputed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, region: Differentiable, compiled: Function, *inputs: Any) -> Any:
        ctx.region = region
        ctx.numbers = {place: x for place, x in enumerate(inputs) if not isinstance(x, Tensor)}
        ctx.save_for_backward(*(x if isinstance(x, Tensor) else None for x in inputs))
        ctx.set_materialize_grads(False)
        results = tuple(compiled(*inputs))
        pairs = zip(results, region.requires_grad, strict=True)
        ctx.mark_non_differentiable(*(x for x, requires_grad in pairs if not requires_grad))
        return results

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> Any:
        inputs = [ctx.numbers.get(place, x) for place, x in enumerate(ctx.saved_tensors)]
        wanted = [place for place, needs in enumerate(ctx.needs_input_grad[2:]) if needs]
        with torch.enable_grad(), torch.autocast("cpu", enabled=False):
            for place in wanted:  # a view has neither the input's hooks nor its other readers
                inputs[place] = inputs[place].view_as(inputs[place])
            results = ctx.region.eager(*inputs)
        pairs = zip(results, gradients, strict=True)
        given = {x: gradient for x, gradient in pairs if gradient is not None and x.requires_grad}
        found = torch.autograd.grad(
            list(given),
            [inputs[place] for place in wanted],
            list(given.values()),
            create_graph=torch.is_grad_enabled(),
            allow_unused=True,
        )
        return None, None, *map(dict(zip(wanted, found, strict=True)).get, range(len(inputs)))
