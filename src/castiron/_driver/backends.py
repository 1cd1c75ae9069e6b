"""The back ends, and which of them each target has."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

from castiron._backends.cpu import build as cpu
from castiron._backends.cpu import targets
from castiron._backends.cpu.codegen import Code
from castiron._backends.cpu.codegen.weights import WeightStore
from castiron._backends.cpu.kernels.amx_costs import amx_speed
from castiron._backends.cpu.kernels.convolution import is_faster_in_float32
from castiron._backends.cpu.kernels.int16 import int16_speed
from castiron._backends.cpu.kernels.microkernels import (
    BFLOAT16_SPEED,
    bfloat16_dots_gain,
    needs_headroom,
)
from castiron._backends.cpu.targets import Options, Target
from castiron._backends.cuda import build as cuda
from castiron._backends.cuda import emulator
from castiron._backends.cuda.target import NAMES, is_cuda, named
from castiron._driver.job import Job
from castiron._format.bundle import Build
from castiron._ir.dynamic import all_nodes
from castiron._ir.graph import Graph, Node
from castiron._passes.decompose_ffts import ffts_as_matmuls
from castiron._passes.integer_weights import integer_layers
from castiron._passes.optimise import FOR_CPU_CACHES, finish, run_passes
from castiron._quantise import halves
from castiron._quantise.bfloat16_attention import attend_in_bfloat16
from castiron._quantise.exact_halves import halve_exact_weights
from castiron._quantise.int16 import multiply_in_int16, suits_int16
from castiron._quantise.schemes import Schemes
from castiron._reference.model import Inputs, Model
from castiron._runtime import gpu
from castiron._support.dump import Dump
from castiron._support.errors import CompileError
from castiron.delegates import PyTorch

_Progress = Callable[[str], object]
_Samples = Callable[[], Iterable[Inputs]]

# Where this CPU can run them, they come with "native", so that the file runs on older CPUs too.
WITH_NATIVE = ("x86_64-v3",)


def resolve_targets(names: str | Sequence[str]) -> list[Target]:
    """The distinct targets that `names` stand for, best first: a GPU, and then CPUs."""
    listed: Sequence[Any] = names if isinstance(names, list | tuple) else [names]
    gpus = list(dict.fromkeys(named(name) for name in listed if name in NAMES))
    if len(gpus) > 1:
        raise CompileError("A file holds GPU code for one kind of host. Give one cuda target.")
    others = [name for name in listed if name not in NAMES]
    if "native" in others:
        others += (name for name in WITH_NATIVE if targets.runs_here(targets.resolve(name)[0]))
    return gpus + (targets.resolve(others, NAMES) if others or not gpus else [])


class BackendDriver:
    """How the driver uses a back end. One Graph serves all of its targets."""

    generate: Callable[[Sequence[Graph], Options, Dump, _Progress, WeightStore], Code]
    link: Callable[[Code, Options, _Progress], Build]
    has_winograd = False

    def check_options(self, job: Job) -> None:
        """Refuses what it cannot do, before any time goes into the model."""

    def check_models(self, models: Mapping[str, Model]) -> None:
        pass

    def schemes(self, chosen: Sequence[Options]) -> Schemes:
        return Schemes(needs_headroom=False)

    @staticmethod
    def legalise(graph: Graph) -> Graph:
        """Rewrites what none of its kernels takes. `finish` includes it."""
        return graph

    def finish(
        self, job: Job, graph: Graph, chosen: Sequence[Target], schemes: Schemes, samples: _Samples
    ) -> Graph:
        """The passes after quantisation."""
        return finish(graph, job.dump)

    def able_to_run(self, job: Job) -> AbstractContextManager[object]:
        """Encloses the building and the check."""
        return contextlib.nullcontext()

    def is_emulated(self) -> bool:
        """Inside `able_to_run`."""
        return False


class CpuDriver(BackendDriver):
    generate, link = staticmethod(cpu.generate), staticmethod(cpu.link)
    has_winograd = True

    def schemes(self, chosen: Sequence[Options]) -> Schemes:
        """The weights suit the leading targets. The others have exact kernels for any weights."""
        cpus = targets.leading(options.target for options in chosen)
        chosen = [options for options in chosen if options.target in cpus]

        def stays_float(layer: Node, precision: str) -> bool:
            def beats(speed: float) -> bool:
                return any(is_faster_in_float32(layer, precision, x, speed) for x in chosen)

            if speed := min(amx_speed(layer, precision, x) for x in cpus):
                return beats(speed)
            if precision == "bfloat16":
                return beats(BFLOAT16_SPEED if bfloat16_dots_gain(cpus) else 1)
            speed = max(int16_speed(cpus), 1)
            return beats(1) and (beats(speed) or not suits_int16(layer))

        has_half_sums = any(x.has(targets.Feature.F16_FMA) for x in cpus)
        return Schemes(needs_headroom(cpus), stays_float, has_half_sums)

    def finish(
        self, job: Job, graph: Graph, chosen: Sequence[Target], schemes: Schemes, samples: _Samples
    ) -> Graph:
        if job.recipe.halves_exact_weights:
            graph = run_passes(graph, [halve_exact_weights], job.dump)
        graph = super().finish(job, graph, chosen, schemes, samples)
        if job.recipe.precision == "float16" and int16_speed(targets.leading(chosen)):

            def round_to_int16(graph: Graph) -> Graph:
                return multiply_in_int16(graph, schemes)

            graph = run_passes(graph, [round_to_int16], job.dump)
        if job.recipe.precision == "bfloat16" and bfloat16_dots_gain(targets.leading(chosen)):

            def round_attention(graph: Graph) -> Graph:
                return attend_in_bfloat16(graph, job.recipe.keeps_float)

            graph = run_passes(graph, [round_attention], job.dump)
        return graph


class CudaDriver(BackendDriver):
    generate, link = staticmethod(cuda.generate), staticmethod(cuda.link)

    @staticmethod
    def legalise(graph: Graph) -> Graph:
        return cuda.legalise(ffts_as_matmuls(graph))

    def check_options(self, job: Job) -> None:
        recipe = job.recipe
        if recipe.quantize or recipe.precision == "bfloat16":
            raise CompileError(
                f"The target cuda has no kernels for {recipe.quantize or recipe.precision}. Use "
                'precision="float16", or compile for a CPU.'
            )
        if name := next((x.name for x in job.delegates if not isinstance(x, PyTorch)), None):
            raise CompileError(
                f"The delegate {name!r} takes regions from a CPU's code. Drop it, or the target "
                "cuda."
            )

    def check_models(self, models: Mapping[str, Model]) -> None:
        nodes = (node for model in models.values() for node in all_nodes(model.graph))
        found = [x for x in nodes if x.op.is_quantised or x.op.is_qdq]
        found += (x for m in models.values() for x in integer_layers(m.graph) if x.op.has_weights)
        if node := next(iter(found), None):
            raise CompileError(
                f"{str(node.origin) or 'The model'} is quantised, and the target cuda has no "
                'integer kernels. Give the float model with precision="float16", or compile for a '
                "CPU."
            )

    def finish(
        self, job: Job, graph: Graph, chosen: Sequence[Target], schemes: Schemes, samples: _Samples
    ) -> Graph:
        def store_halves(graph: Graph) -> Graph:
            return halves.store_halves(graph, job.recipe.keeps_float, *samples())

        passes = [self.legalise]
        passes += [store_halves] if job.recipe.precision == "float16" else []
        return run_passes(finish(graph, job.dump, FOR_CPU_CACHES), passes, job.dump)

    @contextlib.contextmanager
    def able_to_run(self, job: Job) -> Iterator[None]:
        """Where a check has no GPU, the emulator stands in for one."""
        is_checked = job.request.verify
        with emulator.running() if is_checked and gpu.why_unusable() else contextlib.nullcontext():
            if is_checked and emulator.is_running():
                job.notes.append(
                    "This machine has no usable GPU, so the cuda kernels were checked in an "
                    "emulator. On the GPU's machine, `castiron-run --self-test` checks the real "
                    "code."
                )
            yield

    def is_emulated(self) -> bool:
        return emulator.is_running()


_CPU, _CUDA = CpuDriver(), CudaDriver()


def backend_of(target: Target) -> BackendDriver:
    return _CUDA if is_cuda(target) else _CPU
