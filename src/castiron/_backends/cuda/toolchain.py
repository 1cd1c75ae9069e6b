"""Compiles generated C to PTX, which the GPU's driver compiles further."""

import functools
import hashlib
import re
import threading
from collections.abc import Callable, Sequence
from pathlib import Path

from castiron._backends.cpu.toolchain import clang, maths
from castiron._backends.cpu.toolchain.cache import cached
from castiron._backends.cpu.toolchain.commands import run, scratch_folder
from castiron._support.errors import InternalError

INCLUDES = (Path(__file__).with_name("kernels"), *clang.INCLUDES)
# Twins in the emulator share these, so that they round alike. Contracting only within an
# expression also keeps the driver from fusing, since every other operation is marked `.rn`.
SHARED_FLAGS = """-O2 -g0 -std=gnu11 -ffreestanding -fvisibility=hidden -fno-math-errno
    -ffp-contract=on -fsigned-char -fno-strict-aliasing -Wall -Wextra -Werror -Wno-unused-parameter
    -Wno-psabi -Wno-pass-failed""".split()

_TARGET = ["--target=nvptx64-nvidia-cuda", "-march=sm_80", "--cuda-feature=+ptx70"]
_ZIG_TARGET = ["-target", "nvptx64-cuda-none", "-mcpu", "sm_80+ptx70"]
_FLAGS = ["-fconvergent-functions", "-fno-ident"]
_building_maths = threading.Lock()


def compile_command() -> list[str]:
    includes = [f"-I{folder}" for folder in INCLUDES]
    return [*clang.OUR_CLANG, *_TARGET, *SHARED_FLAGS, *_FLAGS, *includes, "-S"]


def compile_ptx(sources: Sequence[str], advance: Callable[[int, int], None]) -> list[bytes]:
    """A PTX module for each C file. `advance` hears how many of them are done."""
    modules = clang.make_all([functools.partial(_module, source) for source in sources], advance)
    modules = [ptx.replace(b"\r\n", b"\n") for ptx in modules]  # as clang ends lines on Windows
    # The emulator finds a twin by its PTX, which sources that assume other alignments could share.
    digests = (hashlib.sha256(source.encode()).hexdigest()[:16] for source in sources)
    return [ptx + f"// {x}\n".encode() for ptx, x in zip(modules, digests, strict=True)]


def _module(source: str) -> bytes:
    # Most modules call no scalar maths, and should not wait for it to be built.
    command = compile_command()
    ptx = _compile(command, source)
    if not (called := _undefined(ptx)):
        return ptx
    with _building_maths:
        library = _maths()
    for name in called:  # or each turn of an unrolled loop would get its own 50 KB of `sin`
        command += ["-mllvm", f"-force-attribute={name}:noinline"]
    ptx = _compile(command, source, library, "-mlink-builtin-bitcode")
    if absent := _undefined(ptx):
        raise InternalError("The C compiler", f"the GPU has no such function: {', '.join(absent)}")
    return ptx


def _undefined(ptx: bytes) -> list[str]:
    return re.findall(r"^\.extern \.func\s+(?:\([^)]*\)\s*)?([\w$]+)", ptx.decode(), re.MULTILINE)


@functools.cache
def _maths() -> list[bytes]:
    """Bitcode files. Each is searched once, for what the module and the earlier ones call."""
    musl, zig = maths.bitcode_recipes(_TARGET, _ZIG_TARGET)
    made = clang.make_all([*zig, *musl], lambda *_: None)
    merge = [*clang.OUR_CLANG, *_TARGET, "-ffreestanding", "-emit-llvm", "-c"]
    return [_compile(merge, "", made[len(zig) :], "-mlink-bitcode-file"), *made[: len(zig)]]


def _compile(
    command: Sequence[str], source: str, bitcode: Sequence[bytes] = (), link_option: str = ""
) -> bytes:
    def make() -> bytes:
        with scratch_folder() as folder:
            linked = []
            for number, contents in enumerate(bitcode):
                path = Path(folder, f"{number}.bc")
                path.write_bytes(contents)
                linked += ["-Xclang", link_option, "-Xclang", str(path)]
            return run([*command, *linked, "-x", "c", "-", "-o", "-"], source.encode())

    digests = b"".join(hashlib.sha256(contents).digest() for contents in bitcode)
    return cached(digests + clang.recipe_of(command, source), make)
