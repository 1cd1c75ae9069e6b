"""The way through the compiler, stage by stage."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from tqdm import tqdm

from castiron._backends.cpu import targets
from castiron._backends.cpu.build import generate, link
from castiron._backends.cpu.codegen import Code
from castiron._driver.prepare import Prepared, prepare
from castiron._format.bundle import Bundle
from castiron._format.step_map import as_attachment
from castiron._frontends.torch.capture import Captured, capture
from castiron._frontends.torch.size_coverage import capture_model, covered
from castiron._frontends.torch.sources import Source, open_source, quiet_torch
from castiron._ir.delegated import regions_of
from castiron._ir.quantised import low_precision_types
from castiron._lower.scheduler import Options
from castiron._passes.optimise import optimise
from castiron._quantise.recipe import CALIBRATED, Recipe
from castiron._quantise.report import describe_cost
from castiron._runtime.program import Program, describe, from_bundle
from castiron._support.distribution import require_transformers, version
from castiron._support.dump import Dump
from castiron._support.errors import CompileError, VerifyError
from castiron._support.notes import tell
from castiron._verify import Verifier, self_test
from castiron._verify.noise import noise_attachment
from castiron._verify.probes import narrowed_ranges
from castiron._verify.reference import ReferenceFails
from castiron.delegates import Delegate, PyTorch
from castiron.delegates._interface import resolve
from castiron.llm._contents import is_language_model


@dataclass(frozen=True)
class Request:
    """The arguments of `castiron.compile`."""

    source: Any
    args: Sequence[Any] | None
    kwargs: Mapping[str, Any] | None
    dynamic_shapes: Any
    outputs: Sequence[str] | None
    target: str | Sequence[str]
    strict_math: bool
    verify: bool
    strip: bool = False
    context: int | None = None
    cache: str | None = None
    precision: str = "float32"
    quantize: str | None = None
    calibration: Any = None
    keep_float: Sequence[str] = ()
    delegates: Sequence[Delegate | str] = ()


def run(request: Request) -> Program:
    return run_for(request, targets.resolve(request.target), Dump(os.environ.get("CASTIRON_DUMP")))


def run_for(
    request: Request,
    chosen: Sequence[targets.Target],
    dump: Dump,
    generated: Callable[[Code], object] = lambda _: None,
) -> Program:
    recipe = Recipe(request.quantize, request.precision, request.calibration, request.keep_float)
    delegates = resolve(request.delegates)
    for delegate in delegates:
        if not delegate.dry_run:
            delegate.check_machine()
    with progress() as report, quiet_torch():
        report("exporting")
        if is_language_model(request.source):
            captured, attachments, notes = _capture_language_model(request, recipe)
        else:
            captured, attachments, notes = capture_request(request, dump, report), {}, []
        notes += (note for method in captured.values() for note in narrowed_ranges(method))
        methods = prepare(
            captured, recipe, chosen, request.strict_math, dump, report, delegates, request.strip
        )
        notes += (note for method in methods.values() for note in method.notes)
        accounts = {name: method.account for name, method in methods.items() if method.account}
        attachments |= noise_attachment({name: x.outputs for name, x in accounts.items()})
        chosen = targets.best_first(_without_idle_extensions(x, methods) for x in chosen)
        report("running PyTorch")
        verifiers = {name: Verifier(method) for name, method in methods.items() if request.verify}
        make = functools.partial(
            _checked_program, methods, attachments, verifiers, chosen, dump, report, generated
        )
        try:
            program = make(request.strict_math, notes)
        except VerifyError as failure:
            if request.strict_math or isinstance(failure, ReferenceFails):
                raise
            # Winograd rounds in proportion to its inputs, which matters where they nearly cancel.
            program = make(True, notes)
            notes.append("Only strict_math gave PyTorch's answers for this model, so it is on.")

    if recipe.precision == "bfloat16":
        lacking = (target.name for target in chosen if not target.multiplies("bfloat16"))
        notes += (f"{x} has no bfloat16 instructions, so float32 is faster there." for x in lacking)
    if accounts:
        exact = (method.exact for method in methods.values())
        scheme = recipe.name or "float16" * any(not x.is_exact for x in delegates)
        notes.append(describe_cost(scheme, accounts, exact, describe(program).file_bytes))
    tell(notes)
    return program


def _without_idle_extensions(
    target: targets.Target, methods: Mapping[str, Prepared]
) -> targets.Target:
    """A file should not ask for instructions that its code never uses."""
    used = {x for method in methods.values() for x in low_precision_types(method.graph)}
    return target.extended(x for x in target.extensions if x.multiplies.split()[-1] in used)


def _checked_program(
    methods: Mapping[str, Prepared],
    attachments: Mapping[str, bytes],
    verifiers: Mapping[str, Verifier],
    chosen: Sequence[targets.Target],
    dump: Dump,
    report: Callable[[str], object],
    generated: Callable[[Code], object],
    strict_math: bool,
    notes: list[str],
) -> Program:
    """Adds to `notes` what the user should know about the check."""
    bundles = [
        _bundle(methods, Options(target, strict_math), dump, report, generated) for target in chosen
    ]
    trials: dict[str, bytes | None] = {}
    for place, target in enumerate(chosen) if verifiers else ():
        if targets.runs_here(target):
            checked = from_bundle(bundles[place])
        else:
            notes.append(
                f"This CPU cannot run {target.name} code, so the same plan was built for this "
                "CPU and checked."
            )
            target = target.carried_by(targets.native())
            checked = from_bundle(_bundle(methods, Options(target, strict_math), Dump(), report))
        report("checking against PyTorch")
        rebuild = functools.partial(rebuilt, target, strict_math)
        for name, verifier in verifiers.items():
            notes += verifier.check(checked.method(name), rebuild)
            if name not in trials:
                trials[name] = verifier.trial(checked.method(name), rebuild)
        del checked  # its arena, and its copy of the weights

    attached = {name: data for each in bundles for name, data in each.attachments.items()}
    attached |= {**attachments, **self_test.attachments(list(trials.values()))}
    builds = tuple(each.builds[0] for each in bundles)
    return from_bundle(replace(bundles[0], builds=builds, attachments=attached))


def _bundle(
    methods: Mapping[str, Prepared],
    options: Options,
    dump: Dump,
    report: Callable[[str], object],
    generated: Callable[[Code], object] = lambda _: None,
) -> Bundle:
    described = tuple(method.captured.method(name) for name, method in methods.items())
    producer = f"castiron {version()}, torch {torch.__version__}"
    graphs = [method.graph for method in methods.values()]
    code = generate(graphs, options, dump, report)
    generated(code)
    attachments = as_attachment(options.target.name, code.step_maps)
    built = link(code, options, report)
    return Bundle(described, (built,), code.state, producer, attachments, regions_of(graphs))


def rebuilt(target: targets.Target, strict_math: bool, captured: Captured) -> Program:
    methods = {"forward": Prepared(captured, captured.graph, optimise(captured.graph, Dump()))}
    return from_bundle(_bundle(methods, Options(target, strict_math), Dump(), lambda _: None))


def capture_request(
    request: Request, dump: Dump, report: Callable[[str], object]
) -> dict[str, Captured]:
    if request.context is not None or request.cache is not None:
        raise CompileError("context and cache are for a language model: hf:NAME, or its folder.")
    calls_torch = any(isinstance(x, PyTorch) for x in resolve(request.delegates))

    def opened(source: Source) -> None:
        dump.stage("exported", source.program.graph)
        report("reading the graph")

    if not isinstance(request.source, Mapping):
        given = (request.source, request.args, request.kwargs, request.dynamic_shapes)
        return {"forward": capture_model(*given, request.outputs, opened, calls_torch=calls_torch)}
    sources = _open_methods(request)
    for source in sources.values():
        opened(source)
    captured = capture(sources.values(), request.outputs, calls_torch=calls_torch)
    return dict(zip(sources, map(covered, captured), strict=True))


def _capture_language_model(
    request: Request, recipe: Recipe
) -> tuple[dict[str, Captured], dict[str, bytes], list[str]]:
    unwanted = (request.args, request.kwargs, request.dynamic_shapes, request.outputs)
    if any(option is not None for option in unwanted):
        raise CompileError("A language model takes no args, kwargs, dynamic_shapes or outputs.")
    if recipe.quantize in CALIBRATED:
        raise CompileError("A language model takes w4, w8 or int8-dynamic, with no calibration.")
    require_transformers()
    from castiron._frontends.hub.methods import capture_methods  # it imports transformers

    cache = request.cache or ("float16" if recipe.narrows else "float32")
    return capture_methods(request.source, request.context, cache)


def _open_methods(request: Request) -> dict[str, Source]:
    options = (request.args, request.kwargs, request.dynamic_shapes)
    methods = request.source.items()
    exported = (torch.export.ExportedProgram, str, os.PathLike)
    if not methods or not all(
        isinstance(k, str) and k and isinstance(v, exported) for k, v in methods
    ):
        raise CompileError(
            "A dict gives methods by name, each an ExportedProgram or a .pt2 path, as in "
            "castiron.compile({'encode': torch.export.export(encoder, (x,)), ...})."
        )
    if any(option is not None for option in (*options, request.outputs)):
        raise CompileError(
            "Each method has its own inputs and results, so a dict of methods takes no args, "
            "kwargs, dynamic_shapes or outputs."
        )
    return {name: open_source(source, None, None) for name, source in methods}


@contextlib.contextmanager
def progress() -> Iterator[Callable[[str], object]]:
    """One line on stderr that says what is happening, if stderr is a terminal."""
    with tqdm(disable=None, leave=False, bar_format="castiron: {desc} [{elapsed}]") as line:
        yield line.set_description_str
