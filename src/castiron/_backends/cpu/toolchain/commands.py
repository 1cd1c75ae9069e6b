"""Runs the toolchain's programs."""

import contextlib
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import ziglang

from castiron._backends.cpu.toolchain import failures
from castiron._runtime.building import environment
from castiron._support.errors import CompileError

ZIG = Path(ziglang.__file__).parent / "zig"


def run(command: Sequence[str], given: bytes = b"") -> bytes:
    is_ours = command[0] == str(ZIG)
    try:
        done = subprocess.run(command, input=given, capture_output=True, env=environment())
    except OSError as error:
        raise failures.not_started(command[0], error, is_ours) from None
    if done.returncode:
        raise failures.failed(done.returncode, done.stderr.decode(errors="replace"), is_ours)
    return done.stdout


@contextlib.contextmanager
def scratch_folder() -> Iterator[str]:
    with writing_temporary_files(), tempfile.TemporaryDirectory(prefix="castiron-") as folder:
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
