"""Makes the exports of one model agree on its state, whatever sizes its calls have in a row.

Each export knows only calls of its own size. It takes for a constant what only another size
changes, and drops a change that only another size reads.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from castiron._frontends.torch.model import TorchModel
from castiron._frontends.torch.side_effects.export import cannot_keep
from castiron._frontends.torch.side_effects.isolation import isolation_of
from castiron._frontends.torch.side_effects.opaque import Unreadable
from castiron._frontends.torch.side_effects.phases import UNFIT, marks_of
from castiron._frontends.torch.side_effects.rehearsal import Rehearsal, Unsettled
from castiron._frontends.torch.side_effects.slots import slots_of
from castiron._frontends.torch.sources import copy_arguments, copy_module
from castiron._frontends.torch.state import is_nameless
from castiron._reference.model import Inputs
from castiron._support.errors import CompileError
from castiron._verify.probes import inputs_at, probe_points

Merged = tuple[TorchModel, list[TorchModel]]  # and the exports that it was made of

_BY_SIZE = f"it depends on the sizes of earlier calls, and {UNFIT}"


@dataclass(frozen=True)
class SharedState:
    """What every export must take for state."""

    paths: frozenset[str] = frozenset()  # of what the model keeps in Python
    written: frozenset[str] = frozenset()  # the names, in the exports, of the tensors written to


def with_shared_state(capture: Callable[[SharedState], Merged]) -> TorchModel:
    """Repeats `capture` until its exports agree. Mostly they do at once."""
    shared = SharedState()
    whole, parts = capture(shared)
    while True:
        if paths := _missing_paths(whole, parts, shared.paths):
            shared = SharedState(shared.paths | paths)
        elif written := _partly_written(parts) - shared.written:
            shared = SharedState(shared.paths, shared.written | written)
        else:
            return whole
        try:
            whole, parts = capture(shared)
        except CompileError as error:
            prints = [part.source.footprint for part in parts]
            if unfit := {path for x in prints for path in x.changed - x.fitting} - shared.paths:
                raise _cannot_share(whole, min(unfit)) from error
            raise


def with_own_weights(captured: TorchModel) -> TorchModel:
    """For a call at a size that no export has seen, where the model may write to a parameter."""

    def eager() -> nn.Module:
        module = captured.source.eager()
        isolation_of(module).writes_parameters = True
        return module

    return replace(captured, source=replace(captured.source, eager=eager))


def changes_more(captured: TorchModel, inputs: Inputs) -> bool:
    """Whether this call changes something in Python that a call with the example leaves alone."""
    module = copy_module(captured.source.eager(), share_parameters=False)
    args, kwargs = copy_arguments(captured.arguments(inputs))
    with torch.no_grad(), (isolation := isolation_of(module)).entered():
        before = marks_of(slots := slots_of(module, isolation))
        module(*args, **kwargs)
        after = marks_of(slots_of(module, isolation))
    changed = {path for path in slots | after if before.get(path) != after.get(path)}
    return not changed <= captured.source.footprint.changed


def _partly_written(parts: Sequence[TorchModel]) -> set[str]:
    names = [{str(x.value.name) for x in part.graph.state} for part in parts]
    partly = set.union(*names) - set.intersection(*names)
    for graph, write in ((part.graph, x) for part in parts for x in part.graph.writes):
        if write.target.name in partly and is_nameless(write.target.name):
            node = graph.producers.get(write.value)
            place = f"{node.origin}: " if node and str(node.origin) else ""
            raise CompileError(
                f"{place}at some sizes only, the model writes to a tensor that has no name, such "
                "as one in a closure. Register it with register_buffer."
            )
    return partly


def _missing_paths(
    whole: TorchModel, parts: Sequence[TorchModel], known: frozenset[str]
) -> set[str]:
    prints = [part.source.footprint for part in parts]
    changed = set.union(*(x.changed for x in prints))
    fitting = set.union(*(x.fitting for x in prints)) - known
    memories = [x.memory for x in prints if x.memory]
    kept = {path for memory in memories for phase in memory.phases for path in phase}
    # A counter that only some sizes advance may be read by the others, however late.
    counters = [x.counters for x in prints]
    uneven = set.union(*counters) - set.intersection(*counters)
    courses = [x.memory and (x.memory.phases, x.memory.again, x.memory.floors) for x in prints]
    if any(course != courses[0] for course in courses):
        if missing := (kept | uneven) - known or fitting:
            return missing
        left = sorted(changed - known or changed or kept)
    elif uneven - known:
        return uneven - known
    elif changed - kept:
        state = kept if memories else {str(x.value.name) for x in whole.graph.state}
        left = next(_left_by_other_sizes(whole, parts, state, changed - state), [])
        if not left or fitting.intersection(left):
            return fitting.intersection(left)
    else:
        return set()
    raise _cannot_share(whole, left[0])


def _cannot_share(whole: TorchModel, path: str) -> CompileError:
    return cannot_keep(whole.source.eager(), Unsettled(path, _BY_SIZE))


def _left_by_other_sizes(
    whole: TorchModel, parts: Sequence[TorchModel], state: set[str], changed: set[str]
) -> Iterator[list[str]]:
    """The paths, outside `state`, by which a call of one size changes a later call of another."""
    points = sorted(
        (x for x in probe_points(whole) if min(x.values()) > 0), key=lambda x: math.prod(x.values())
    )
    calls = [*(part.example for part in parts), *(inputs_at(whole, x) for x in points[:1])]
    later = _distinct(calls)
    # A table of a dynamic size is most often a cache, and not worth a call at the upper bounds.
    if not any(part.source.footprint.has_tables for part in parts):
        calls += (inputs_at(whole, x) for x in points[-1:])

    def example(inputs: Inputs) -> Callable[[], Any]:
        return functools.partial(copy_arguments, whole.arguments(list(map(_varied, inputs))))

    make = functools.partial(copy_module, whole.source.eager(), share_parameters=False)
    for second in later:
        rehearsal = Rehearsal(make, example(second), state, changed)
        for first in (x for x in _distinct(calls) if x is not second):
            with _unless_the_model_fails():
                if left := rehearsal.left_by(example(first)):
                    yield left


def _distinct(calls: Sequence[Inputs]) -> list[Inputs]:
    by_shapes: dict[Any, Inputs] = {}
    for inputs in calls:
        by_shapes.setdefault(tuple(x.shape for x in inputs), inputs)
    return list(by_shapes.values())


def _varied(tensor: torch.Tensor) -> torch.Tensor:
    """Zeros would hide a change of scale."""
    if not tensor.is_floating_point() or tensor.any():
        return tensor
    return torch.rand(tensor.shape, generator=torch.Generator().manual_seed(0)).to(tensor)


@contextlib.contextmanager
def _unless_the_model_fails() -> Iterator[None]:
    """It need not take every order of sizes."""
    try:
        yield
    except Unreadable:
        raise
    except Exception:
        return
