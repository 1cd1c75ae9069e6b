"""Compiles the stand-in driver and kernels' twins, as shared libraries for this CPU."""

import functools
from collections.abc import Callable, Sequence
from pathlib import Path

from castiron._backends.cpu.targets import Target
from castiron._backends.cpu.toolchain import clang, errata
from castiron._backends.cpu.toolchain.cache import cached
from castiron._backends.cpu.toolchain.commands import ZIG
from castiron._backends.cuda import toolchain

_HERE = Path(__file__).parent
_HASH = _HERE.parents[2] / "_runtime" / "hash.c"
# A fibre's stack has no guard, so frames are limited to well under its size.
_FLAGS = "-DEMULATED -fPIC -ffunction-sections -fno-stack-protector -Wframe-larger-than=65536"
# A GPU faults on any access that is not aligned as its type says.
_CHECKS = "-fsanitize=alignment -fsanitize-trap=alignment -ftrap-function=emulated_misaligned"
_SHARED = ["-shared", "-Bsymbolic", "-z", "now", "-z", "noexecstack"]


def build_driver(target: Target) -> bytes:
    """It is linked with no libc, and takes that of the process which loads it. It has no soname,
    so that nothing else in the process finds it by asking for libcuda."""
    headers = ZIG.parent / "lib" / "libc" / "include"
    family = target.architecture.removesuffix("_64")
    folders = (f"{family}-linux-gnu", "generic-glibc", f"{family}-linux-any", "any-linux-any")
    command = [
        *_command(target, (_HERE, *clang.INCLUDES)),
        "-D_GNU_SOURCE",
        "-D__GLIBC_MINOR__=17",
        "-fbuiltin",
    ]
    command += [f"-isystem{headers / folder}" for folder in folders]
    options = [*_SHARED, "-z", "nodelete"]
    sources = [path.read_text() for path in (*sorted(_HERE.glob("*.c")), _HASH)]

    def make() -> bytes:
        recipes = [functools.partial(clang.compile_object, command, text) for text in sources]
        return clang.link(clang.make_all(recipes, lambda *_: None), target, options)

    return cached(repr(options).encode() + clang.recipe_of(command, "".join(sources)), make)


def build_twins(
    sources: Sequence[str], target: Target, advance: Callable[[int, int], None]
) -> list[bytes]:
    """A library for each C file. They need no libc, and have the GPU's scalar maths."""
    command = [*_command(target, (*toolchain.INCLUDES, _HERE)), *_CHECKS.split()]
    options = [*_SHARED, "--no-undefined"]
    helpers = clang.FREESTANDING.read_text()

    def make(source: str) -> bytes:
        objects = [clang.compile_object(command, text) for text in (source, helpers)]
        return clang.link_with_maths(objects, target, options, lambda *_: None)

    def twin(source: str) -> bytes:
        recipe = repr(options).encode() + clang.recipe_of(command, helpers + source)
        return cached(recipe, functools.partial(make, source))

    return clang.make_all([functools.partial(twin, source) for source in sources], advance)


def _command(target: Target, includes: Sequence[Path]) -> list[str]:
    flags = [*target.flags, *errata.compiler_flags(target.architecture)]
    if target.architecture == "aarch64":
        flags.append("-mno-outline-atomics")
    return [
        *clang.OUR_CLANG,
        f"--target={target.architecture}-linux-gnu",
        "-nostdlibinc",
        *flags,
        *toolchain.SHARED_FLAGS,
        *_FLAGS.split(),
        *(f"-I{folder}" for folder in includes),
    ]
