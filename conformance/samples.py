"""An OpInfo entry's samples, and one module that runs them all on tensors given at run time."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

MOST_SAMPLES = 10


@dataclass(frozen=True)
class Sample:
    function: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def tensors(self) -> list[Tensor]:
        """Fresh copies, since some operators write to their arguments."""
        leaves = pytree.tree_leaves((self.args, self.kwargs))
        return [leaf.detach().clone() for leaf in leaves if isinstance(leaf, Tensor)]

    def call(self, tensors: Sequence[Tensor]) -> list[Any]:
        given = iter(tensors)
        is_tensor = Tensor.__instancecheck__
        args, kwargs = pytree.tree_map(
            lambda leaf: next(given) if is_tensor(leaf) else leaf,
            (self.args, self.kwargs),
            is_leaf=lambda item: isinstance(item, torch.Size),
        )
        return [x for x in pytree.tree_leaves(self.function(*args, **kwargs)) if x is not None]


class Batch(nn.Module):
    """Takes a list of tensors for each sample, and returns a list of results for each."""

    def __init__(self, samples: Sequence[Sample]) -> None:
        super().__init__()
        self.samples = samples
        self.eval()

    def arguments(self) -> tuple[list[Tensor], ...]:
        return tuple(sample.tensors() for sample in self.samples)

    def forward(self, *tensors: list[Tensor]) -> list[list[Any]]:
        return [sample.call(own) for sample, own in zip(self.samples, tensors, strict=True)]


def draw_samples(entry: Any, dtype: torch.dtype) -> list[Sample]:
    """A seeded choice among the samples. One that PyTorch itself rejects has no right answer."""
    torch.manual_seed(0)
    every = list(entry.sample_inputs("cpu", dtype))
    random.Random(entry.full_name).shuffle(every)
    drawn: list[Sample] = []
    for given in every:
        sample = Sample(entry.op, (given.input, *given.args), given.kwargs)
        try:
            sample.call(sample.tensors())
        except Exception:
            continue
        drawn.append(sample)
        if len(drawn) == MOST_SAMPLES:
            break
    return drawn
