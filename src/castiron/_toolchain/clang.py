"""Compiles generated C with clang, and links it into a code image."""

import functools
import hashlib
import os
import re
import shlex
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from castiron._errors import CompileError
from castiron._toolchain import maths
from castiron._toolchain.cache import cached
from castiron._toolchain.commands import ZIG, run, scratch_folder
from castiron._toolchain.targets import Target

_PACKAGE = Path(__file__).parent.parent
_INCLUDES = (_PACKAGE / "_kernels", _PACKAGE / "_runtime")

_FLAGS = """-O2 -g0 -std=gnu11 -fPIC -ffreestanding -fvisibility=hidden -ffunction-sections
    -fno-math-errno -ffp-contract=on -fno-stack-protector -fno-asynchronous-unwind-tables
    -fno-unwind-tables -fomit-frame-pointer -fno-slp-vectorize -Wall -Wextra -Werror
    -Wno-unused-parameter -Wno-psabi -Wno-pass-failed""".split()


def compile_command(target: Target) -> list[str]:
    """`CC` may name another clang."""
    compiler = shlex.split(os.environ.get("CC", "")) or [
        str(ZIG),
        "clang",
        f"-isystem{ZIG.parent / 'lib' / 'include'}",
    ]
    includes = [f"-I{folder}" for folder in _INCLUDES]
    return [
        *compiler,
        f"--target={target.architecture}-linux-none",
        *target.flags,
        *_FLAGS,
        *includes,
    ]


def build_image(
    sources: Mapping[str, str], target: Target, advance: Callable[[int, int], None]
) -> bytes:
    """Compile and link C files into a code image. `advance` hears how many of them are done."""
    texts = [*sources.values(), (_INCLUDES[0] / "freestanding.c").read_text()]
    command = compile_command(target)
    objects = _make_all([functools.partial(_compile, command, text) for text in texts], advance)
    # Most models call no scalar maths, and should not wait for it to be built.
    try:
        return _link(objects)
    except CompileError as error:
        if "undefined" not in str(error):
            raise
    return _link([*objects, *_make_all(maths.recipes(target.architecture), advance)])


def _make_all(
    recipes: Sequence[Callable[[], bytes]], advance: Callable[[int, int], None]
) -> list[bytes]:
    pool = ThreadPoolExecutor(len(os.sched_getaffinity(0)))
    try:
        objects = []
        advance(0, len(recipes))
        for made in pool.map(lambda make: make(), recipes):
            objects.append(made)
            advance(len(objects), len(recipes))
        return objects
    finally:
        pool.shutdown(cancel_futures=True)


def _link(objects: Sequence[bytes]) -> bytes:
    with scratch_folder() as folder:
        paths = [Path(folder, f"{number}.o") for number in range(len(objects))]
        for path, compiled in zip(paths, objects, strict=True):
            path.write_bytes(compiled)
        script = str(Path(__file__).with_name("image.ld"))
        options = ["-pie", "--no-dynamic-linker", "--gc-sections", "--oformat=binary", "-T", script]
        return run([str(ZIG), "ld.lld", *options, *map(str, paths), "-o", "-"])


def _compile(command: Sequence[str], source: str) -> bytes:
    def compiled(*flags: str) -> bytes:
        return run([*command, *flags, "-c", "-x", "c", "-", "-o", "-"], source.encode())

    def make() -> bytes:
        code = compiled()
        is_suspect = "-march=x86-64-v4" in command and _has_masked_logic_on_memory(code)
        return compiled("-mno-avx512f") if is_suspect else code

    return cached(_toolchain_digest(tuple(command)) + source.encode(), make)


def _has_masked_logic_on_memory(code: bytes) -> bool:
    """LLVM 22 can give such a vpternlog the wrong truth table. Few files have one."""
    candidates = re.findall(rb"\x62(?=(...\x25.))", code, re.DOTALL)  # EVEX, and its opcode
    return any(
        opcode_map & 7 == 3 and prefix & 7 == 5 and mask & 7 and operand < 0xC0
        for opcode_map, prefix, mask, _, operand in candidates
    )


@functools.cache
def _toolchain_digest(command: tuple[str, ...]) -> bytes:
    digest = hashlib.sha256(repr(command).encode() + run([*command, "--version"]))
    for header in sorted(path for folder in _INCLUDES for path in folder.glob("*.h")):
        digest.update(header.read_bytes())
    return digest.digest()
