"""Many models ask whether a size is 1 and then do the same. That is not worth another export."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from castiron._frontends.torch.model import TorchModel
from castiron._frontends.torch.shared_state import changes_more, with_own_weights
from castiron._ir.conditions import holds_at, points_of, select, spread
from castiron._ir.graph import Guard
from castiron._ir.sizes import symbols
from castiron._verify.probes import Point, example_point, inputs_at
from castiron._verify.reference import Reference, ReferenceFails

_VIEWS = frozenset(
    """contiguous expand expand_as flatten narrow reshape squeeze unflatten unsqueeze view
    __getitem__""".split()
)


def without_idle_decisions(captured: TorchModel) -> TorchModel:
    """Drops the guards that such questions left."""
    graph, example = captured.graph, example_point(captured)

    def is_idle(guard: Guard) -> bool:
        points = points_of(symbols(guard.holds), [guard.holds])
        broken = select(points, ~holds_at(guard.holds, points))
        only_at_one = np.any([values == 1 for values in broken.values()], axis=0)
        if not (only_at_one.size and only_at_one.all()):
            return False
        return all(_same_at_one(captured, point) for point in spread(broken, example or {}))

    if graph.state or not graph.guards:
        return captured
    traced = replace(captured, graph=replace(graph, guards=()))
    example = example_point(traced)
    kept = (g for g in graph.guards if not (example and g.is_traced and is_idle(g)))
    return replace(captured, graph=replace(graph, guards=tuple(kept)))


def _same_at_one(captured: TorchModel, point: Point) -> bool:
    """Whether the model makes the same calls as at 2, and the graph gives its answers."""
    larger = {s: min(max(size, 2), s.upper) for s, size in point.items()}
    seeded = torch.Generator().manual_seed(0)

    def varied(x: torch.Tensor) -> torch.Tensor:
        return x + torch.rand(x.shape, generator=seeded).to(x) if x.is_floating_point() else x

    calls = []
    try:
        for sizes in (larger, point):
            reference = Reference(
                with_own_weights(captured), list(map(varied, inputs_at(captured, sizes)))
            )
            with _Calls() as made:
                _ = reference.answers
            calls.append(made.calls)
    except ReferenceFails:
        return False
    are_alike = len(calls[0]) == len(calls[1]) and all(map(_Call.is_like, *calls))
    is_right = are_alike and bool(reference.fits_graph)
    return is_right and not changes_more(captured, reference.first_inputs)


@dataclass(frozen=True)
class _Call:
    name: str
    numbers: tuple[float, ...]
    keeps_shape: bool  # and has one; or else its integers may be sizes

    def is_like(self, other: "_Call") -> bool:
        ours, theirs = (
            [x.name, *(repr(n) for n in x.numbers if self.keeps_shape or isinstance(n, float))]
            for x in (self, other)
        )
        return ours == theirs


class _Calls(TorchFunctionMode):
    """Notes each call that computes, since one input may not show a difference, as in a clamp."""

    def __init__(self) -> None:
        self.calls: list[_Call] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if (result is None or torch.is_tensor(result)) and func.__name__ not in _VIEWS:
            operands = [*args, *(kwargs or {}).values()]
            shapes = [x.shape for x in (result, *operands[:1]) if torch.is_tensor(x)]
            numbers = tuple(x for x in operands if type(x) in (int, float))
            self.calls.append(_Call(func.__name__, numbers, shapes[:1] == shapes[1:] != [()]))
        return result
