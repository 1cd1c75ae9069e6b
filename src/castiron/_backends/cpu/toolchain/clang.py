"""Compiles generated C with clang, and links it into a code image."""

import functools
import hashlib
import os
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from castiron._backends.cpu.targets import Target
from castiron._backends.cpu.toolchain import convention, errata, maths
from castiron._backends.cpu.toolchain.cache import cached
from castiron._backends.cpu.toolchain.commands import ZIG, run, scratch_folder, write_objects
from castiron._runtime import machine
from castiron._support.errors import CompileError
from castiron._support.shell import split_command

_PACKAGE = Path(__file__).parents[3]
INCLUDES = (_PACKAGE / "_backends/cpu/kernels", _PACKAGE / "_runtime")
FREESTANDING = INCLUDES[0] / "freestanding.c"

OUR_CLANG = [str(ZIG), "clang", f"-isystem{ZIG.parent / 'lib' / 'include'}"]
FLAGS = """-O2 -g0 -std=gnu11 -fPIC -ffreestanding -fvisibility=hidden -ffunction-sections
    -fno-math-errno -ffp-contract=on -fno-stack-protector -fno-asynchronous-unwind-tables
    -fno-unwind-tables -fno-slp-vectorize -Wall -Wextra -Werror
    -Wno-unused-parameter -Wno-psabi -Wno-pass-failed""".split()


def compile_command(target: Target, flags: Sequence[str] = FLAGS) -> list[str]:
    """`CC` may name another clang."""
    try:
        compiler = split_command(os.environ.get("CC", "")) or OUR_CLANG
    except ValueError as error:
        raise CompileError(f"CC is not a command: {error}. Correct it, or unset it.") from None
    includes = [f"-I{folder}" for folder in INCLUDES]
    return [
        *compiler,
        f"--target={target.architecture}-linux-none",
        *target.flags,
        *errata.compiler_flags(target.architecture),
        *convention.clang_flags(target.architecture),
        *flags,
        *includes,
    ]


def build_image(
    sources: Mapping[str, str], target: Target, advance: Callable[[int, int], None]
) -> bytes:
    """Compile and link C files into a code image. `advance` hears how many of them are done."""
    texts = [*sources.values(), FREESTANDING.read_text()]
    command = compile_command(target)
    recipes = [functools.partial(compile_object, command, text) for text in texts]
    script = str(Path(__file__).with_name("image.ld"))
    options = ["-pie", "--no-dynamic-linker", "--oformat=binary", "-T", script]
    return link_with_maths(make_all(recipes, advance), target, options, advance)


def link_with_maths(
    objects: Sequence[bytes],
    target: Target,
    options: Sequence[str],
    advance: Callable[[int, int], None],
) -> bytes:
    # Most models call no scalar maths, and should not wait for it to be built.
    try:
        return link(objects, target, options)
    except CompileError as error:
        if "undefined" not in str(error):
            raise
    library = make_all(maths.recipes(target.architecture), advance)
    return link([*objects, *library], target, options)


def unfit_for_avx512(sources: Mapping[str, str], target: Target) -> set[str]:
    """The files that an application's clang might get wrong, were it free to use AVX-512."""
    if "avx512f" not in target.features:
        return set(sources)  # they have little to gain from it
    commands = [compile_command(target, [o, "-ffreestanding", "-w"]) for o in ("-O2", "-O3")]
    trials = [(name, command) for name in sources for command in commands]
    recipes = [functools.partial(_object, command, sources[name]) for name, command in trials]
    objects = zip(trials, make_all(recipes, lambda *_: None), strict=True)
    return {name for (name, _), code in objects if errata.has_masked_logic_on_memory(code)}


def make_all(
    recipes: Sequence[Callable[[], bytes]], advance: Callable[[int, int], None]
) -> list[bytes]:
    pool = ThreadPoolExecutor(machine.usable_cpus())
    try:
        objects = []
        advance(0, len(recipes))
        for made in pool.map(lambda make: make(), recipes):
            objects.append(made)
            advance(len(objects), len(recipes))
        return objects
    finally:
        pool.shutdown(cancel_futures=True)


def link(objects: Sequence[bytes], target: Target, options: Sequence[str]) -> bytes:
    with scratch_folder() as folder:
        options = [*options, "--gc-sections", *errata.linker_flags(target.architecture)]
        inputs = write_objects(folder, objects)
        return run([str(ZIG), "ld.lld", *options, inputs, "-o", "-"], folder=folder)


def compile_object(command: Sequence[str], source: str) -> bytes:
    code = _object(command, source)
    if "-march=x86-64-v4" in command and errata.has_masked_logic_on_memory(code):
        return _object([*command, "-mno-avx512f"], source)
    return code


def _object(command: Sequence[str], source: str) -> bytes:
    def make() -> bytes:
        return run([*command, "-c", "-x", "c", "-", "-o", "-"], source.encode())

    return cached(recipe_of(command, source), make)


def recipe_of(command: Sequence[str], source: str) -> bytes:
    """All that the compiler's output depends on, for the cache."""
    return _toolchain_digest(tuple(command)) + source.encode()


@functools.cache
def _toolchain_digest(command: tuple[str, ...]) -> bytes:
    digest = hashlib.sha256(repr(command).encode() + run([*command, "--version"]))
    folders = [Path(word[2:]) for word in command if word.startswith(f"-I{_PACKAGE}")]
    for header in sorted(path for folder in folders for path in folder.glob("*.h")):
        digest.update(header.read_bytes())
    return digest.digest()
