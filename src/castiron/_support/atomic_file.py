"""Writing a file so that it is either whole or as it was."""

import contextlib
import errno
import os
import shutil
import stat
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO


@contextlib.contextmanager
def atomic_file(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """A file that replaces `path` if the block succeeds. An OSError names `path`."""
    with _named(path):
        if descriptor := _redirection(path):
            with open(descriptor, "wb", closefd=False) as file:
                yield file
            return
        if _is_device_or_pipe(path):
            with open(path, "wb") as file:
                yield file
            return
        target = _target(path)
        temporary = _beside(target)
        try:
            with open(temporary, "xb") as file:
                with contextlib.suppress(FileNotFoundError):
                    shutil.copymode(target, temporary)
                yield file
                file.flush()
                os.fsync(file.fileno())
            replace(temporary, target)
        finally:
            temporary.unlink(missing_ok=True)


def replace(new: Path, target: Path) -> None:
    """Renames `new` to `target`, which another process may be using."""
    if sys.platform == "win32":
        from castiron._support.windows import replace_in_use

        replace_in_use(new, target)
    else:
        os.replace(new, target)


def check_writable(path: str | os.PathLike[str]) -> None:
    """Raises now the OSError that `atomic_file` would raise after a long job."""
    with _named(path):
        if not (_redirection(path) or _is_device_or_pipe(path)):
            temporary = _beside(_target(path))
            temporary.touch(exist_ok=False)
            temporary.unlink()


def _redirection(path: str | os.PathLike[str]) -> int | None:
    """The descriptor that a link such as /dev/stdout stands for, among a shell's 1 to 9."""
    for descriptor in range(1, 10) if os.path.islink(path) else ():
        with contextlib.suppress(OSError):
            stream = f"/dev/fd/{descriptor}"
            # The link's own mode tells whether the descriptor is open for writing.
            if os.path.samefile(path, stream) and os.lstat(stream).st_mode & stat.S_IWUSR:
                return descriptor
    return None


def _is_device_or_pipe(path: str | os.PathLike[str]) -> bool:
    """One such as /dev/null must be written to, not replaced."""
    return os.path.exists(path) and not os.path.isfile(path) and not os.path.isdir(path)


def _target(path: str | os.PathLike[str]) -> Path:
    target = Path(os.path.realpath(path))  # a symbolic link stays one
    if target.is_dir() or os.fspath(path).endswith((os.sep, "/")):
        raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR))
    return target


def _beside(target: Path) -> Path:
    return target.with_name(f".castiron-{os.urandom(8).hex()}.tmp")


@contextlib.contextmanager
def _named(path: str | os.PathLike[str]) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno is None:
            raise
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None
