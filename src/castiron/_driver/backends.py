"""Chooses the back end for each target."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from castiron._backends.cpu import build as cpu
from castiron._backends.cpu import targets
from castiron._backends.cpu.codegen import Code
from castiron._backends.cpu.targets import Options, Target
from castiron._backends.cuda import build as cuda
from castiron._backends.cuda import emulator
from castiron._backends.cuda.target import NAMES, is_cuda, named
from castiron._driver.job import Job
from castiron._format.bundle import Build
from castiron._ir.dynamic import all_nodes
from castiron._ir.graph import Graph
from castiron._reference.model import Model
from castiron._runtime import gpu
from castiron._support.dump import Dump
from castiron._support.errors import CompileError
from castiron.delegates import PyTorch


def resolve_targets(names: str | Sequence[str]) -> list[Target]:
    """The distinct targets that `names` stand for, best first: a GPU, and then CPUs."""
    listed: Sequence[Any] = names if isinstance(names, list | tuple) else [names]
    gpus = list(dict.fromkeys(named(name) for name in listed if name in NAMES))
    if len(gpus) > 1:
        raise CompileError("A file holds GPU code for one kind of host. Give one cuda target.")
    others = [name for name in listed if name not in NAMES]
    return gpus + (targets.resolve(others, NAMES) if others or not gpus else [])


def by_backend(chosen: Sequence[Target]) -> list[list[Target]]:
    """One Graph serves all the targets of a back end."""
    groups = ([x for x in chosen if is_cuda(x) == is_gpu] for is_gpu in (True, False))
    return [group for group in groups if group]


def build(
    graphs: Sequence[Graph],
    options: Options,
    dump: Dump,
    progress: Callable[[str], object],
    generated: Callable[[Code], object],
) -> tuple[Code, Build]:
    backend = cuda if is_cuda(options.target) else cpu
    generated(code := backend.generate(graphs, options, dump, progress))
    return code, backend.link(code, options, progress)


def check_options_for_gpu(job: Job) -> None:
    recipe = job.recipe
    if recipe.quantize or recipe.precision == "bfloat16":
        raise CompileError(
            f"The target cuda has no kernels for {recipe.quantize or recipe.precision}. Use "
            'precision="float16", or compile for a CPU.'
        )
    if name := next((x.name for x in job.delegates if not isinstance(x, PyTorch)), None):
        raise CompileError(
            f"The delegate {name!r} takes regions from a CPU's code. Drop it, or the target cuda."
        )


def check_models_for_gpu(models: Mapping[str, Model]) -> None:
    nodes = (node for model in models.values() for node in all_nodes(model.graph))
    if node := next((x for x in nodes if x.op.is_quantised or x.op.is_qdq), None):
        raise CompileError(
            f"{node.origin or 'The model'} is quantised, and the target cuda has no integer "
            'kernels. Give the float model with precision="float16", or compile for a CPU.'
        )


@contextlib.contextmanager
def able_to_run(job: Job, target: Target) -> Iterator[None]:
    """Where a check has no GPU, the emulator stands in for one."""
    is_checked = is_cuda(target) and job.request.verify
    with emulator.running() if is_checked and gpu.why_unusable() else contextlib.nullcontext():
        if is_checked and emulator.is_running():
            job.notes.append(
                "This machine has no usable GPU, so the cuda kernels were checked in an emulator. "
                "On the GPU's machine, `castiron-run --self-test` checks the real code."
            )
        yield
