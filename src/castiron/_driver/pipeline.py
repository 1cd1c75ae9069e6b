"""The way through the compiler, stage by stage."""

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import torch

from castiron._backends.cpu import targets
from castiron._backends.cpu.codegen import Code
from castiron._backends.cpu.codegen.weights import WeightStore
from castiron._backends.cpu.kernels.microkernels import without_idle_extensions
from castiron._backends.cpu.targets import Options, Target
from castiron._driver import backends
from castiron._driver.backends import backend_of
from castiron._driver.calibration import samples_for
from castiron._driver.fallback import with_fallback
from castiron._driver.hub_text import with_own_scheme
from castiron._driver.job import Job, Request, started
from castiron._driver.quantising import prepare
from castiron._driver.sources import read_models
from castiron._driver.summary import Check, summarise
from castiron._format.bundle import Bundle
from castiron._format.step_map import as_attachment
from castiron._ir.delegated import regions_of
from castiron._ir.graph import Graph
from castiron._passes.deduplicate_constants import deduplicate_constants
from castiron._passes.optimise import optimise, run_passes, simplify
from castiron._passes.strip import stripped
from castiron._quantise.non_finite import refuse_non_finite
from castiron._quantise.prepared import Prepared
from castiron._quantise.recipe import CALIBRATED
from castiron._quantise.report import describe_cost
from castiron._reference.model import Model
from castiron._runtime.program import Program, describe, from_bundle, only_to_run
from castiron._support.distribution import version
from castiron._support.dtypes import HALVES, DType
from castiron._support.dump import Dump
from castiron._support.errors import VerifyError
from castiron._support.notes import tell_summary
from castiron._verify import self_test
from castiron._verify.noise import noise_attachment
from castiron._verify.probes import narrowed_ranges
from castiron._verify.reference import ReferenceFails
from castiron._verify.verifier import Verifier
from castiron.delegates import PyTorch
from castiron.delegates._placing import check_modules, place

Methods = Mapping[str, Prepared]
Checked = Callable[[Bundle, Mapping[str, Verifier]], object]


@dataclass(frozen=True)
class _Compiled:
    """By one back end."""

    methods: Methods
    bundles: Sequence[Bundle]  # one for each target
    store: WeightStore  # with the weights of all of them
    trials: Sequence[bytes | None]  # each method's part of the self-test
    checks: Sequence[Check]


def _ignore(*_: object) -> None:
    pass


def compile_program(request: Request) -> Program:
    chosen = backends.resolve_targets(request.target)
    with started(with_own_scheme(request)) as job:
        program = run(job, chosen)
    tell_summary(job.summary)
    return program


def run(
    job: Job,
    chosen: Sequence[Target],
    generated: Callable[[Code], object] = _ignore,
    passed: Checked = _ignore,
    packs_at_load: bool = True,
) -> Program:
    """`generated` sees each target's code before it is linked. `passed` sees its bundle after the
    check, and may make another."""
    groups = {backend: list(some) for backend, some in itertools.groupby(chosen, backend_of)}
    for backend in groups:
        backend.check_options(job)
    models = read_models(job)
    for backend in groups:
        backend.check_models(models)
    job.notes += (note for model in models.values() for note in narrowed_ranges(model))

    # Each back end rounds weights in its own way.
    shares_weights = job.recipe.is_exact and not job.recipe.halves_exact_weights
    halves = _halves_to_widen(job, models)
    parts: list[_Compiled] = []
    for backend, group in groups.items():
        store = parts[-1].store if parts and shares_weights else WeightStore(packs_at_load, halves)
        with backend.able_to_run(job):
            methods = _optimised(job, models, group)
            parts.append(_compiled(job, methods, group, store, generated, passed))

    # The first rounds the most, so what it may lose holds for all.
    first, bundles = parts[0], [bundle for part in parts for bundle in part.bundles]
    losses = {name: x.report.outputs for name, x in first.methods.items() if x.report}
    attached = {name: data for each in bundles for name, data in each.attachments.items()}
    attached |= job.attachments | noise_attachment(losses) | self_test.attachments(first.trials)
    builds = tuple(
        replace(each.builds[0], weights=(parts[-1] if shares_weights else part).store.blob)
        for part in parts
        for each in part.bundles
    )
    program = from_bundle(replace(bundles[0], builds=builds, attachments=attached))

    if job.request.precision == "bfloat16":
        kinds = targets.Feature.BF16_DOT, targets.Feature.BF16_MMLA, targets.Feature.TILES
        for name in (x.name for x in targets.leading(chosen) if not any(map(x.has, kinds))):
            job.notes.append(f"{name} has no bfloat16 instructions, so float32 is faster there.")
    file, rounding = describe(program), ""
    if losses:
        scheme = job.recipe.name or "float16" * any(not x.is_exact for x in job.delegates)
        job.notes.append(describe_cost(scheme, first.methods, file.file_bytes))
        rounding = f"{scheme} rounding" if scheme else "its own quantisation"
    checks = [check for part in parts for check in part.checks]
    job.summary = summarise(file, checks, next(iter(models.values())).framework, rounding)
    return program


def rebuilt(options: Options, model: Model) -> Program:
    """Unquantised and unchecked, for a check that needs more of the model's values."""
    graph = backend_of(options.target).legalise(optimise(model.graph, Dump()))
    methods = {"forward": Prepared(model, model.graph, graph)}
    return from_bundle(_bundle(methods, options, WeightStore(), Dump()))


def _halves_to_widen(job: Job, models: Mapping[str, Model]) -> list[DType]:
    """A language model's cache may be in halves too, but its weights must be read in place."""
    if not job.recipe.is_exact or job.recipe.halves_exact_weights:
        return []
    computed = {value.dtype for model in models.values() for value in model.graph.producers}
    return sorted(computed & HALVES, key=str)


def _optimised(job: Job, models: Mapping[str, Model], chosen: Sequence[Target]) -> Methods:
    """The passes, quantisation and delegates' regions, once for all targets of a back end."""
    request, backend = job.request, backend_of(chosen[0])
    check_modules(job.delegates, [model.graph for model in models.values()])
    schemes = backend.schemes([Options(target, request.strict_math) for target in chosen])

    def finished(name: str, graph: Graph) -> Graph:
        for delegate in (x for x in job.delegates if not isinstance(x, PyTorch)):
            job.progress(f"compiling for {delegate.name}")
            graph, note = place(graph, models[name], delegate, request.strip)
            job.notes.append(f"{name}: {note}" if len(models) > 1 else note)
        if request.quantize in CALIBRATED:
            graph = run_passes(graph, [refuse_non_finite])
        graph = backend.finish(job, graph, chosen, schemes, lambda: samples_for(job, name, models))
        return run_passes(graph, [stripped]) if request.strip else graph

    methods = prepare(job, models, schemes, lambda graph: simplify(graph, job.dump), finished)
    if len(methods) > 1:  # the passes made each method its own copy of some weights
        shared = deduplicate_constants([method.graph for method in methods.values()])
        for name, graph in zip(methods, shared, strict=True):
            methods[name] = replace(methods[name], graph=graph)
    return methods


def _compiled(
    job: Job,
    methods: Methods,
    chosen: Sequence[Target],
    earlier: WeightStore,
    generated: Callable[[Code], object],
    passed: Checked,
) -> _Compiled:
    request, graphs = job.request, [method.graph for method in methods.values()]
    chosen = targets.best_first(without_idle_extensions(x, graphs) for x in chosen)
    framework = next(iter(methods.values())).model.framework
    job.progress(f"running {framework}")
    verifiers = {name: Verifier(method) for name, method in methods.items() if request.verify}

    def checked(strict_math: bool, chosen: Sequence[Target]) -> _Compiled:
        options, store = [Options(target, strict_math) for target in chosen], earlier.copy()
        bundles = [_bundle(methods, x, store, job.dump, job.progress, generated) for x in options]
        found = _check(job, methods, verifiers, options, bundles, store) if verifiers else ([], [])
        for bundle in bundles:
            passed(bundle, verifiers)
        return _Compiled(methods, bundles, store, *found)

    try:
        return with_fallback(functools.partial(checked, request.strict_math), chosen, job.notes)
    except VerifyError as failure:
        may_help = backend_of(chosen[0]).has_winograd and not request.strict_math
        if not may_help or isinstance(failure, ReferenceFails):
            raise
    # Winograd rounds in proportion to its inputs, which matters where they nearly cancel.
    job.notes.append(f"Only strict_math gave {framework}'s answers for this model, so it is on.")
    return with_fallback(functools.partial(checked, True), chosen, job.notes)


def _bundle(
    methods: Methods,
    options: Options,
    store: WeightStore,
    dump: Dump,
    progress: Callable[[str], object] = _ignore,
    generated: Callable[[Code], object] = _ignore,
) -> Bundle:
    """The back end's work for one target."""
    described = tuple(method.model.method(name) for name, method in methods.items())
    graphs = [method.graph for method in methods.values()]
    backend = backend_of(options.target)
    generated(code := backend.generate(graphs, options, dump, progress, store))
    build = backend.link(code, options, progress)
    producer = f"castiron {version()}, torch {torch.__version__}"
    attachments = as_attachment(options.target.name, code.step_maps)
    if code.seed_offset is not None:
        attachments["seed-offset"] = code.seed_offset.to_bytes(8, "little")
    return Bundle(described, (build,), code.state, producer, attachments, regions_of(graphs))


def _check(
    job: Job,
    methods: Methods,
    verifiers: Mapping[str, Verifier],
    builds: Sequence[Options],
    bundles: Sequence[Bundle],
    store: WeightStore,
) -> tuple[list[bytes | None], list[Check]]:
    """Raises VerifyError, or returns the methods' parts of the self-test and the builds' checks."""
    trials: dict[str, bytes | None] = {}
    checks = []
    for options, bundle in zip(builds, bundles, strict=True):
        target, errors = options.target, []
        proxy = "in an emulator" if backend_of(target).is_emulated() else ""
        if not targets.runs_here(target):
            proxy = proxy or "by proxy, as code for this CPU"
            name = target.name if target.features else target.architecture
            job.notes.append(
                f"This CPU cannot run {name} code, so the same plan was built for this "
                "CPU and checked."
            )
            options = replace(options, target=target.emulated_on(targets.native()))
            bundle = _bundle(methods, options, store.copy(), Dump(), job.progress)
        job.progress(f"checking against {next(iter(methods.values())).model.framework}")
        program, rebuild = only_to_run(bundle), functools.partial(rebuilt, options)
        for name, verifier in verifiers.items():
            error, notes = verifier.check(program.method(name), rebuild)
            errors.append(error)
            job.notes += notes
            if name not in trials:
                trials[name] = verifier.trial(program.method(name), rebuild)
        for check in job.checks:
            check(program)
        del program  # its arena, and its copy of the weights
        checks.append(Check(target.name, max(errors), proxy))
    return list(trials.values()), checks
