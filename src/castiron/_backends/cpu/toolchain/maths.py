"""Builds scalar maths and compiler helpers from the sources that come with Zig.

They are musl's and Zig's, both under the MIT licence: see THIRD_PARTY_NOTICES.md. They are built
for an architecture's baseline CPU, so that all of its targets share them.
"""

import functools
import importlib.metadata
from collections.abc import Callable, Sequence
from pathlib import Path

from castiron._backends.cpu.toolchain import convention, errata
from castiron._backends.cpu.toolchain.cache import cached
from castiron._backends.cpu.toolchain.commands import ZIG, run, scratch_folder

_LIBRARY = ZIG.parent / "lib"
_MUSL = _LIBRARY / "libc" / "musl"
_MUSL_FILES = """acosh asinh atan2 atanh erf expm1 j0 j1 lgamma_r pow sinh exp_data pow_data __cos
    __sin __expo2 __math_divzero __math_invalid __math_oflow __math_uflow __math_xflow""".split()
_ZIG_FILES = (_LIBRARY / "compiler_rt.zig", Path(__file__).with_name("maths.zig"))

_SECTIONS = ["-fPIC", "-ffunction-sections", "-fdata-sections", "-fno-builtin"]
_C_FLAGS = """-O2 -g0 -std=c99 -w -nostdinc -ffreestanding -fvisibility=hidden -ffp-contract=off
    -fno-stack-protector -fno-asynchronous-unwind-tables -D_XOPEN_SOURCE=700""".split()
_ZIG_FLAGS = "-O ReleaseFast -fstrip -fno-unwind-tables".split()

# musl has no port to wasm32, whose types are those of this one.
_LIKE_WASM = "riscv32"
WASM_HEADERS = [_LIBRARY / "libc/include" / x for x in (f"{_LIKE_WASM}-linux-musl", "generic-musl")]


def recipes(architecture: str) -> list[Callable[[], bytes]]:
    """A call for each of the library's objects."""
    return [
        *(functools.partial(_from_zig, architecture, path) for path in _ZIG_FILES),
        *(functools.partial(_from_musl, architecture, name) for name in _MUSL_FILES),
    ]


def wasm_recipes() -> list[Callable[[], bytes]]:
    """The same for WebAssembly, in a memory that threads share."""
    clang_flags = ["--target=wasm32", "-matomics", "-mbulk-memory", "-fno-builtin"]
    zig_flags = ["-target", "wasm32-freestanding", "-mcpu", "generic+atomics", "-fno-builtin"]
    return [
        *(functools.partial(_zig, zig_flags, "-femit-bin", path) for path in _ZIG_FILES),
        *(functools.partial(_musl, _LIKE_WASM, clang_flags, name) for name in _MUSL_FILES),
    ]


def bitcode_recipes(
    clang_flags: Sequence[str], zig_flags: Sequence[str]
) -> tuple[list[Callable[[], bytes]], list[Callable[[], bytes]]]:
    """The same as LLVM bitcode, for the 64-bit target that the flags name: musl's files, which
    call each other and Zig's, and then Zig's, which call only those after them."""
    clang_flags = [*clang_flags, "-emit-llvm", "-fno-builtin"]
    zig_flags = [*zig_flags, "-fno-emit-bin", "-fno-builtin"]
    return (
        [functools.partial(_musl, "x86_64", clang_flags, name) for name in _MUSL_FILES],
        [functools.partial(_zig, zig_flags, "-femit-llvm-bc", path) for path in _ZIG_FILES[::-1]],
    )


def _from_musl(architecture: str, name: str) -> bytes:
    flags = [f"--target={architecture}-linux-none", *_SECTIONS]
    flags += [*convention.clang_flags(architecture), *errata.compiler_flags(architecture)]
    return _musl(architecture, flags, name)


def _from_zig(architecture: str, path: Path) -> bytes:
    fixes = (
        flag.removeprefix("-m").replace("-", "_") for flag in errata.compiler_flags(architecture)
    )
    cpu = "+".join(["baseline", *fixes, *convention.zig_features(architecture)])
    target = ["-target", f"{architecture}-linux-none", "-mcpu", cpu]
    return _zig([*target, *_SECTIONS, *convention.zig_flags(architecture)], "-femit-bin", path)


def _musl(architecture: str, flags: Sequence[str], name: str) -> bytes:
    """`architecture` chooses the headers."""
    headers = _LIBRARY / "libc" / "include"
    folders = (
        _MUSL / "arch" / architecture,
        _MUSL / "arch" / "generic",
        _MUSL / "src" / "include",
        _MUSL / "src" / "internal",
        _MUSL / "include",
        headers / f"{architecture}-linux-musl",
        headers / "generic-musl",
    )
    command = [str(ZIG), "clang", *flags, *_C_FLAGS]
    command += [*(f"-I{folder}" for folder in folders), "-c", f"{_MUSL}/src/math/{name}.c"]
    return cached(_recipe(command), lambda: run([*command, "-o", "-"]))


def _zig(flags: Sequence[str], emit: str, path: Path) -> bytes:
    command = [str(ZIG), "build-obj", str(path), *flags, *_ZIG_FLAGS]

    def make() -> bytes:
        with scratch_folder() as folder:
            made = Path(folder, "made.o")
            caches = ["--cache-dir", folder, "--global-cache-dir", folder]
            run([*command, *caches, f"{emit}={made}"])
            return made.read_bytes()

    return cached(_recipe(command) + path.read_bytes(), make)


def _recipe(command: Sequence[str]) -> bytes:
    return repr((_zig_version(), command)).encode()


@functools.cache
def _zig_version() -> str:
    return importlib.metadata.version("ziglang")
