"""The stages after the passes, for one target: schedule, generate C, compile it."""

from collections.abc import Callable, Sequence
from types import ModuleType

from castiron._backends.cpu.backend import CpuBackend
from castiron._backends.cpu.codegen import Code, Image
from castiron._backends.cpu.codegen.weights import WeightStore
from castiron._backends.cpu.targets import WASM32, Options, Target
from castiron._backends.cpu.toolchain import clang, webassembly
from castiron._format.bundle import Build
from castiron._ir.graph import Graph
from castiron._lower.plan import Plan
from castiron._lower.planning import plan_methods
from castiron._support.dump import Dump
from castiron._support.shell import join_command


def schedule(graphs: Sequence[Graph], options: Options) -> list[Plan]:
    return plan_methods(CpuBackend, options, graphs)


def generate(
    graphs: Sequence[Graph],
    options: Options,
    dump: Dump,
    report: Callable[[str], object],
    store: WeightStore | None = None,
) -> Code:
    """Return the C of methods that share their state. Their weights are added to `store`.

    Without one, the weights are ready to use, and nothing is packed at load.
    """
    target = options.target
    report(f"scheduling for {target.name}")
    plans = schedule(graphs, options)
    for plan in plans:
        dump.stage(f"plan-{target.name}", plan)
    code = Image(plans, target.lanes, store).write()
    command = _toolchain(target).compile_command(target)
    dump.files(target.name, {**code.sources, "command.txt": join_command(command)})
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
        _toolchain(target).build_image(code.sources, target, advance),
        code.weights,
        code.routines,
        options.strict_math,
        packer=code.packer,
    )


def _toolchain(target: Target) -> ModuleType:
    return webassembly if target.architecture == WASM32.architecture else clang
