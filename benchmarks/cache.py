"""Keep PyTorch's answers and the peers' converted files, so that a rerun costs only the timing."""

import hashlib
import inspect
import os
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path

from benchmarks import convert, models, results, seeding
from benchmarks.answers import Answers
from benchmarks.engines import Format, version
from benchmarks.worker import WorkerError, WorkerLostError, in_fresh_process

_MODEL_PACKAGES = ("torch", "timm", "effdet", "ultralytics", "monai", "transformers")
_MODEL_SOURCES = (models, seeding, results, convert._Flat)
_FAILURE = "failure.txt"


def root() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "castiron-benchmarks"


def answers(model: str) -> Answers:
    folder = _folder(model, "answers", (), [convert.write_answers, Answers.save])
    _fill(folder, lambda scratch: in_fresh_process(convert.write_answers, model, scratch))
    return Answers.load(folder)


def peer_file(model: str, file_format: Format) -> Path:
    """Return the converted model, or raise the `WorkerError` that its conversion raised."""

    def write(scratch: Path) -> None:
        try:
            in_fresh_process(convert.write_peer, model, file_format, scratch)
        except WorkerLostError:
            raise  # Perhaps it ran out of memory, so the next run tries again.
        except WorkerError as error:
            (scratch / _FAILURE).write_text(str(error))

    sources = [convert.write_peer, file_format.convert]
    folder = _folder(model, file_format.name, file_format.packages, sources)
    _fill(folder, write)
    if (folder / _FAILURE).exists():
        raise WorkerError((folder / _FAILURE).read_text())
    return folder / file_format.file


def _folder(
    model: str, kind: str, packages: Iterable[str], writers: Iterable[Callable[..., object]]
) -> Path:
    versions = [f"{package} {version(package)}" for package in (*_MODEL_PACKAGES, *packages)]
    sources = [inspect.getsource(source) for source in (*_MODEL_SOURCES, *writers)]
    key = hashlib.sha256("\n".join(versions + sources).encode()).hexdigest()[:16]
    return root() / model / f"{kind}-{key}"


def _fill(folder: Path, write: Callable[[Path], None]) -> None:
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
