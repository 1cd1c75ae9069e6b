"""Traces a model that remembers, with buffers in place of what it keeps in Python.

With several phases, each is traced in turn, and a buffer that counts them picks the results.
The passes then share the work that they have in common.
"""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols, statically_known_true
from torch.utils import _pytree as pytree

from castiron._capture.holders import is_a
from castiron._capture.isolation import isolation_of
from castiron._capture.rehearsal import Kept, Memory, Unsettled
from castiron._capture.slots import Slot, slots_of
from castiron._capture.tensors import apart_from, describe, fits
from castiron._capture.tracing import Trace

_PHASE = Kept((), torch.int64, "<phase>")


class Phases:
    def __init__(self, module: nn.Module, memory: Memory) -> None:
        """Gives `module`, which must be a copy, the buffers."""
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
        tables = [(part._buffers, dict(part._buffers)) for part in self._module.modules()]
        stores = {kept: self._module.get_buffer(name) for kept, name in self._names.items()}
        _make_private(trace.slots(), self._memory.overwritten.difference(self._memory.phases[0]))
        if _PHASE in stores:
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
        self, trace: Trace, at: int, arguments: Any, stores: Mapping[Kept, Tensor]
    ) -> tuple[Any, dict[Kept, Tensor], Any]:
        phases, after = self._memory.phases, self._memory.after(at)
        floors = self._memory.floors if after == at else {}
        for path, slot in trace.slots().items():
            if kept := phases[at].get(path):
                slot.set(_value(kept, stores[kept], floors.get(path)))
        result = trace.run(*arguments)
        state = self._new_state(trace, phases[after], floors, stores)
        return result, state, pytree.tree_map(trace.current, arguments)

    def _each_phase(
        self, trace: Trace, given: Any, stores: Mapping[Kept, Tensor]
    ) -> tuple[Any, dict[Kept, Tensor], Any]:
        leaves, nesting = pytree.tree_flatten(given)
        written, ends = self._memory.written_arguments, []
        for at, phase in enumerate(self._memory.phases):
            own = [x.clone() if place in written else x for place, x in enumerate(leaves)]
            taken = {kept: stores[kept].clone() for kept in phase.values()}
            arguments = pytree.tree_unflatten(own, nesting)
            result, state, arguments = self._phase(trace, at, arguments, {**stores, **taken})
            state = {**stores, **taken, **state, _PHASE: torch.full((), self._memory.after(at))}
            originals = {id(own[place]): leaves[place] for place in written}
            arguments = pytree.tree_map(lambda x, known=originals: known.get(id(x), x), arguments)
            result = pytree.tree_map_only(Tensor, Tensor.clone, result)  # a later phase may write
            ends.append((result, list(state.values()), arguments, [own[x] for x in written]))
        kept_first = next(iter(stores)).owner
        what = ("result", "state", "arguments", "arguments")
        try:
            result, contents, arguments, inputs = (
                _picked(stores[_PHASE], options, name)
                for name, options in zip(what, zip(*ends, strict=True), strict=True)
            )
        except Unsettled as failure:
            raise Unsettled(kept_first, failure.reason) from None
        for place, tensor in zip(written, inputs, strict=True):
            leaves[place].copy_(tensor)
        return result, dict(zip(stores, contents, strict=True)), arguments

    def _add(self, kept: Kept, initial: Any) -> None:
        if kept not in self._names:
            name = re.sub(r"\W+", "_", kept.owner, flags=re.ASCII).strip("_")
            self._names[kept] = name = f"{name}_state{len(self._names)}"
            contents = torch.empty(kept.shape, dtype=kept.dtype)
            self._module._buffers[name] = contents.copy_(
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
        if len(self._memory.phases) > 1:
            self.numbers |= traced_numbers(slots, sizes_too=True) - following.keys()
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


def traced_numbers(slots: Mapping[str, Slot], sizes_too: bool = False) -> set[str]:
    """The paths of the Python numbers that come from the arguments' values, or from their sizes.

    A whole shape is only ever kept to tell when a cache is out of date.
    """
    shapes = tuple(f"{path}." for path, slot in slots.items() if is_a(slot.value, tuple))
    return {
        path
        for path, slot in slots.items()
        if is_a(slot.value, (torch.SymInt, torch.SymFloat))
        if free_unbacked_symbols(slot.value) or (sizes_too and not path.startswith(shapes))
    }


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


def _picked(phase: Tensor, options: Sequence[Any], what: str) -> Any:
    def pick(*leaves: Any) -> Any:
        *earlier, chosen = leaves
        for at, leaf in enumerate(earlier):
            if leaf is chosen:
                continue
            if isinstance(leaf, Tensor) and isinstance(chosen, Tensor) and fits(leaf, chosen):
                chosen = torch.where(phase == at, leaf, chosen)
            elif isinstance(leaf, Tensor) or isinstance(chosen, Tensor) or leaf != chosen:
                kinds = f"{describe(leaf)} in call {at + 1}, and later {describe(leaves[-1])}"
                raise Unsettled("", f"it makes the {what} {kinds}")
        return chosen

    if len({str(pytree.tree_structure(option)) for option in options}) > 1:
        raise Unsettled("", f"it changes how the {what} is nested")
    return pytree.tree_map(pick, *options)
