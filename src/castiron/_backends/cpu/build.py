"""The stages after the passes, for one target: schedule, generate C, compile it."""

import shlex
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace

from castiron._backends.cpu.codegen import Code, write_code
from castiron._backends.cpu.schedule import schedule
from castiron._backends.cpu.toolchain.clang import build_image, compile_command
from castiron._format.bundle import Build
from castiron._ir import ops
from castiron._ir.dynamic import all_nodes
from castiron._ir.graph import Graph
from castiron._lower.memory import Buffer
from castiron._lower.plan import Plan
from castiron._lower.scheduler import Options
from castiron._support.dump import Dump
from castiron._support.spill import SpillStore, release


def generate(
    graphs: Sequence[Graph], options: Options, dump: Dump, report: Callable[[str], object]
) -> Code:
    """Return the C and weights of methods that share their state."""
    target = options.target
    report(f"scheduling for {target.name}")
    plans = _schedule_all(graphs, options)
    for plan in plans:
        dump.stage(f"plan-{target.name}", plan)
    code = write_code(plans, target.lanes)
    dump.files(target.name, {**code.sources, "command.txt": shlex.join(compile_command(target))})
    return code


def link(code: Code, options: Options, report: Callable[[str], object]) -> Build:
    """Compile the C, and link it into an image."""
    target = options.target

    def advance(done: int, total: int) -> None:
        report(f"compiling for {target.name}, {done} of {total} files")

    return Build(
        target.name,
        target.architecture,
        target.features,
        build_image(code.sources, target, advance),
        code.weights,
        code.routines,
        options.strict_math,
    )


class _Packings(dict[Hashable, Buffer]):
    """Spills each weight as soon as it is packed."""

    def __init__(self) -> None:
        self._spill = SpillStore()

    def __setitem__(self, key: Hashable, buffer: Buffer) -> None:
        assert buffer.data is not None
        super().__setitem__(key, replace(buffer, data=self._spill.put(buffer.data)))


def _schedule_all(graphs: Sequence[Graph], options: Options) -> list[Plan]:
    """The method with the most arithmetic goes first, and so chooses how weights are packed."""
    release()  # all that the stages before have read
    packings = _Packings()
    gathers = (x for graph in graphs for x in all_nodes(graph) if isinstance(x.op, ops.Gather))
    options = replace(options, tables=frozenset(node.inputs[0] for node in gathers))
    order = sorted(range(len(graphs)), key=lambda i: -sum(node.flops for node in graphs[i].nodes))
    plans = {i: schedule(graphs[i], options, packings) for i in order}
    return [plans[i] for i in range(len(graphs))]
