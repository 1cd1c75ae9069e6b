"""Keep PyTorch's answers and the peers' converted files, so that a rerun costs only the timing."""

import inspect
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import convert, models, predictions, results, seeding
from benchmarks.answers import Answers
from benchmarks.comparison import Candidate
from benchmarks.engines import Format
from benchmarks.quantisers import Recipe, decoding
from benchmarks.samples import Inputs
from harness import cache, machine
from harness.machine import version
from harness.process import ChildError, in_child

_MODEL_PACKAGES = ("torch", "timm", "effdet", "ultralytics", "monai", "transformers")
_MODEL_SOURCES = (models, seeding, results, convert._Flat)
_IRON = "model.iron"
_LOGITS = "logits.npy"


def root() -> Path:
    return cache.root("benchmarks")


def answers(model: str) -> Answers:
    folder = _folder(model, "answers", (), [convert.write_answers, Answers.save])
    return Answers.load(cache.fill(folder, partial(in_child, convert.write_answers, model)))


def batch_answers(model: str, batch: int) -> Answers:
    write = partial(convert.write_batch_answers, model, batch, answers(model).own_errors)
    folder = _folder(model, "answers", (), [convert.write_batch_answers, Answers.save], batch)
    return Answers.load(cache.fill(folder, partial(in_child, write)))


def peer_file(model: str, file_format: Format) -> Path:
    """Return the converted model, or raise the `ChildError` that its conversion raised."""
    sources, facts = [convert.write_peer, file_format.convert], []
    write = partial(convert.write_peer, model, file_format)
    if file_format.source:
        source = peer_file(model, file_format.source)
        write, facts = partial(file_format.convert, source), [source.parent.name]
        sources.append(inspect.getmodule(file_format.convert))
    folder = _folder(model, file_format.name, file_format.packages, sources, *facts)
    _convert(folder, write)
    return folder / file_format.file


def quantised_file(model: str, recipe: Recipe, calibration: list[Inputs]) -> Path:
    """Like `peer_file`, for a model that a peer has quantised."""
    if recipe.from_module:
        write = partial(convert.write_quantised, model, recipe, calibration)
    else:
        source = peer_file(model, recipe.format)
        write = partial(recipe.quantise, source, calibration, **recipe.settings)
    packages = recipe.format.packages + recipe.packages
    sources = [recipe.format.convert, inspect.getmodule(recipe.quantise), decoding]
    folder = _folder(model, recipe.route, packages, sources, recipe.settings, _digest(calibration))
    _convert(folder, write)
    return folder / recipe.format.file


def castiron_file(model: str, target: str, **options: Any) -> Path:
    """Return the compiled model, which is kept until any file of castiron's changes."""
    settings = options | {"calibration": _digest(options.get("calibration", []))}
    facts = cache.source_digest(), machine.cpu_name(), target, settings
    folder = _folder(model, "iron", ["ziglang"], [convert.write_castiron], *facts)
    write = partial(convert.write_castiron, model, target, **options)
    cache.fill(folder, lambda scratch: in_child(write, scratch / _IRON))
    return folder / _IRON


def web_folder(model: str) -> Path:
    """Like `castiron_file`, for an export for the web."""
    folder = _folder(model, "web", ["ziglang"], [convert.write_web], cache.source_digest())
    cache.fill(folder, lambda scratch: in_child(convert.write_web, model, scratch / "export"))
    return folder / "export"


def float_logits(model: str, calls: list[Inputs]) -> np.ndarray:
    folder = _folder(model, "logits", (), [convert.write_logits], _digest(calls))
    write = partial(convert.write_logits, model, calls)
    cache.fill(folder, lambda scratch: in_child(write, scratch / _LOGITS))
    return np.load(folder / _LOGITS)


def peer_logits(model: str, candidate: Candidate, calls: list[Inputs]) -> np.ndarray:
    # Whether sums saturate depends on the CPU.
    facts = candidate.path.parent.name, machine.cpu_name(), candidate.environment, _digest(calls)
    folder = _folder(model, "logits", [candidate.engine], [candidate.load, predictions], *facts)
    cache.fill(folder, lambda new: np.save(new / _LOGITS, predictions.logits(candidate, calls)))
    return np.load(folder / _LOGITS)


def _convert(folder: Path, convert_into: Callable[[Path], object]) -> None:
    cache.fill(folder, partial(in_child, convert_into), keep_failure=True)
    if failure := cache.failure(folder):
        raise ChildError(failure)


def _digest(calls: list[Inputs]) -> str:
    return cache.digest(*(x.tobytes() for inputs in calls for x in inputs))


def _folder(
    model: str, kind: str, packages: Iterable[str], writers: Iterable[Any], *facts: object
) -> Path:
    versions = [f"{package} {version(package)}" for package in (*_MODEL_PACKAGES, *packages)]
    sources = [inspect.getsource(source) for source in (*_MODEL_SOURCES, *writers)]
    return root() / model / f"{kind}-{cache.digest(*versions, *sources, *facts)}"
