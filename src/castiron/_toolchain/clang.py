"""Runs clang and the linker, and caches objects by their content."""

import functools
import hashlib
import os
import shlex
import subprocess
import tempfile
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import ziglang

from castiron._errors import CompileError
from castiron._toolchain.targets import Target

_PACKAGE = Path(__file__).parent.parent
_INCLUDES = (_PACKAGE / "_kernels", _PACKAGE / "_runtime")
_ZIG = Path(ziglang.__file__).parent / "zig"

_FLAGS = """-O2 -g0 -std=gnu11 -fPIC -ffreestanding -fvisibility=hidden -ffunction-sections
    -fno-math-errno -ffp-contract=on -fno-stack-protector -fno-asynchronous-unwind-tables
    -fno-unwind-tables -fomit-frame-pointer -fno-slp-vectorize -Wall -Wextra -Werror
    -Wno-unused-parameter -Wno-psabi -Wno-pass-failed""".split()
_CPU_FLAGS = {
    "x86_64_v3": ["-march=x86-64-v3"],
    "x86_64_v4": ["-march=x86-64-v4", "-mprefer-vector-width=512"],
}


def compile_command(target: Target) -> list[str]:
    """`CC` may name another clang."""
    compiler = shlex.split(os.environ.get("CC", "")) or [
        str(_ZIG),
        "clang",
        f"-isystem{_ZIG.parent / 'lib' / 'include'}",
    ]
    cpu = _CPU_FLAGS.get(target.cpu, [])
    includes = [f"-I{folder}" for folder in _INCLUDES]
    return [*compiler, f"--target={target.architecture}-linux-none", *cpu, *_FLAGS, *includes]


def build_image(
    sources: Mapping[str, str], target: Target, advance: Callable[[int, int], None]
) -> bytes:
    """Compile and link C files into a code image. `advance` hears how many of them are done."""
    texts = [*sources.values(), (_INCLUDES[0] / "freestanding.c").read_text()]
    command = compile_command(target)
    pool = ThreadPoolExecutor(len(os.sched_getaffinity(0)))
    try:
        objects = []
        advance(0, len(texts))
        for compiled in pool.map(functools.partial(_compile, command), texts):
            objects.append(compiled)
            advance(len(objects), len(texts))
    finally:
        pool.shutdown(cancel_futures=True)

    with tempfile.TemporaryDirectory(prefix="castiron-") as folder:
        paths = [Path(folder, f"{number}.o") for number in range(len(objects))]
        for path, compiled in zip(paths, objects, strict=True):
            path.write_bytes(compiled)
        script = str(Path(__file__).with_name("image.ld"))
        options = ["-pie", "--no-dynamic-linker", "--gc-sections", "--oformat=binary", "-T", script]
        return _run([str(_ZIG), "ld.lld", *options, *map(str, paths), "-o", "-"])


def _compile(command: Sequence[str], source: str) -> bytes:
    key = hashlib.sha256(_toolchain_digest(tuple(command)) + source.encode()).hexdigest()
    path = _cache_folder() / f"{key}.o"
    # The cache only saves time, so one that is missing, damaged or full costs nothing else.
    try:
        entry = path.read_bytes()
        if hashlib.sha256(entry[32:]).digest() == entry[:32]:
            return entry[32:]
    except OSError:
        pass
    compiled = _run([*command, "-c", "-x", "c", "-", "-o", "-"], source.encode())
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(hashlib.sha256(compiled).digest() + compiled)
    except OSError:
        pass
    return compiled


def _cache_folder() -> Path:
    caches = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(os.environ.get("CASTIRON_CACHE") or Path(caches, "castiron", "objects"))


@functools.cache
def _toolchain_digest(command: tuple[str, ...]) -> bytes:
    digest = hashlib.sha256(repr(command).encode() + _run([*command, "--version"]))
    for header in sorted(path for folder in _INCLUDES for path in folder.glob("*.h")):
        digest.update(header.read_bytes())
    return digest.digest()


def _run(command: Sequence[str], given: bytes = b"") -> bytes:
    hint = "CC is set: it must name a clang, so unset it to use the one that castiron brings"
    try:
        done = subprocess.run(command, input=given, capture_output=True)
    except OSError as error:
        cause = hint if os.environ.get("CC") else "install the ziglang package again"
        raise CompileError(f"Cannot run {command[0]}: {error.strerror}. {cause}.") from None
    if done.returncode:
        cause = hint if os.environ.get("CC") else "This is a fault in castiron"
        output = done.stderr.decode(errors="replace")[:2000]
        raise CompileError(f"The C compiler failed. {cause}.\n{output}")
    return done.stdout
