"""Calls a copy of a model some times in eager PyTorch, to learn what it remembers between calls.

What Python holds at the start of a call is a phase: `self.last is None` in the first, and a tensor
from then on. Tensors that vary, and counters, are left out of it. They become state.
"""

import builtins
import collections
import itertools
import math
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch import Tensor, nn

from castiron._frontends.torch.side_effects.dataflow import Dataflow, Flow, joined, memory_of
from castiron._frontends.torch.side_effects.holders import is_a
from castiron._frontends.torch.side_effects.isolation import isolation_of
from castiron._frontends.torch.side_effects.opaque import KEEP_IT_PLAIN, contents_of
from castiron._frontends.torch.side_effects.slots import Slot, slots_of
from castiron._reference.torch_private import pytree

MOST_PHASES = 32
NUMBERS = {int: torch.int64, float: torch.float64, bool: torch.bool}
_ARGUMENT = "argument "


class Unsettled(Exception):
    """What the model holds at `path` cannot become state."""

    def __init__(self, path: str, reason: str, fix: str = "") -> None:
        self.path, self.reason, self.fix = path, reason, fix


@dataclass(frozen=True)
class Kept:
    """A tensor or a counter that a phase takes from state."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    owner: str  # the first path that has this very tensor
    is_number: bool = False


@dataclass(frozen=True)
class Memory:
    phases: list[dict[str, Kept]]
    again: int  # the phase that follows the last
    floors: Mapping[str, int]  # of the last phase's counters that only rise
    overwritten: frozenset[str]  # the paths of the tensors that are written in place
    written_arguments: frozenset[int]
    writes_parameters: bool
    is_alike: bool  # whether every call computed the same from its arguments and state

    def without_counters(self) -> "Memory":
        phases = [{path: x for path, x in each.items() if not x.is_number} for each in self.phases]
        return replace(self, phases=phases, floors={})

    def after(self, phase: int) -> int:
        return phase + 1 if phase + 1 < len(self.phases) else self.again


@dataclass(frozen=True)
class _Tensor:
    kept: Kept
    flow: Flow
    memory: int


@dataclass(frozen=True)
class _Call:
    results: Flow  # and the arguments that it changes
    operators: int
    overwritten: frozenset[str]
    written_arguments: frozenset[int]
    values: list[Any]  # of the results, if the rehearsal is one to compare


class Rehearsal:
    def __init__(
        self,
        make: Callable[[], nn.Module],
        example: Callable[[], Any],
        kept: Collection[str] = (),
        by_contents: Collection[str] = (),
    ) -> None:
        """`kept` is state, whatever these calls show. Tensors go by their paths, except those in
        `by_contents`, so that such a table equals one that is made again.
        """
        self._make, self._example, self._by_contents = make, example, by_contents
        self._kept, self._varying = set(kept), set(kept)
        self._start()

    def keep(self, paths: Collection[str]) -> None:
        self._kept.update(paths)
        self._varying.update(paths)
        self._start()

    def memory(
        self,
        numbers: Collection[str],
        counts: bool = True,
        warm_up: int = 0,
        keeps_all: bool = False,
    ) -> Memory:
        """`numbers` become state and, if it `counts`, so do all that keep changing.

        The first `warm_up` phases have their plain values. `keeps_all` is for calls that may take
        other branches than these did, and read any tensor that varies.
        """
        for calls in range(1, MOST_PHASES + 2):
            self._call_until(calls)
            counters = {*numbers, *(self.counters() if counts else ())}
            live, logs = self._varying if keeps_all else self._live(), self._logs()
            keys = [
                self._key(held, counters if at >= warm_up else numbers, logs)
                for at, held in enumerate(self._held)
            ]
            for last, first in ((k, j) for k in range(warm_up + 1, len(keys)) for j in range(k)):
                if keys[first] == keys[last] and (not logs or self._repeats(first, last, counters)):
                    phases = [
                        self._state(held, live, counters if at >= warm_up else numbers, logs)
                        for at, held in enumerate(self._held[:last])
                    ]
                    return self._merged(phases, first, counters.difference(numbers), not keeps_all)
        path = next(
            path for path in keys[-1] | keys[-2] if keys[-1].get(path) != keys[-2].get(path)
        )
        if path in self._slots and contents_of(self._slots[path].value):
            reason = "it is an iterator, a random generator or an array that keeps changing"
            raise Unsettled(path, reason, KEEP_IT_PLAIN)
        raise Unsettled(path, "it grows or changes without end")

    def depends_on(self, *paths: str) -> bool:
        """Whether other numbers there change the second call, as the key of a cache does not."""
        self._call_until(2)
        other = Rehearsal(self._make, self._example, self._varying)
        other._call_until(1)
        with isolation_of(other._model).entered():
            for path in paths:
                other._slots[path].set(other._slots[path].value - 1)
        other._dataflow.know(self._dataflow)
        other._call_until(2)
        return other._calls[1].results != self._calls[1].results

    def left_by(self, opening: Callable[[], Any]) -> list[str]:
        """The paths that a first call with `opening` leaves otherwise than one with the example.

        None of them if later calls do not show it. What is kept does not count.
        """
        self._call_until(2)
        other = Rehearsal(self._make, opening, self._varying, self._by_contents)
        other._dataflow.know(self._dataflow)
        other._advance()
        other._example = self._example
        with isolation_of(other._model).entered():
            for path in self._kept & other._slots.keys():
                if type(number := self._held[1].get(path)) in NUMBERS:
                    other._slots[path].set(number)

        def unlike(at: int) -> list[str]:
            ours, theirs = (x._key(x._held[at], self._kept, ()) for x in (self, other))
            return [path for path in ours | theirs if ours.get(path) != theirs.get(path)]

        left = unlike(1)
        # A lookup by a tensor's values reads another table once that has grown, to the same effect.
        shapes = [
            [x._held[1][p].kept.shape for x in (self, other) if _has(x._held[1], p)] for p in left
        ]
        has_grown = any(len(set(each)) > 1 for each in shapes)
        for at in range(1, MOST_PHASES if left else 0):
            while len(self._calls) <= at:
                self._advance()
            other._advance()
            ours, theirs = self._calls[at], other._calls[at]
            is_same = self._outcome(at, self._kept) == other._outcome(at, self._kept)
            if not (is_same or (has_grown and _give_alike(ours, theirs))):
                return left
            if unlike(at + 1) in ([], unlike(at)):
                break
        return []

    def _outcome(self, at: int, state: Collection[str]) -> Any:
        held = self._held[at + 1]
        kept = [held[path].flow if _has(held, path) else held.get(path) for path in state]
        return self._calls[at].results, kept

    def warm_up(self) -> int:
        """How many calls it takes until the model runs the same operators each time."""
        pairs = enumerate(itertools.pairwise(self._calls), 1)
        return max([1, *(at for at, (a, b) in pairs if a.operators != b.operators)])

    def _start(self) -> None:
        self._model, self._dataflow = self._make(), Dataflow()
        self._calls: list[_Call] = []
        self._measured: set[str] = set()
        with isolation_of(self._model).entered():
            self._slots = slots_of(self._model, isolation_of(self._model))
            for path, slot in reversed(self._slots.items()):
                if is_a(slot.value, Tensor) and path not in self._by_contents:
                    self._dataflow.label(slot.value, path, varies=False)
            self._held = [self._snapshot()]
        self._parameters = {path for path, x in self._slots.items() if is_a(x.value, nn.Parameter)}

    def _call_until(self, count: int) -> None:
        while len(self._calls) < count:
            self._advance()
            before, after = self._held[-2:]
            found = {
                path
                for path, new in after.items()
                if isinstance(new, _Tensor) and path not in self._varying
                if new.flow.sources
                or (
                    len(self._calls) > 1
                    and isinstance(old := before.get(path), _Tensor)
                    and old.flow != new.flow
                )
            }
            self._varying |= found
            if any(isinstance(held.get(x), _Tensor) for held in self._held[:-1] for x in found):
                self._start()  # the calls so far took it for a constant

    def _advance(self) -> None:
        with isolation_of(self._model).entered():
            self._calls.append(self._call())
            self._slots = slots_of(self._model, isolation_of(self._model))
            self._separate_appended()
            self._held.append(self._snapshot())

    def _call(self) -> _Call:
        flow, tensors = self._dataflow, {p: x.value for p, x in self._slots.items()}
        tensors = {path: x for path, x in tensors.items() if is_a(x, Tensor)}
        memories = {path: memory_of(x) for path, x in tensors.items()}
        for path in (path for path in reversed(tensors) if path in self._varying):
            flow.label(tensors[path], path, varies=True)
        for log in self._logs():  # so that it shows if the model reads one after all
            for path, slot in self._slots.items():
                if path.startswith(f"{log}.") and type(slot.value) is float:
                    slot.set(math.nan)
        args, kwargs = arguments = self._example()
        given = {at: x for at, x in enumerate(pytree.tree_leaves(arguments)) if torch.is_tensor(x)}
        for place, tensor in given.items():
            flow.label(tensor, f"{_ARGUMENT}{place}", varies=True)
        flow.escaped, flow.operators, flow.written = [], [], set()
        lists = {id(x.value): path for path, x in self._slots.items() if _can_grow(x.value)}

        def length(item: Any, length: Any = len) -> Any:
            if id(item) in lists:
                self._measured.add(lists[id(item)])
            return length(item)

        noticing_lengths = mock.patch.object(builtins, "len", length)
        with torch.no_grad(), torch.random.fork_rng([]), noticing_lengths, flow:
            result = self._model(*args, **kwargs)
        leaves = pytree.tree_leaves((result, arguments))
        return _Call(
            joined([*map(flow.flow, leaves), *flow.escaped]),
            hash(tuple(flow.operators)),
            frozenset(path for path, x in memories.items() if id(x) in flow.written),
            frozenset(at for at, x in given.items() if id(memory_of(x)) in flow.written),
            [x.clone() for x in leaves if self._by_contents and torch.is_tensor(x)],
        )

    def _separate_appended(self) -> None:
        """A list that also holds the state's tensor is not read just because that is."""
        tensors = {path: x for path, x in self._slots.items() if is_a(x.value, Tensor)}
        grown = tuple(
            f"{path}."
            for path, old in self._held[-1].items()
            if type(old) is _Length and path in self._slots and _can_grow(self._slots[path].value)
            if len(self._slots[path].value) > old.count
        )
        others = {id(x.value) for path, x in tensors.items() if not path.startswith(grown)}
        for path, slot in tensors.items():
            is_written = id(memory_of(slot.value)) in self._dataflow.written
            if path.startswith(grown) and id(slot.value) in others and not is_written:
                with self._dataflow:
                    slot.set(clone := slot.value.detach().clone())
                self._slots[path] = replace(slot, value=clone)

    def _snapshot(self) -> dict[str, Any]:
        owners: dict[int, str] = {}

        def seen(path: str, slot: Slot) -> Any:
            item = slot.value
            if is_a(item, Tensor) and not item.is_nested:
                kept = Kept(tuple(item.shape), item.dtype, owners.setdefault(id(item), path))
                flow = self._dataflow.flow(item)
                return _Tensor(kept, flow, id(memory_of(item)))
            if _can_grow(item):
                return _Length(len(item))
            if contents := contents_of(item):
                return contents
            if type(item) in (np.int64, np.float64):  # their arithmetic is that of Python's numbers
                item = item.item()
            elif is_a(item, np.ndarray | np.generic):
                return item.shape, item.tobytes()
            if is_a(item, (int, float, str, torch.dtype, torch.device)):
                return item if item == item else "nan"
            return getattr(item, "__code__", None) if _is_function(item) else type(item)

        return {path: seen(path, slot) for path, slot in self._slots.items()}

    def counters(self) -> set[str]:
        return {
            path
            for before, after in itertools.pairwise(self._held[1:])
            for path, new in after.items()
            if type(new) in (int, float) and type(before.get(path)) in (int, float)
            if before[path] != new
        }

    def _live(self) -> set[str]:
        """The varying tensors that a result depends on, in this call or in a later one."""
        live = self._kept.union(*(call.results.sources for call in self._calls))
        varying = [[(p, held[p]) for p in self._varying if _has(held, p)] for held in self._held]
        while True:
            more: set[str] = set()
            for tensors in varying:
                memories = {x.memory for path, x in tensors if path in live}
                more.update(
                    *({path, *x.flow.sources} for path, x in tensors if x.memory in memories)
                )
            if more <= live:
                return live & self._varying
            live |= more

    def _logs(self) -> set[str]:
        """The lists that grow in each call, and that the model neither reads nor measures."""
        if len(self._held) < 3:
            return set()
        live = self._live()
        return {
            path
            for path in self._held[-1].keys() - self._measured
            if all(type(held.get(path)) is _Length for held in self._held[1:])
            if all(a[path].count < b[path].count for a, b in itertools.pairwise(self._held[1:]))
            if not any(other.startswith(f"{path}.") for other in live)
        }

    def _repeats(self, first: int, last: int, counters: Collection[str]) -> bool:
        if last >= len(self._calls) or len(self._calls) < 3:
            return False
        a, b = self._calls[first], self._calls[last]
        has_counters = any(_outside(dict.fromkeys(counters), self._logs()))
        return a.operators == b.operators if has_counters else a.results == b.results

    def _key(
        self, held: Mapping[str, Any], counters: Collection[str], logs: Collection[str]
    ) -> dict[str, Any]:
        def key(path: str, seen: Any) -> Any:
            if isinstance(seen, _Tensor):
                return seen.kept if path in self._varying else seen.flow
            if path in counters and type(seen) in NUMBERS:
                return type(seen)
            return (type(seen), seen) if path not in logs else list

        return {path: key(path, seen) for path, seen in _outside(held, logs)}

    def _state(
        self,
        held: Mapping[str, Any],
        live: Collection[str],
        counters: Collection[str],
        logs: Collection[str],
    ) -> dict[str, Kept]:
        state, owners = {}, dict[int, str]()
        overwritten = {path for call in self._calls for path in call.overwritten}
        for path, seen in _outside(held, logs):
            if path in live and isinstance(seen, _Tensor):
                state[path] = seen.kept
                other = owners.setdefault(seen.memory, seen.kept.owner)
                if other != seen.kept.owner and path in overwritten:
                    raise Unsettled(
                        path, f"it is written in place, and shares memory with {other!r}"
                    )
            elif path in counters and type(seen) in NUMBERS:
                state[path] = Kept((), NUMBERS[type(seen)], path, is_number=True)
        return state

    def _merged(
        self, phases: list[dict[str, Kept]], again: int, counters: set[str], may_merge: bool
    ) -> Memory:
        """Phases that compute the same are one, as when the first only fills a cache."""
        tensors = [path for path, kept in phases[0].items() if not kept.is_number]
        formulas = {
            (call.results, *(held[path].flow if _has(held, path) else None for path in tensors))
            for call, held in zip(self._calls, self._held[1:], strict=False)
        }
        is_alike = may_merge and len(formulas) == 1
        if is_alike and all(phase == phases[0] for phase in phases):
            phases, again = phases[:1], 0
        series = {x: [held.get(x) for held in self._held[len(phases) - 1 :]] for x in counters}
        floors = {
            path: values[0]
            for path, values in series.items()
            if again == len(phases) - 1 and all(type(x) is int for x in values)
            if values == sorted(values)  # type: ignore[type-var]
        }
        overwritten = frozenset[str]().union(*(call.overwritten for call in self._calls))
        return Memory(
            phases,
            again,
            floors,  # type: ignore[arg-type]
            overwritten,
            frozenset().union(*(call.written_arguments for call in self._calls)),
            not self._parameters.isdisjoint(overwritten | self._kept),
            is_alike,
        )


@dataclass(frozen=True)
class _Length:
    count: int


def _give_alike(first: _Call, second: _Call) -> bool:
    pairs = zip(first.values, second.values, strict=False)
    return first.results.sources == second.results.sources and all(
        a.shape == b.shape and torch.allclose(a, b, 1e-5, 1e-6, equal_nan=True) for a, b in pairs
    )


def _has(held: Mapping[str, Any], path: str) -> bool:
    return type(held.get(path)) is _Tensor


def _can_grow(item: Any) -> bool:
    return is_a(item, list) or (is_a(item, collections.deque) and item.maxlen is None)


def _is_function(item: Any) -> bool:
    return type(item).__name__ in ("function", "method")


def _outside(held: Mapping[str, Any], logs: Collection[str]) -> Iterator[tuple[str, Any]]:
    starts = tuple(f"{log}." for log in logs)
    return ((path, seen) for path, seen in held.items() if not path.startswith(starts))
