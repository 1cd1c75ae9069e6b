"""Compiles generated C with clang, and links it into a code image."""

import functools
import hashlib
import os
import shlex
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from castiron._backends.cpu.targets import Target
from castiron._backends.cpu.toolchain import errata, maths
from castiron._backends.cpu.toolchain.cache import cached
from castiron._backends.cpu.toolchain.commands import ZIG, run, scratch_folder
from castiron._support.errors import CompileError

_PACKAGE = Path(__file__).parents[3]
_INCLUDES = (_PACKAGE / "_backends/cpu/kernels", _PACKAGE / "_runtime")

_OUR_CLANG = [str(ZIG), "clang", f"-isystem{ZIG.parent / 'lib' / 'include'}"]
_FLAGS = """-O2 -g0 -std=gnu11 -fPIC -ffreestanding -fvisibility=hidden -ffunction-sections
    -fno-math-errno -ffp-contract=on -fno-stack-protector -fno-asynchronous-unwind-tables
    -fno-unwind-tables -fomit-frame-pointer -fno-slp-vectorize -Wall -Wextra -Werror
    -Wno-unused-parameter -Wno-psabi -Wno-pass-failed""".split()


def compile_command(target: Target, flags: Sequence[str] = _FLAGS) -> list[str]:
    """`CC` may name another clang."""
    try:
        compiler = shlex.split(os.environ.get("CC", "")) or _OUR_CLANG
    except ValueError as error:
        raise CompileError(f"CC is not a command: {error}. Correct it, or unset it.") from None
    includes = [f"-I{folder}" for folder in _INCLUDES]
    return [
        *compiler,
        f"--target={target.architecture}-linux-none",
        *target.flags,
        *errata.compiler_flags(target.architecture),
        *flags,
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
        return _link(objects, target)
    except CompileError as error:
        if "undefined" not in str(error):
            raise
    return _link([*objects, *_make_all(maths.recipes(target.architecture), advance)], target)


def unfit_for_avx512(sources: Mapping[str, str], target: Target) -> set[str]:
    """The files that an application's clang might get wrong, were it free to use AVX-512."""
    if "avx512f" not in target.features:
        return set(sources)  # they have little to gain from it
    commands = [compile_command(target, [o, "-ffreestanding", "-w"]) for o in ("-O2", "-O3")]
    trials = [(name, command) for name in sources for command in commands]
    recipes = [functools.partial(_object, command, sources[name]) for name, command in trials]
    objects = zip(trials, _make_all(recipes, lambda *_: None), strict=True)
    return {name for (name, _), code in objects if errata.has_masked_logic_on_memory(code)}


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


def _link(objects: Sequence[bytes], target: Target) -> bytes:
    with scratch_folder() as folder:
        paths = [Path(folder, f"{number}.o") for number in range(len(objects))]
        for path, compiled in zip(paths, objects, strict=True):
            path.write_bytes(compiled)
        script = str(Path(__file__).with_name("image.ld"))
        options = ["-pie", "--no-dynamic-linker", "--gc-sections", "--oformat=binary", "-T", script]
        options += errata.linker_flags(target.architecture)
        return run([str(ZIG), "ld.lld", *options, *map(str, paths), "-o", "-"])


def _compile(command: Sequence[str], source: str) -> bytes:
    code = _object(command, source)
    if "-march=x86-64-v4" in command and errata.has_masked_logic_on_memory(code):
        return _object([*command, "-mno-avx512f"], source)
    return code


def _object(command: Sequence[str], source: str) -> bytes:
    def make() -> bytes:
        return run([*command, "-c", "-x", "c", "-", "-o", "-"], source.encode())

    return cached(_toolchain_digest(tuple(command)) + source.encode(), make)


@functools.cache
def _toolchain_digest(command: tuple[str, ...]) -> bytes:
    digest = hashlib.sha256(repr(command).encode() + run([*command, "--version"]))
    for header in sorted(path for folder in _INCLUDES for path in folder.glob("*.h")):
        digest.update(header.read_bytes())
    return digest.digest()
