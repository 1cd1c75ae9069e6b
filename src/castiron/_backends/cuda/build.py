"""The stages after the passes, for a GPU: schedule, generate C, compile it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from castiron._backends.cpu import build as cpu
from castiron._backends.cpu.codegen import Code
from castiron._backends.cpu.codegen.weights import WeightStore
from castiron._backends.cpu.targets import Options
from castiron._backends.cuda import emulator, toolchain
from castiron._backends.cuda.backend import CudaBackend
from castiron._backends.cuda.codegen.launcher import Launcher
from castiron._backends.cuda.kernels.attention import unfuse_wide_attention
from castiron._format.bundle import Build, GpuCode
from castiron._ir.dynamic import For, map_nested
from castiron._ir.graph import Graph, Node
from castiron._ir.sizes import upper
from castiron._lower.plan import Plan
from castiron._lower.planning import plan_methods
from castiron._passes.expand_recurrent import expand_recurrent
from castiron._passes.unroll_loops import unroll_loops
from castiron._support.dump import Dump
from castiron._support.shell import join_command

_MOST_UNROLLED = 32  # turns


@dataclass(frozen=True)
class CudaCode(Code):
    """Its `sources` are the launcher's."""

    modules: tuple[str, ...]
    counter_count: int


def legalise(graph: Graph) -> Graph:
    """Rewrites what no kernel takes. `schedule` needs that done, and no FFTs."""
    graph = map_nested(graph, legalise)  # before unrolling brings their nodes here
    return unfuse_wide_attention(unroll_loops(expand_recurrent(graph), _is_short))


def _is_short(loop: Node) -> bool:
    """Unrolled, its launches are part of one CUDA graph. Each turn of a loop is one of its own."""
    assert isinstance(loop.op, For)
    return upper(loop.inputs[loop.op.carried].shape[0]) <= _MOST_UNROLLED


def schedule(graphs: Sequence[Graph], options: Options) -> list[Plan]:
    return plan_methods(CudaBackend, options, graphs)


def generate(
    graphs: Sequence[Graph],
    options: Options,
    dump: Dump,
    report: Callable[[str], object],
    store: WeightStore | None = None,
) -> CudaCode:
    report("scheduling for cuda")
    plans = schedule(graphs, options)
    for plan in plans:
        dump.stage("plan-cuda", plan)
    launcher = Launcher(plans, options.target.lanes, store)
    code = CudaCode(
        **vars(launcher.write()),
        modules=tuple(launcher.modules()),
        counter_count=launcher.counter_count,
    )
    kernels = {f"kernels_{number}.c": text for number, text in enumerate(code.modules)}
    command = join_command(toolchain.compile_command())
    dump.files("cuda", {**code.sources, **kernels, "command.txt": command})
    return code


def link(code: Code, options: Options, report: Callable[[str], object]) -> Build:
    """While the emulator stands in for the driver, it gets a twin of each module."""
    assert isinstance(code, CudaCode)

    def advance(done: int, total: int) -> None:
        report(f"compiling for cuda, {done} of {total} files")

    modules = toolchain.compile_ptx(code.modules, advance)
    if emulator.is_running():
        emulator.add_twins(code.modules, modules, advance)
    launcher = cpu.link(code, options, report)
    return replace(launcher, gpu=GpuCode(tuple(modules), code.counter_count))
