"""Runs the toolchain's programs."""

import contextlib
import subprocess
from collections.abc import Iterator, Sequence
from pathlib import Path

from castiron._backends.cpu.toolchain import failures
from castiron._runtime.building import environment, zig
from castiron._support.errors import CompileError
from castiron._support.temporary import temporary_folder

ZIG = zig()


def run(command: Sequence[str], given: bytes = b"", folder: str | None = None) -> bytes:
    is_ours = command[0] == str(ZIG)
    try:
        done = subprocess.run(
            command, input=given, capture_output=True, cwd=folder, env=environment()
        )
    except OSError as error:
        raise failures.not_started(command[0], error, is_ours) from None
    if done.returncode:
        raise failures.failed(done.returncode, done.stderr.decode(errors="replace"), is_ours)
    return done.stdout


def write_objects(folder: str, objects: Sequence[bytes]) -> str:
    """One argument that names them all to a linker in `folder`: a command's length is limited."""
    names = [f"{number}.o" for number in range(len(objects))]
    for name, compiled in zip(names, objects, strict=True):
        Path(folder, name).write_bytes(compiled)
    Path(folder, "objects").write_text(" ".join(names))
    return "@objects"


@contextlib.contextmanager
def scratch_folder() -> Iterator[str]:
    with writing_temporary_files(), temporary_folder() as folder:
        yield folder


@contextlib.contextmanager
def writing_temporary_files() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise CompileError(
            f"Cannot write temporary files: {error.strerror}. Make room, or set TMPDIR to another "
            "folder."
        ) from None
