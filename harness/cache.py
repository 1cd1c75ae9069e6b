"""Folders and records that outlast a run. Each appears in one step, so none is ever half made."""

import hashlib
import json
import os
import tempfile
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any, TypeVar

import castiron
from harness.process import ChildError, ChildLostError

T = TypeVar("T")

_FAILURE = "failure.txt"


def root(tool: str) -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / f"castiron-{tool}"


def digest(*parts: object) -> str:
    whole = b"\n".join(part if isinstance(part, bytes) else str(part).encode() for part in parts)
    return hashlib.sha256(whole).hexdigest()[:16]


def source_digest() -> str:
    paths = sorted(Path(castiron.__file__).parent.rglob("*"))
    files = [path for path in paths if path.is_file() and "__pycache__" not in path.parts]
    return digest(*(path.name.encode() + path.read_bytes() for path in files))


def fill(folder: Path, write: Callable[[Path], object], keep_failure: bool = False) -> Path:
    """Have `write` make `folder`, unless it exists.

    With `keep_failure`, a `ChildError` is kept for `failure` to find. That of a lost child is not:
    perhaps it ran out of memory, so the next run tries again.
    """
    if folder.exists():
        return folder
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent) as parent:
        (scratch := Path(parent) / folder.name).mkdir()
        try:
            write(scratch)
        except ChildError as error:
            if not keep_failure or isinstance(error, ChildLostError):
                raise
            (scratch := Path(parent) / "failed").mkdir()
            (scratch / _FAILURE).write_text(str(error))
        if not folder.exists():
            scratch.rename(folder)
    return folder


def failure(folder: Path) -> str | None:
    return (folder / _FAILURE).read_text() if (folder / _FAILURE).exists() else None


def load_record(kind: Callable[..., T], path: Path) -> T | None:
    return kind(**json.loads(path.read_text())) if path.exists() else None


def save_record(record: Any, path: Path) -> None:
    """Write a dataclass as JSON."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_suffix(".partial")
    partial.write_text(json.dumps(asdict(record), indent=2))
    partial.replace(path)
