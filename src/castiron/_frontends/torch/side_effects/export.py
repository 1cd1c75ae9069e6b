"""Exports a module together with what it remembers between calls, which torch.export forgets.

Most models change nothing in Python, and one trace shows it. Any other is rehearsed. If all that it
keeps is a cache or a note, the first trace stands. Otherwise it is traced again, with state.
"""

import contextlib
import inspect
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import fx, nn
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from castiron._frontends.torch.advice import summary
from castiron._frontends.torch.aliases import base_of, writes
from castiron._frontends.torch.assignments import assignments_as_writes
from castiron._frontends.torch.dimensions import Declared
from castiron._frontends.torch.exporting import export
from castiron._frontends.torch.side_effects.argument_edits import (
    BadEdit,
    Edit,
    leaves_by_keys,
    trace_edits,
)
from castiron._frontends.torch.side_effects.dataflow import memory_of
from castiron._frontends.torch.side_effects.holders import is_a
from castiron._frontends.torch.side_effects.isolation import isolation_of
from castiron._frontends.torch.side_effects.opaque import Unreadable, contents_of
from castiron._frontends.torch.side_effects.phases import ChangesLate, Phases, traced_numbers
from castiron._frontends.torch.side_effects.rehearsal import NUMBERS, Memory, Rehearsal, Unsettled
from castiron._frontends.torch.side_effects.slots import has_slots, line_that_changes
from castiron._frontends.torch.side_effects.tracing import Trace
from castiron._reference.tensors import fits
from castiron._reference.torch_private import (
    DataDependentOutputException,
    ignoring_assignments,
    name_of,
    pytree,
)
from castiron._support.errors import CompileError

Copier = Callable[[bool], nn.Module]  # given whether the copy may share the parameters' memory

_NEEDS_VALUES = (GuardOnDataDependentSymNode, DataDependentOutputException)
_KEEP_IT_FIXED = (
    "State has a fixed shape and dtype. Keep it in a buffer that is as large as it will get, and "
    "write into that; or pass it in and return it."
)


@dataclass
class Footprint:
    """What the calls of one size do to the model. Each is a set of paths."""

    changed: set[str] = field(default_factory=set)  # by the first call, unknown to its trace
    fitting: set[str] = field(default_factory=set)  # those of them that could be state as they are
    counters: set[str] = field(default_factory=set)
    has_tables: bool = False  # whether it leaves a tensor of a dynamic size
    memory: Memory | None = None  # None if the trace of the first call does for all


@dataclass
class Exported:
    program: ExportedProgram = field(init=False)
    declared: Declared = field(init=False)
    edits: list[Edit] = field(default_factory=list)
    writes_parameters: bool = False
    footprint: Footprint = field(default_factory=Footprint)
    numbers: set[str] = field(default_factory=set)  # the paths that hold numbers taken from tensors
    sizes: set[str] = field(default_factory=set)  # and those that hold a dynamic size
    stored: Mapping[str, torch.Tensor] | None = None  # the model's, if Python reads values


def export_with_side_effects(
    copy: Copier, example: Callable[[], Any], shapes: Any, kept: frozenset[str]
) -> Exported:
    """`example` makes a copy of the arguments. The paths in `kept` become state in any case."""
    try:
        first = _first_call_seeing_values(copy, example, shapes)
        if not (first.footprint.changed or first.writes_parameters or kept):
            return first
        return _all_calls(copy, example, shapes, first, set(kept))
    except Unsettled as failure:
        raise cannot_keep(copy(True), failure) from None
    except Unreadable as failure:
        raise CompileError(str(failure)) from None
    except BadEdit as failure:
        raise _cannot_edit(copy(True), failure) from None


def _first_call_seeing_values(copy: Copier, example: Callable[[], Any], shapes: Any) -> Exported:
    """A value that Python has seen is built into the graph, so it must not change."""
    try:
        return _first_call(Trace(copy(True)), example(), shapes)
    except CompileError as failure:
        if not isinstance(failure.__cause__, _NEEDS_VALUES):
            raise
        with isolation_of(module := copy(True)).entered():
            trace = Trace(module)
            stored = {k: x.value for k, x in trace.slots().items() if is_a(x.value, torch.Tensor)}
        found = _first_call(trace, example(), shapes, stored)
        if trace.known and trace.known.read & (trace.known.written | found.footprint.changed):
            raise
        return found


def _first_call(
    trace: Trace, example: Any, shapes: Any, stored: Mapping[str, torch.Tensor] | None = None
) -> Exported:
    """With `stored`, the model's tensors by path, Python sees the values that no input decides."""
    found, module = Exported(stored=stored), trace.module
    weights: list[torch.Tensor] = []  # the tracer takes those outside the module for constants

    def call(args: Any, kwargs: Any) -> Any:
        given, before = leaves_by_keys((args, kwargs)), trace.slots()
        contents = {path: contents_of(slot.value) for path, slot in before.items()}
        if stored is not None:
            trace.see_values(stored)
        result, after = trace.run(args, kwargs), trace.slots()
        now = {path: trace.current(slot.value) for path, slot in after.items()}
        replaced = {
            path
            for path in before.keys() & now.keys()
            if not _is_same(before[path].value, now[path])
            or (contents[path] and contents[path] != contents_of(now[path]))
        }
        changed = before.keys() ^ now.keys() | replaced
        tensors = (now[path] for path in changed if is_a(now.get(path), torch.Tensor))
        found.footprint = Footprint(
            changed,
            {path for path in replaced if _could_be_state(before[path].value, now[path])},
            has_tables=any(is_a(size, torch.SymInt) for x in tensors for size in x.shape),
        )
        found.numbers = traced_numbers(after)
        found.sizes = {
            path for path, x in after.items() if is_a(x.value, torch.SymInt)
        } - found.numbers
        weights.extend(x.value for x in before.values() if type(x.value) is nn.Parameter)
        left = pytree.tree_map(trace.current, leaves_by_keys((args, kwargs)))
        result, found.edits = trace_edits(given, left, result)
        return result

    @contextlib.contextmanager
    def tracing(module: nn.Module) -> Iterator[dict[str, CompileError]]:
        with assignments_as_writes(module) as misfits, trace.calling(call):
            yield misfits
        found.footprint.changed |= misfits.keys()
        found.footprint.has_tables |= bool(misfits)

    found.program, found.declared = export(module, example, shapes, tracing, (BadEdit, Unreadable))
    found.writes_parameters = _writes_parameters(found.program, weights)
    return found


def _all_calls(
    copy: Copier, example: Callable[[], Any], shapes: Any, first: Exported, kept: set[str]
) -> Exported:
    rehearsal = Rehearsal(lambda: copy(False), example, kept)
    with _rehearsing():
        sizes = first.sizes - kept
        if len(sizes) > 1 and first.footprint.has_tables and not rehearsal.depends_on(*sizes):
            sizes = set()  # one trial does for the whole key of a cache
        numbers = kept | first.numbers | set(filter(rehearsal.depends_on, sizes))

    def traced(memory: Memory, branches: bool = False) -> tuple[Exported, Phases]:
        module = copy(True)
        phases = Phases(module, memory, branches)
        found = _with_state(module, phases, example(), shapes, first.stored)
        found.writes_parameters = memory.writes_parameters
        found.footprint = replace(first.footprint, memory=memory)
        if phases.has_forks and _indexes(found.program, phases.counters):
            raise Unsettled("", "every way through a call runs, and so would an index out of range")
        return found, phases

    def attempt(branches: bool = False, **options: Any) -> Exported:
        with _rehearsing():
            memory = rehearsal.memory(numbers, keeps_all=branches, **options)
        first.footprint.counters = rehearsal.counters()
        if not kept and _is_enough(first, memory):
            return first
        try:
            found, phases = traced(memory, branches)
        except ChangesLate as late:
            if numbers.issuperset(late.paths):
                raise
            numbers.update(late.paths)
            rehearsal.keep(late.paths)
            return attempt(branches, **options)
        if phases.numbers - numbers:
            numbers.update(phases.numbers)
            return attempt(branches, **options)
        if branches or kept or not phases.counters or _uses(found.program, phases.counters):
            return found
        memory = memory.without_counters()
        return first if _is_enough(first, memory) else traced(memory)[0]

    try:
        return attempt()
    except CompileError as error:
        counters = sorted(rehearsal.counters() | numbers)
        if not counters or not isinstance(error.__cause__, GuardOnDataDependentSymNode):
            raise
        failure = error
    # Python needs a counter's value. It may only choose a branch, or have few values, or matter
    # only in the first calls.
    obstacle, before = None, set(numbers)
    try:
        return attempt(branches=True, warm_up=rehearsal.memory(numbers, keeps_all=True).again)
    except ChangesLate as late:
        obstacle = late
    except (Unsettled, CompileError):
        pass
    if numbers != before:
        numbers, rehearsal = before, Rehearsal(lambda: copy(False), example, kept)
    with contextlib.suppress(Unsettled, CompileError):
        return attempt(counts=False)
    with contextlib.suppress(Unsettled, CompileError):
        return attempt(warm_up=rehearsal.warm_up())
    if obstacle:
        raise obstacle
    raise CompileError(
        f"The model changes {', '.join(map(_spelt, counters))} from call to call, so castiron "
        f"keeps that in a tensor. Then {failure}"
    ) from failure.__cause__


def _is_enough(first: Exported, memory: Memory) -> bool:
    """Whether the trace of the first call does for all."""
    (phase, *others) = memory.phases
    is_missed = (kept.is_number or path in first.footprint.changed for path, kept in phase.items())
    return memory.is_alike and not (others or first.writes_parameters or any(is_missed))


@contextlib.contextmanager
def _rehearsing() -> Iterator[None]:
    try:
        yield
    except (Unreadable, Unsettled):
        raise
    except Exception as error:
        raise CompileError(
            "The model keeps something from call to call, and fails in PyTorch when it is given "
            f"the example several times: {summary(error)}\nGive an example that it can take again."
        ) from error


def _with_state(
    module: nn.Module,
    phases: Phases,
    example: Any,
    shapes: Any,
    stored: Mapping[str, torch.Tensor] | None,
) -> Exported:
    found, trace = Exported(), Trace(module)

    def call(args: Any, kwargs: Any) -> Any:
        given = leaves_by_keys((args, kwargs))
        if stored is not None:
            trace.see_values(stored)
        result, arguments = phases.call(trace, (args, kwargs))
        result, found.edits = trace_edits(given, leaves_by_keys(arguments), result)
        return result

    @contextlib.contextmanager
    def tracing(_: nn.Module) -> Iterator[dict[str, CompileError]]:
        with ignoring_assignments(), trace.calling(call):
            yield {}

    found.program, found.declared = export(
        module, example, shapes, tracing, (BadEdit, Unreadable, Unsettled)
    )
    return found


def _is_same(old: Any, new: Any) -> bool:
    if old is new or type(old) is not type(new):
        return old is new
    if type(old) in (int, float, str, torch.device):
        return bool(old == new)
    return is_a(old, tuple) or has_slots(old)  # what they hold has paths of its own


def _could_be_state(old: Any, new: Any) -> bool:
    if is_a(old, torch.Tensor):
        return is_a(new, torch.Tensor) and fits(old, new)
    numbers = (*NUMBERS, np.int64, torch.SymInt, torch.SymFloat, torch.SymBool)
    return is_a(old, numbers) and is_a(new, numbers)


def _writes_parameters(program: ExportedProgram, weights: list[torch.Tensor]) -> bool:
    written = {base_of(node).name for node in program.graph.nodes if writes(node.target)}
    specs = [spec for spec in program.graph_signature.input_specs if spec.arg.name in written]
    constants = [program.constants.get(str(spec.target)) for spec in specs]
    memories = [memory_of(x) for x in constants if isinstance(x, torch.Tensor)]
    return any(spec.kind == InputKind.PARAMETER for spec in specs) or any(
        memory_of(weight) is memory for memory in memories for weight in weights
    )


def _uses(program: ExportedProgram, counters: set[str]) -> bool:
    """Whether anything but these buffers' own new contents depends on them."""
    own, reached = _reached(program, counters)
    return any(x.op == "output" or (writes(x.target) and base_of(x) not in own) for x in reached)


def _indexes(program: ExportedProgram, counters: set[str]) -> bool:
    """Whether one of these, as a Python number, says where to read or write."""
    _, reached = _reached(program, counters)
    numbers = (x for x in reached if isinstance(x.meta.get("val"), torch.SymInt))
    names = {name_of(user.target) for x in numbers for user in x.users}
    return not names.isdisjoint(("select", "slice", "narrow", "arange"))


def _reached(program: ExportedProgram, buffers: set[str]) -> tuple[set[fx.Node], set[fx.Node]]:
    names = program.graph_signature.inputs_to_buffers
    own = {node for node in program.graph.nodes if names.get(node.name) in buffers}
    reached = set(own)
    for node in program.graph.nodes:
        if reached.intersection(node.all_input_nodes):
            reached.add(node)
    return own, reached


def _spelt(path: str) -> str:
    return repr(path.translate(str.maketrans("", "", "<>'")))


def cannot_keep(module: nn.Module, failure: Unsettled) -> CompileError:
    return CompileError(
        f"{line_that_changes(module, failure.path)}the model keeps {_spelt(failure.path)} "
        f"from call to call, but {failure.reason}. {failure.fix or _KEEP_IT_FIXED}"
    )


def _cannot_edit(module: nn.Module, failure: BadEdit) -> CompileError:
    argument, *keys = failure.keys
    if isinstance(argument, int):
        argument = ([*inspect.signature(module.forward).parameters][: argument + 1] or ["args"])[-1]
    path = ".".join(map(str, [argument, *keys]))
    return CompileError(
        f"{line_that_changes(module, path)}the model changes its argument at {path!r}: it "
        f"{failure.reason}. A program can only replace a tensor there with one of the same shape "
        "and dtype. Return the new value, or work on a copy of the dict or list."
    )
