"""Runs the toolchain's programs."""

import contextlib
import os
import re
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import ziglang

from castiron._errors import CompileError

ZIG = Path(ziglang.__file__).parent / "zig"

_NO_ROOM = re.compile("No space left on device|NoSpaceLeft")  # as clang says it, and as zig does


def run(command: Sequence[str], given: bytes = b"") -> bytes:
    hint = "CC is set: it must name a clang, so unset it to use the one that castiron brings"
    try:
        done = subprocess.run(command, input=given, capture_output=True)
    except OSError as error:
        cause = hint if os.environ.get("CC") else "install the ziglang package again"
        raise CompileError(f"Cannot run {command[0]}: {error.strerror}. {cause}.") from None
    if done.returncode:
        output = done.stderr.decode(errors="replace")[:2000]
        if _NO_ROOM.search(output):
            raise _no_room("the disk is full")
        cause = hint if os.environ.get("CC") else "This is a fault in castiron"
        raise CompileError(f"The C compiler failed. {cause}.\n{output}")
    return done.stdout


@contextlib.contextmanager
def scratch_folder() -> Iterator[str]:
    try:
        with tempfile.TemporaryDirectory(prefix="castiron-") as folder:
            yield folder
    except OSError as error:
        raise _no_room(error.strerror) from None


def _no_room(reason: str | None) -> CompileError:
    return CompileError(
        f"Cannot write temporary files: {reason}. Make room, or set TMPDIR to another folder."
    )
