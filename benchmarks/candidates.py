"""Get each engine's files for a model, at one precision, and time them."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks import convert, files, samples
from benchmarks.answers import Answers
from benchmarks.comparison import Candidate, Outcome, compare
from benchmarks.engines import ENGINES, OURS, openvino
from benchmarks.quantisers import RECIPES
from benchmarks.report import Row
from harness import machine
from harness.cli import progress
from harness.machine import version
from harness.process import ChildError, Workers, in_child, parallel_map


@dataclass(frozen=True)
class Setting:
    target: str
    precision: str
    """`float32`, `bfloat16`, or a scheme of quantisation."""
    reuse: bool
    """Whether castiron's files are cached as the peers' are."""


def engines_at(precision: str) -> list[str]:
    if precision == "bfloat16":
        return ["openvino", OURS]
    if precision in RECIPES:
        return [*dict.fromkeys(recipe.engine for recipe in RECIPES[precision]), OURS]
    return list(ENGINES)


def describe(target: str, engines: list[str], *precisions: str) -> machine.Setup:
    recipes = [recipe for precision in precisions for recipe in RECIPES.get(precision, ())]
    tools = [name for recipe in recipes if recipe.engine in engines for name in recipe.packages]
    return machine.describe(target, ["torch", *engines, *tools])


def prepare(models: list[str], engines: list[str], setting: Setting) -> None:
    """Make the files that are kept, for one model on each CPU. Failures are met again later."""
    kept = [engine for engine in engines if engine != OURS or setting.reuse]
    parallel_map(partial(_prepare, kept, setting), models)


def _prepare(engines: list[str], setting: Setting, model: str) -> None:
    with contextlib.suppress(ChildError):
        files.answers(model)
        for engine in engines:
            list(candidates_for(model, engine, setting, files.root()))


def candidates_for(
    model: str, engine: str, setting: Setting, folder: Path
) -> Iterator[Candidate | Outcome]:
    """Yield a candidate for each of the engine's routes, or the reason why there is none."""
    load = ENGINES[engine].load
    if engine == OURS:
        progress(f"{model}: compiling")
        try:
            yield Candidate(engine, "iron", load, _compile(model, setting, folder))
        except ChildError as error:
            yield Outcome(engine, "iron", failure="fails to compile", detail=str(error))
        return

    if setting.precision == "bfloat16":
        load = partial(load, precision=None)
    for route, packages, fetch in _routes(model, engine, setting.precision):
        if missing := [name for name in (engine, *packages) if not version(name)]:
            yield Outcome(engine, route, failure="not installed", detail=missing[0])
            continue
        progress(f"{model}: {route} file for {engine}")
        try:
            yield Candidate(engine, route, load, fetch(), environment(engine, setting.target))
        except ChildError as error:
            yield Outcome(engine, route, failure="fails to convert", detail=str(error))


def environment(engine: str, target: str) -> dict[str, str]:
    return openvino.AVX2_ONLY if engine == "openvino" and target.startswith("x86_64-v3") else {}


def measure_row(
    model: str,
    entries: list[Candidate | Outcome],
    answers: Answers,
    threads: int,
    seconds: float,
    kept: Workers | None = None,
) -> Row:
    progress(f"{model}: timing with threads={threads}")
    cpus = machine.pick_cpus(threads)
    peak_before = machine.fma_peak(cpus)
    candidates = [x for x in entries if isinstance(x, Candidate)]
    measured = iter(compare(candidates, answers, cpus, seconds, kept))
    outcomes = [next(measured) if isinstance(x, Candidate) else x for x in entries]
    return Row(model, threads, outcomes, peak_before, machine.fma_peak(cpus))


def _routes(
    model: str, engine: str, precision: str
) -> Iterator[tuple[str, tuple[str, ...], Callable[[], Path]]]:
    """Yield each route's name, the distributions that it needs, and what gets its file."""
    if precision not in RECIPES:
        for form in ENGINES[engine].formats:
            yield form.name, form.packages, partial(files.peer_file, model, form)
        return
    calibration = samples.calibration(model, precision)
    for recipe in RECIPES[precision]:
        if recipe.engine == engine:
            fetch = partial(files.quantised_file, model, recipe, calibration)
            yield recipe.route, recipe.format.packages + recipe.packages, fetch


def _compile(model: str, setting: Setting, folder: Path) -> Path:
    options: dict[str, Any] = {}
    if setting.precision != "float32":
        options["quantize" if setting.precision in RECIPES else "precision"] = setting.precision
    if setting.precision == "int8":
        options["calibration"] = samples.calibration(model, setting.precision)
    return compile_model(model, setting.target, setting.reuse, folder / "model.iron", **options)


def compile_model(model: str, target: str, reuse: bool, path: Path, **options: Any) -> Path:
    """Return castiron's file, which is at `path` unless it is kept for reuse."""
    if reuse:
        return files.castiron_file(model, target, **options)
    in_child(partial(convert.write_castiron, model, target, path, **options))
    return path
