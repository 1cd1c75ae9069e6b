"""Traces a model that remembers, with buffers in place of what it keeps in Python.

With several phases, each is traced in turn, and a buffer that counts them picks the results.
The passes then share the work that they have in common.
"""

import functools
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols, statically_known_true

from castiron._frontends.torch.draws import mark_new_call
from castiron._frontends.torch.side_effects.branches import each_way
from castiron._frontends.torch.side_effects.holders import is_a
from castiron._frontends.torch.side_effects.isolation import isolation_of
from castiron._frontends.torch.side_effects.opaque import contents_of
from castiron._frontends.torch.side_effects.rehearsal import Kept, Memory, Unsettled
from castiron._frontends.torch.side_effects.slots import Slot, has_slots, slots_of
from castiron._frontends.torch.side_effects.tracing import Trace
from castiron._reference.tensors import apart_from, describe, fits
from castiron._reference.torch_private import assert_async, buffers_of, pytree, version_of

_PHASE = Kept((), torch.int64, "<phase>")
UNFIT = "it is not always a number of one type, or a tensor of one shape"


class ChangesLate(Unsettled):
    """Tensors or numbers that only a branch on a counter changes, which no rehearsed call took."""

    def __init__(self, paths: list[str]) -> None:
        super().__init__(paths[0], f"only some calls change it, and {UNFIT}")
        self.paths = paths


class Phases:
    def __init__(self, module: nn.Module, memory: Memory, branches: bool) -> None:
        """Gives `module`, which must be a copy, the buffers.

        With `branches`, the last phase follows both sides of each `if` on a counter.
        """
        self._branches, self.has_forks = branches, False
        self._module, self._memory, self._names = module, memory, dict[Kept, str]()
        self.numbers: set[str] = set()  # those that turned out to depend on the arguments
        with isolation_of(module).entered():
            slots = slots_of(module, isolation_of(module))
        for at, phase in enumerate(memory.phases):
            for kept in phase.values():
                self._add(kept, slots[kept.owner].value if at == 0 else 0)
        if len(memory.phases) > 1:
            self._add(_PHASE, 0)

    @property
    def counters(self) -> set[str]:
        """The names of their buffers."""
        return {name for kept, name in self._names.items() if kept.is_number}

    def call(self, trace: Trace, given: Any) -> tuple[Any, Any]:
        """The result, and the arguments as the call leaves them."""
        tables = [(buffers_of(part), dict(buffers_of(part))) for part in self._module.modules()]
        stores = {kept: self._module.get_buffer(name) for kept, name in self._names.items()}
        _make_private(trace.slots(), self._memory.overwritten.difference(self._memory.phases[0]))
        if _PHASE in stores or self._branches:
            result, state, arguments = self._each_phase(trace, given, stores)
        else:
            result, state, arguments = self._phase(trace, 0, given, stores)
        for table, contents in tables:
            table.clear()
            table.update(contents)
        result, arguments = apart_from([stores[kept] for kept in state], (result, arguments))
        for kept, tensor in state.items():
            stores[kept].copy_(tensor)
        return result, arguments

    def _phase(
        self,
        trace: Trace,
        at: int,
        arguments: Any,
        stores: Mapping[Kept, Tensor],
        symbols: set[Any] | None = None,
    ) -> tuple[Any, dict[Kept, Tensor], Any]:
        """With `symbols`, it is one of the ways through the last phase."""
        phases, after = self._memory.phases, self._memory.after(at)
        floors = self._memory.floors if after == at else {}
        for path, slot in trace.slots().items():
            if kept := phases[at].get(path):
                slot.set(value := _value(kept, stores[kept], floors.get(path)))
                if kept.is_number and symbols is not None:
                    symbols |= value.node.expr.free_symbols
        slots = trace.slots()  # it keeps alive what the marks know by id
        before = marks_of(slots, trace.current)
        result = trace.run(*arguments)
        now = marks_of(trace.slots(), trace.current)
        late = [x for x in before | now if x not in phases[at] and before.get(x) != now.get(x)]
        if late and symbols is not None:
            raise ChangesLate(late)
        state = self._new_state(trace, phases[after], floors, stores)
        return result, state, pytree.tree_map(trace.current, arguments)

    def _each_phase(
        self, trace: Trace, given: Any, stores: Mapping[Kept, Tensor]
    ) -> tuple[Any, dict[Kept, Tensor], Any]:
        leaves, nesting = pytree.tree_flatten(given)
        memory, written = self._memory, self._memory.written_arguments

        def call(at: int, symbols: set[Any] | None) -> Any:
            mark_new_call()
            own = [x.clone() if place in written else x for place, x in enumerate(leaves)]
            taken = {kept: stores[kept].clone() for kept in memory.phases[at].values()}
            arguments = pytree.tree_unflatten(own, nesting)
            result, new, arguments = self._phase(trace, at, arguments, {**stores, **taken}, symbols)
            state = {**stores, **taken, **new, _PHASE: torch.full((), memory.after(at))}
            originals = {id(own[place]): leaves[place] for place in written}
            return (
                pytree.tree_map_only(Tensor, Tensor.clone, result),  # a later phase may write
                [state[kept] for kept in stores],
                pytree.tree_map(lambda x: originals.get(id(x), x), arguments),
                [own[place] for place in written],
            )

        conditions, ends = [], []
        for at in range(len(memory.phases)):
            is_now = stores[_PHASE] == at if _PHASE in stores else torch.ones((), dtype=torch.bool)
            if self._branches and memory.after(at) == at:
                ways = list(each_way(functools.partial(call, at)))
            else:
                ways = [(is_now, call(at, None))]
            for is_taken, end in ways:
                if isinstance(end, Exception):
                    assert_async(~(is_now & is_taken), f"the model raises {type(end).__name__}")
                else:
                    conditions.append(is_now & is_taken)
                    ends.append(end)
        self.has_forks = len(ends) > len(memory.phases)
        what = ("result", "state", "arguments", "arguments")
        try:
            result, contents, arguments, inputs = (
                _picked(conditions, options, name)
                for name, options in zip(what, zip(*ends, strict=True), strict=True)
            )
        except Unsettled as failure:
            raise Unsettled(next(iter(stores)).owner, failure.reason) from None
        for place, tensor in zip(written, inputs, strict=True):
            leaves[place].copy_(tensor)
        return result, dict(zip(stores, contents, strict=True)), arguments

    def _add(self, kept: Kept, initial: Any) -> None:
        if kept not in self._names:
            name = re.sub(r"\W+", "_", kept.owner, flags=re.ASCII).strip("_")
            self._names[kept] = name = f"{name}_state{len(self._names)}"
            contents = torch.empty(kept.shape, dtype=kept.dtype)
            buffers_of(self._module)[name] = contents.copy_(
                torch.as_tensor(initial, dtype=kept.dtype).detach()
            )

    def _new_state(
        self,
        trace: Trace,
        following: Mapping[str, Kept],
        floors: Mapping[str, int],
        stores: Mapping[Kept, Tensor],
    ) -> dict[Kept, Tensor]:
        slots, new = trace.slots(), {}
        self.numbers |= traced_numbers(slots) - following.keys()
        for path, kept in following.items():
            value: Any = trace.current(slots[path].value) if path in slots else None
            if path in floors and not statically_known_true(value >= floors[path]):
                raise Unsettled(path, "it starts again after many calls")
            if kept.is_number and value is not None:
                value = torch.scalar_tensor(value, dtype=kept.dtype)
            if not (isinstance(value, Tensor) and fits(stores[kept], value)):
                was = describe(stores[kept])
                raise Unsettled(path, f"it is {was} for the example, but may be {describe(value)}")
            if value is not stores[kept]:
                new[kept] = value.clone()
        return new


def traced_numbers(slots: Mapping[str, Slot]) -> set[str]:
    """The paths of the Python numbers that come from the arguments' values."""
    numbers = (path for path, x in slots.items() if is_a(x.value, (torch.SymInt, torch.SymFloat)))
    return {path for path in numbers if free_unbacked_symbols(slots[path].value)}


def marks_of(
    slots: Mapping[str, Slot], current: Callable[[Any], Any] = lambda x: x
) -> dict[str, Any]:
    """Enough to notice a change."""

    def mark(item: Any) -> Any:
        if is_a(item, Tensor):
            return id(item), version_of(item)
        if is_a(item, tuple) or has_slots(item):
            return type(item)
        return item if type(item) in (int, float, str) else (id(item), contents_of(item))

    return {path: mark(current(slot.value)) for path, slot in slots.items()}


def _make_private(slots: Mapping[str, Slot], paths: frozenset[str]) -> None:
    """A write that no later call could notice needs no state."""
    clones: dict[int, Tensor] = {}
    for path, slot in slots.items():
        if path in paths and is_a(slot.value, Tensor):
            slot.set(clones.setdefault(id(slot.value), slot.value.clone()))


def _value(kept: Kept, tensor: Tensor, floor: int | None) -> Any:
    if not kept.is_number:
        return tensor
    if floor is None:
        return tensor.item()
    number = tensor.clamp(min=floor).item()  # every phase runs, before its time too
    torch._check(number >= floor)
    return number


def _picked(conditions: Sequence[Tensor], options: Sequence[Any], what: str) -> Any:
    def pick(*leaves: Any) -> Any:
        *earlier, chosen = leaves
        for condition, leaf in zip(conditions, earlier, strict=False):
            if leaf is chosen:
                continue
            if isinstance(leaf, Tensor) and isinstance(chosen, Tensor) and fits(leaf, chosen):
                chosen = torch.where(condition, leaf, chosen)
            elif isinstance(leaf, Tensor) or isinstance(chosen, Tensor) or leaf != chosen:
                kinds = f"{describe(leaf)} in one call, and {describe(leaves[-1])} in another"
                raise Unsettled("", f"it makes the {what} {kinds}")
        return chosen

    if len({str(pytree.tree_structure(option)) for option in options}) > 1:
        raise Unsettled("", f"it changes how the {what} is nested")
    return pytree.tree_map(pick, *options)
