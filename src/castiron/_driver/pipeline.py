"""The way through the compiler, stage by stage."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import torch

from castiron._backends.cpu import targets
from castiron._backends.cpu.codegen import Code
from castiron._backends.cpu.kernels.convolution import beats_bfloat16
from castiron._backends.cpu.kernels.microkernels import needs_headroom, without_idle_extensions
from castiron._backends.cpu.targets import Options, Target
from castiron._backends.cuda.build import legalise
from castiron._backends.cuda.target import is_cuda
from castiron._driver import backends
from castiron._driver.job import Job, Request, started
from castiron._driver.quantising import prepare
from castiron._driver.sources import read_models
from castiron._format.bundle import Bundle
from castiron._format.step_map import as_attachment
from castiron._ir.delegated import regions_of
from castiron._ir.graph import Graph
from castiron._passes.deduplicate_constants import deduplicate_constants
from castiron._passes.optimise import FOR_CPU_CACHES, finish, optimise, simplify
from castiron._passes.strip import stripped
from castiron._quantise.halves import store_halves
from castiron._quantise.non_finite import refuse_non_finite
from castiron._quantise.prepared import Prepared
from castiron._quantise.recipe import CALIBRATED
from castiron._quantise.report import describe_cost
from castiron._quantise.samples import samples_for
from castiron._quantise.schemes import Schemes
from castiron._reference.model import Model
from castiron._runtime.program import Program, describe, from_bundle
from castiron._support.distribution import version
from castiron._support.dump import Dump
from castiron._support.errors import VerifyError
from castiron._verify import self_test
from castiron._verify.noise import noise_attachment
from castiron._verify.probes import narrowed_ranges
from castiron._verify.reference import ReferenceFails
from castiron._verify.verifier import Verifier
from castiron.delegates import PyTorch
from castiron.delegates._placing import check_modules, place

Methods = Mapping[str, Prepared]


@dataclass(frozen=True)
class _Compiled:
    """By one back end."""

    methods: Methods
    bundles: Sequence[Bundle]  # one for each target
    trials: Sequence[bytes | None]  # each method's part of the self-test


def _ignore(_: object) -> None:
    pass


def compile_program(request: Request) -> Program:
    chosen = backends.resolve_targets(request.target)
    with started(request) as job:
        return run(job, chosen)


def run(
    job: Job, chosen: Sequence[Target], generated: Callable[[Code], object] = _ignore
) -> Program:
    """`generated` sees each target's code before it is linked."""
    if has_gpu := any(map(is_cuda, chosen)):
        backends.check_options_for_gpu(job)
    models = read_models(job)
    if has_gpu:
        backends.check_models_for_gpu(models)
    job.notes += (note for model in models.values() for note in narrowed_ranges(model))

    parts = []
    for group in backends.by_backend(chosen):
        with backends.able_to_run(job, group[0]):
            parts.append(_compiled(job, _optimised(job, models, group), group, generated))

    # The first rounds the most, so what it may lose holds for all.
    first, bundles = parts[0], [bundle for part in parts for bundle in part.bundles]
    losses = {name: x.report.outputs for name, x in first.methods.items() if x.report}
    attached = {name: data for each in bundles for name, data in each.attachments.items()}
    attached |= job.attachments | noise_attachment(losses) | self_test.attachments(first.trials)
    builds = tuple(each.builds[0] for each in bundles)
    program = from_bundle(replace(bundles[0], builds=builds, attachments=attached))

    if job.request.precision == "bfloat16":
        for name in (target.name for target in chosen if not target.has(targets.Feature.BF16_DOT)):
            job.notes.append(f"{name} has no bfloat16 instructions, so float32 is faster there.")
    if losses:
        scheme = job.recipe.name or "float16" * any(not x.is_exact for x in job.delegates)
        job.notes.append(describe_cost(scheme, first.methods, describe(program).file_bytes))
    return program


def rebuilt(options: Options, model: Model) -> Program:
    """Unquantised and unchecked, for a check that needs more of the model's values."""
    methods = {"forward": Prepared(model, model.graph, optimise(model.graph, Dump()))}
    return from_bundle(_bundle(methods, options, Dump()))


def _optimised(job: Job, models: Mapping[str, Model], chosen: Sequence[Target]) -> Methods:
    """The passes, quantisation and delegates' regions, once for all targets."""
    request = job.request
    check_modules(job.delegates, [model.graph for model in models.values()])

    def finished(name: str, graph: Graph) -> Graph:
        for delegate in (x for x in job.delegates if not isinstance(x, PyTorch)):
            job.progress(f"compiling for {delegate.name}")
            graph, note = place(graph, models[name], delegate, request.strip)
            job.notes.append(f"{name}: {note}" if len(models) > 1 else note)
        if request.quantize in CALIBRATED:
            graph = refuse_non_finite(graph)
        is_gpu = is_cuda(chosen[0])
        graph = finish(graph, job.dump, FOR_CPU_CACHES if is_gpu else ())
        if is_gpu:
            graph = legalise(graph)
        if is_gpu and request.precision == "float16":
            (sample,) = samples_for(name, models, job.recipe)
            job.dump.stage(
                "store_halves", graph := store_halves(graph, job.recipe.keeps_float, sample)
            )
        return stripped(graph) if request.strip else graph

    options = [Options(target, request.strict_math) for target in chosen]
    schemes = Schemes(needs_headroom(chosen), lambda x: any(beats_bfloat16(x, o) for o in options))
    methods = prepare(job, models, schemes, lambda graph: simplify(graph, job.dump), finished)
    if len(methods) > 1:  # the passes made each method its own copy of some weights
        shared = deduplicate_constants([method.graph for method in methods.values()])
        for name, graph in zip(methods, shared, strict=True):
            methods[name] = replace(methods[name], graph=graph)
    return methods


def _compiled(
    job: Job, methods: Methods, chosen: Sequence[Target], generated: Callable[[Code], object]
) -> _Compiled:
    request, graphs = job.request, [method.graph for method in methods.values()]
    chosen = targets.best_first(without_idle_extensions(x, graphs) for x in chosen)
    job.progress("running PyTorch")
    verifiers = {name: Verifier(method) for name, method in methods.items() if request.verify}

    def checked(strict_math: bool) -> _Compiled:
        options = [Options(target, strict_math) for target in chosen]
        bundles = [_bundle(methods, x, job.dump, job.progress, generated) for x in options]
        trials = _check(job, methods, verifiers, options, bundles) if verifiers else []
        return _Compiled(methods, bundles, trials)

    try:
        return checked(request.strict_math)
    except VerifyError as failure:
        if request.strict_math or is_cuda(chosen[0]) or isinstance(failure, ReferenceFails):
            raise
    # Winograd rounds in proportion to its inputs, which matters where they nearly cancel.
    job.notes.append("Only strict_math gave PyTorch's answers for this model, so it is on.")
    return checked(True)


def _bundle(
    methods: Methods,
    options: Options,
    dump: Dump,
    progress: Callable[[str], object] = _ignore,
    generated: Callable[[Code], object] = _ignore,
) -> Bundle:
    """The back end's work for one target."""
    described = tuple(method.model.method(name) for name, method in methods.items())
    graphs = [method.graph for method in methods.values()]
    code, build = backends.build(graphs, options, dump, progress, generated)
    producer = f"castiron {version()}, torch {torch.__version__}"
    attachments = as_attachment(options.target.name, code.step_maps)
    return Bundle(described, (build,), code.state, producer, attachments, regions_of(graphs))


def _check(
    job: Job,
    methods: Methods,
    verifiers: Mapping[str, Verifier],
    builds: Sequence[Options],
    bundles: Sequence[Bundle],
) -> list[bytes | None]:
    """Raises VerifyError, or returns each method's part of the self-test."""
    trials: dict[str, bytes | None] = {}
    for options, bundle in zip(builds, bundles, strict=True):
        if not targets.runs_here(target := options.target):
            name = target.architecture if is_cuda(target) else target.name
            job.notes.append(
                f"This CPU cannot run {name} code, so the same plan was built for this "
                "CPU and checked."
            )
            options = replace(options, target=target.emulated_on(targets.native()))
            bundle = _bundle(methods, options, Dump(), job.progress)
        job.progress("checking against PyTorch")
        program, rebuild = from_bundle(bundle), functools.partial(rebuilt, options)
        for name, verifier in verifiers.items():
            job.notes += verifier.check(program.method(name), rebuild)
            if name not in trials:
                trials[name] = verifier.trial(program.method(name), rebuild)
        del program  # its arena, and its copy of the weights
    return list(trials.values())
