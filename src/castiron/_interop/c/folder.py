"""Writes a folder whole or not at all, and replaces only what an earlier export left untouched."""

import contextlib
import errno
import hashlib
import os
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path

from castiron._support.errors import InputError

_RECORD = ".castiron-export"  # each file's checksum, as sha256sum writes them
_FINDERS = ".DS_Store"  # macOS leaves it in any folder that was looked at

Pieces = Iterable[str | memoryview]  # of a file


def check_replaceable(path: str | os.PathLike[str]) -> None:
    """Raises now what `write_folder` would raise after a long job."""
    with _beside(path) as (folder, _):
        _check(folder, path)


def write_folder(path: str | os.PathLike[str], files: Iterable[tuple[str, Pieces]]) -> None:
    """`files` gives each one's path in the folder, and its contents."""
    with _beside(path) as (folder, work):
        new, old = work / "new", work / "old"
        record = []
        for name, pieces in files:
            write_file(new / name, pieces)
            record.append(f"{_record_line(new, new / name)}\n")
        write_file(new / _RECORD, record)
        _check(folder, path)
        try:
            if folder.exists():
                shutil.copymode(folder, new)
                folder.rename(old)
            new.rename(folder)
        finally:
            if old.exists() and new.exists():
                old.rename(folder)


def _check(folder: Path, path: str | os.PathLike[str]) -> None:
    if not folder.exists():
        return
    if not folder.is_dir():
        raise NotADirectoryError(errno.ENOTDIR, os.strerror(errno.ENOTDIR))
    if Path.cwd().is_relative_to(folder):
        raise InputError(
            f"{os.fspath(path)}: that would replace the current folder. Name a new one."
        )
    record = folder / _RECORD
    lines = record.read_text("utf-8", "replace").splitlines() if record.is_file() else []
    if stranger := next(_strangers(folder, folder, lines), None):
        raise InputError(
            f"{Path(path, stranger.relative_to(folder))} is not as an export left it, and would be "
            "lost. Move it away, or name a new folder."
        )


def _strangers(root: Path, folder: Path, lines: list[str]) -> Iterator[Path]:
    for entry in sorted(folder.iterdir()):
        if entry.is_symlink():
            yield entry
        elif entry.is_dir() and any(f"  {_name(root, entry)}/" in line for line in lines):
            yield from _strangers(root, entry, lines)
        elif entry.is_file() and (entry == root / _RECORD or entry.name == _FINDERS):
            continue
        elif not (entry.is_file() and _record_line(root, entry) in lines):
            yield entry


def _record_line(root: Path, file: Path) -> str:
    with file.open("rb") as opened:
        return f"{hashlib.file_digest(opened, 'sha256').hexdigest()}  {_name(root, file)}"


def _name(root: Path, file: Path) -> str:
    return file.relative_to(root).as_posix()


def write_file(file: Path, pieces: Pieces) -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    with file.open("xb") as opened:
        opened.writelines(x.encode() if isinstance(x, str) else x for x in pieces)
        opened.flush()
        os.fsync(opened.fileno())


@contextlib.contextmanager
def _beside(path: str | os.PathLike[str]) -> Iterator[tuple[Path, Path]]:
    """The real folder, and a temporary one beside it. An OSError names `path`."""
    folder = Path(os.path.realpath(path))  # a symbolic link stays one
    work = folder.parent / f".castiron-{os.urandom(8).hex()}.tmp"
    try:
        work.mkdir()
        yield folder, work
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None
    finally:
        shutil.rmtree(work, ignore_errors=True)
