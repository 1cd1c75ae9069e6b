"""Keep PyTorch's answers and the peers' converted files, so that a rerun costs only the timing."""

import hashlib
import inspect
import os
import tempfile
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import castiron
from benchmarks import convert, machine, models, predictions, results, seeding
from benchmarks.answers import Answers
from benchmarks.engines import Format, version
from benchmarks.quantisers import Recipe, decoding
from benchmarks.race import Entrant
from benchmarks.samples import Inputs
from benchmarks.worker import WorkerError, WorkerLostError, in_fresh_process

_MODEL_PACKAGES = ("torch", "timm", "effdet", "ultralytics", "monai", "transformers")
_MODEL_SOURCES = (models, seeding, results, convert._Flat)
_FAILURE = "failure.txt"
_IRON = "model.iron"
_LOGITS = "logits.npy"


def root() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "castiron-benchmarks"


def answers(model: str) -> Answers:
    folder = _folder(model, "answers", (), [convert.write_answers, Answers.save])
    fill(folder, lambda scratch: in_fresh_process(convert.write_answers, model, scratch))
    return Answers.load(folder)


def batch_answers(model: str, batch: int) -> Answers:
    write = partial(convert.write_batch_answers, model, batch, answers(model).own_errors)
    folder = _folder(model, "answers", (), [convert.write_batch_answers, Answers.save], batch)
    fill(folder, lambda scratch: in_fresh_process(write, scratch))
    return Answers.load(folder)


def peer_file(model: str, file_format: Format) -> Path:
    """Return the converted model, or raise the `WorkerError` that its conversion raised."""
    sources = [convert.write_peer, file_format.convert]
    folder = _folder(model, file_format.name, file_format.packages, sources)
    _convert(folder, partial(convert.write_peer, model, file_format))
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
    facts = source_digest(), machine.cpu_name(), target, settings
    folder = _folder(model, "iron", ["ziglang"], [convert.write_castiron], *facts)
    write = partial(convert.write_castiron, model, target, **options)
    fill(folder, lambda scratch: in_fresh_process(write, scratch / _IRON))
    return folder / _IRON


def source_digest() -> str:
    source = hashlib.sha256()
    for path in sorted(Path(castiron.__file__).parent.rglob("*")):
        if path.is_file() and "__pycache__" not in path.parts:
            source.update(path.name.encode() + path.read_bytes())
    return source.hexdigest()


def float_logits(model: str, calls: list[Inputs]) -> np.ndarray:
    folder = _folder(model, "logits", (), [convert.write_logits], _digest(calls))
    write = partial(convert.write_logits, model, calls)
    fill(folder, lambda scratch: in_fresh_process(write, scratch / _LOGITS))
    return np.load(folder / _LOGITS)


def peer_logits(model: str, entrant: Entrant, calls: list[Inputs]) -> np.ndarray:
    # Whether sums saturate depends on the CPU.
    facts = entrant.path.parent.name, machine.cpu_name(), entrant.environment, _digest(calls)
    folder = _folder(model, "logits", [entrant.engine], [entrant.load, predictions], *facts)
    fill(folder, lambda scratch: np.save(scratch / _LOGITS, predictions.logits(entrant, calls)))
    return np.load(folder / _LOGITS)


def _convert(folder: Path, convert_into: Callable[[Path], object]) -> None:
    def write(scratch: Path) -> None:
        try:
            in_fresh_process(convert_into, scratch)
        except WorkerLostError:
            raise  # Perhaps it ran out of memory, so the next run tries again.
        except WorkerError as error:
            (scratch / _FAILURE).write_text(str(error))

    fill(folder, write)
    if (folder / _FAILURE).exists():
        raise WorkerError((folder / _FAILURE).read_text())


def _digest(calls: list[Inputs]) -> str:
    return hashlib.sha256(b"".join(x.tobytes() for inputs in calls for x in inputs)).hexdigest()


def _folder(
    model: str, kind: str, packages: Iterable[str], writers: Iterable[Any], *facts: object
) -> Path:
    versions = [f"{package} {version(package)}" for package in (*_MODEL_PACKAGES, *packages)]
    sources = [inspect.getsource(source) for source in (*_MODEL_SOURCES, *writers)]
    key = hashlib.sha256("\n".join([*versions, *sources, *map(str, facts)]).encode()).hexdigest()[
        :16
    ]
    return root() / model / f"{kind}-{key}"


def fill(folder: Path, write: Callable[[Path], None]) -> None:
    """Make `folder` unless it exists, in one step, so that an interrupted run leaves no half."""
    if folder.exists():
        return
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent) as parent:
        scratch = Path(parent) / folder.name
        scratch.mkdir()
        write(scratch)
        if not folder.exists():
            scratch.rename(folder)
