"""Builds the C library and the runner, for any system, with the clang in `ziglang`.

The wheel's build runs this file on its own, so it imports nothing of castiron's.
"""

import functools
import importlib.resources
import os
import struct
import subprocess
import tempfile
import tomllib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

ARCHITECTURES = ("x86_64", "aarch64")

_HERE = Path(__file__).absolute().parent  # the compiler runs in another folder
_CORE = sorted(_HERE.glob("*.c"))
_MAIN = _HERE / "runner" / "main.c"
_RUNNER = sorted(path for path in _MAIN.parent.glob("*.c") if not path.match("main*"))
_PACKAGING = {
    "castiron.pc": "lib/pkgconfig",
    "castiron-config.cmake": "lib/cmake/castiron",
    "castiron-config-version.cmake": "lib/cmake/castiron",
}
_FLAGS = [
    *"-std=c11 -O2 -g0 -fvisibility=hidden -fno-sanitize=all".split(),
    *"-Wall -Wextra -Wpedantic -Wshadow -Wconversion -Werror".split(),
    f"-I{_HERE}",
]
# They are set for the machine's own compiler, and would put its headers before the toolchain's.
_NOT_INHERITED = ("CPATH", "C_INCLUDE_PATH", "CPLUS_INCLUDE_PATH", "CCC_OVERRIDE_OPTIONS")


class System(NamedTuple):
    """An operating system. Its functions take an empty folder to work in, and an architecture."""

    architectures: tuple[str, ...]
    library: str  # the shared library's path under a prefix
    link_libraries: Callable[[Path, str], dict[str, bytes]]  # by their paths under a prefix
    link_runner: Callable[[Path, str, bool], bytes]  # the flag says that it is for a GPU
    wheel_tag: Callable[[str], str] | None  # of an architecture; None if there is no wheel
    runner: str = "castiron-run"
    has_gpu: bool = False  # whether NVIDIA has a driver for it


class BuildError(ChildProcessError):
    def __init__(self, status: int, output: str) -> None:
        super().__init__(f"The C compiler failed with status {status}:\n{output[:4000]}")
        self.status, self.output = status, output


def environment() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if name not in _NOT_INHERITED}


def zig() -> Path:
    """The toolchain's one program. Its headers and sources are in `lib`, beside it."""
    name = "zig.exe" if os.name == "nt" else "zig"
    return Path(str(importlib.resources.files("ziglang")), name)


def build_runner(architecture: str, gpu: bool = False, system: str = "linux") -> bytes:
    with tempfile.TemporaryDirectory(prefix="castiron-", ignore_cleanup_errors=True) as folder:
        return SYSTEMS[system].link_runner(Path(folder), architecture, gpu)


def build_library(architecture: str, version: str, system: str = "linux") -> dict[str, bytes]:
    """The files that an application is built against, by their paths under a prefix."""
    files = {"include/castiron.h": (_HERE / "castiron.h").read_bytes()}
    for name, place in _PACKAGING.items():
        template = (_HERE / "packaging" / name).read_bytes()
        files[f"{place}/{name}"] = template.replace(b"@VERSION@", version.encode())
    with tempfile.TemporaryDirectory(prefix="castiron-", ignore_cleanup_errors=True) as folder:
        return files | SYSTEMS[system].link_libraries(Path(folder), architecture)


def _cc(folder: Path, target: str, *arguments: str | Path) -> None:
    # The baseline CPU, so that any machine can at least be told what a file needs.
    flags = ("-target", target, "-mcpu=baseline", "-fPIC", "-pthread", *_FLAGS)
    _zig(folder, "cc", *flags, *arguments)


def _zig(folder: Path, *arguments: str | Path) -> None:
    command = [zig(), *arguments]
    done = subprocess.run(command, cwd=folder, capture_output=True, env=environment())
    if done.returncode:
        raise BuildError(done.returncode, done.stderr.decode(errors="replace"))


# ---- Linux

LIBRARY = "lib/libcastiron.so"
_GLIBC = "gnu.2.17"


def _linux_runner(folder: Path, architecture: str, gpu: bool) -> bytes:
    """It is static, unless it is for a GPU, whose driver needs glibc."""
    libc, linking = (_GLIBC, []) if gpu else ("musl", ["-static", "-DCASTIRON_STATIC"])
    return _linux_link(folder, architecture, libc, *_CORE, *_RUNNER, _MAIN, *linking)


def _linux_libraries(libc: str, folder: Path, architecture: str) -> dict[str, bytes]:
    shared = ("-shared", f"-Wl,-soname,{Path(LIBRARY).name}")
    _linux_cc(folder, architecture, libc, *_RUNNER, "-r", "-o", "runner.o")
    _zig(folder, "ar", "rcsD", "archive", "runner.o")
    return {
        LIBRARY: _linux_link(folder, architecture, libc, *_CORE, *shared),
        "lib/libcastiron_runner.a": (folder / "archive").read_bytes(),
    }


def _linux_cc(folder: Path, architecture: str, libc: str, *arguments: str | Path) -> None:
    flags = ["-mfix-cortex-a53-835769"] if architecture == "aarch64" else []
    _cc(folder, f"{architecture}-linux-{libc}", *flags, *arguments)


def _linux_link(folder: Path, architecture: str, libc: str, *arguments: str | Path) -> bytes:
    _linux_cc(folder, architecture, libc, *arguments, "-s", "-o", "linked")
    elf = (folder / "linked").read_bytes()
    return _without_adrp_at_page_ends(elf) if architecture == "aarch64" else elf


def _without_adrp_at_page_ends(elf: bytes) -> bytes:
    """Make each an ADR, for Cortex-A53 erratum 843419. zig cc cannot have its linker do that."""
    patched = bytearray(elf)
    table, size, count = struct.unpack_from("<32xQ14xHH", elf)
    for header in range(table, table + size * count, size):
        kind, flags, start, length = struct.unpack_from("<IIQ16xQ", elf, header)
        if kind != 1 or not flags & 1:  # PT_LOAD, PF_X
            continue
        for at in range(start, start + length, 4):
            (word,) = struct.unpack_from("<I", elf, at)
            if at % 4096 >= 4088 and word & 0x9F000000 == 0x90000000:
                pages = ((word >> 3 & 0x1FFFFC | word >> 29 & 3) ^ 0x100000) - 0x100000
                reach = pages * 4096 - at % 4096
                assert abs(reach) < 1 << 20, "the runtime has outgrown the range of ADR"
                adr = 0x10000000 | (reach & 3) << 29 | (reach & 0x1FFFFC) << 3 | word & 31
                struct.pack_into("<I", patched, at, adr)
    return bytes(patched)


def _linux(libc: str, wheel_tag: str) -> System:
    libraries = functools.partial(_linux_libraries, libc)
    return System(ARCHITECTURES, LIBRARY, libraries, _linux_runner, wheel_tag.format, has_gpu=True)


# ---- Windows
#
# `zig cc` would first spend minutes on building MinGW's C library. Windows has one of its own, so
# these files take only MinGW's headers, its lists of what Windows exports, and its `printf`s.

_WINDOWS_DLL = "bin/castiron.dll"
_WINDOWS_START = _MAIN.with_name("main_windows.c")
_WINDOWS_IMPORTS = "ucrtbase kernel32 api-ms-win-core-synch-l1-2-0".split()
_WINDOWS_PRINTFS = "printf fprintf snprintf vsnprintf __local_stdio_printf_options".split()


def windows_objects(folder: Path, sources: Sequence[Path], *flags: str) -> list[str]:
    _windows_clang(folder, *_FLAGS, *flags, "-c", *sources)
    return [f"{source.stem}.o" for source in sources]


def windows_system_library(folder: Path) -> str:
    """An archive with all that the runtime and the runner take from the system."""
    mingw, lists = zig().parent / "lib/libc/mingw", [*_WINDOWS_IMPORTS, "ntdll"]
    for name in _WINDOWS_IMPORTS:
        (exports,) = mingw.glob(f"lib-common/{name}.def*")
        preprocess = ("-E", "-P", "-w", "-x", "c", f"-I{mingw / 'def-include'}")
        _windows_clang(folder, *preprocess, exports, "-o", f"{name}.def")
    (folder / "ntdll.def").write_bytes(b"LIBRARY ntdll.dll\nEXPORTS __chkstk\n")
    for name in lists:
        _zig(folder, "dlltool", "-m", "i386:x86-64", "-d", f"{name}.def", "-l", f"{name}.lib")
    printfs = windows_objects(folder, [mingw / f"stdio/ucrt_{x}.c" for x in _WINDOWS_PRINTFS], "-w")
    _zig(folder, "lib", "-out:system.lib", *(f"{name}.lib" for name in lists), *printfs)
    return "system.lib"


def windows_link(folder: Path, output: str, *arguments: str) -> bytes:
    # Both functions touch each page of a large stack frame, and take its size in the same way.
    flags = ["-nodefaultlib", "-Brepro", "-alternatename:___chkstk_ms=__chkstk"]
    flags += ["-dll", "-noentry"] if output.endswith(".dll") else ["-subsystem:console"]
    _zig(folder, "lld-link", *flags, f"-out:{output}", *arguments)
    return (folder / output).read_bytes()


def _windows_clang(folder: Path, *arguments: str | Path) -> None:
    headers = [zig().parent / "lib" / x for x in ("include", "libc/include/any-windows-any")]
    flags = ["--target=x86_64-windows-gnu", "-nostdinc", "-D_WIN32_WINNT=0x0A00"]
    _zig(folder, "clang", *flags, *(f"-isystem{each}" for each in headers), *arguments)


def _windows_runner(folder: Path, architecture: str, gpu: bool) -> bytes:
    objects = windows_objects(folder, [*_CORE, *_RUNNER, _MAIN, _WINDOWS_START])
    return windows_link(folder, "runner.exe", *objects, windows_system_library(folder))


def _windows_libraries(folder: Path, architecture: str) -> dict[str, bytes]:
    """The runner's is a DLL too, so that it suits any compiler and C library."""
    system = windows_system_library(folder)
    core = windows_objects(folder, _CORE, "-DCASTIRON_EXPORTS")
    windows_link(folder, "castiron.dll", *core, system)
    runner = [*windows_objects(folder, _RUNNER), "-export:castiron_runner_main"]
    windows_link(folder, "castiron_runner.dll", *runner, "castiron.lib", system)
    return {
        f"{place}/{name}.{ending}": (folder / f"{name}.{ending}").read_bytes()
        for name in ("castiron", "castiron_runner")
        for place, ending in (("bin", "dll"), ("lib", "lib"))
    }


# ---- macOS. zig has its headers and the list of what it exports, and signs what it links for Arm.

_MACOS_DYLIB = "lib/libcastiron.dylib"
_OLDEST_MACOS = "11.0"  # the first for Apple's own CPUs
# The system has all of the compiler's helpers. The padding is for `codesign` and other such tools.
_MACOS_LINKING = ("-s", "-rtlib=none", "-Wl,-headerpad_max_install_names")


def _macos_runner(folder: Path, architecture: str, gpu: bool) -> bytes:
    _macos_cc(folder, architecture, *_CORE, *_RUNNER, _MAIN, *_MACOS_LINKING, "-o", "castiron-run")
    return (folder / "castiron-run").read_bytes()


def _macos_libraries(folder: Path, architecture: str) -> dict[str, bytes]:
    name = Path(_MACOS_DYLIB).name
    shared = ("-shared", *_MACOS_LINKING, f"-Wl,-install_name,@rpath/{name}", "-o", name)
    _macos_cc(folder, architecture, *_CORE, *shared)
    for source in _RUNNER:
        _macos_cc(folder, architecture, "-c", source, "-o", f"{source.stem}.o")
    _zig(folder, "ar", "--format=darwin", "rcsD", "archive", *(f"{x.stem}.o" for x in _RUNNER))
    return {
        _MACOS_DYLIB: (folder / name).read_bytes(),
        "lib/libcastiron_runner.a": (folder / "archive").read_bytes(),
    }


def _macos_cc(folder: Path, architecture: str, *arguments: str | Path) -> None:
    target = f"{architecture}-macos.{_OLDEST_MACOS}"
    _cc(folder, target, "-Wunguarded-availability", *arguments)


def _macos_wheel_tag(architecture: str) -> str:
    return f"macosx_{_OLDEST_MACOS.replace('.', '_')}_{architecture.replace('aarch', 'arm')}"


# ---- Android. android/imports.toml says how its library is built without the NDK.

_ANDROID = _HERE / "android"
_ANDROID_API = 23
_ANDROID_ABIS = {"aarch64": "arm64-v8a", "x86_64": "x86_64"}


def _android_libraries(folder: Path, architecture: str) -> dict[str, bytes]:
    """The one library has both the C interface and the Java binding's native methods."""
    sources = [*_CORE, *sorted(_ANDROID.glob("*.c"))]
    _android_clang(folder, architecture, *_FLAGS, "-D__errno_location=__errno", *sources)
    objects = [f"{source.stem}.o" for source in sources]
    # It stays loaded because of its handler for `fork`. Google Play asks for 16 KB pages.
    flags = "-s --no-undefined --build-id --eh-frame-hdr -z now -z nodelete -z max-page-size=16384"
    errata = ["--fix-cortex-a53-843419"] if architecture == "aarch64" else []
    linked = [*flags.split(), *errata, *objects, *_android_stubs(folder, architecture)]
    _zig(folder, "ld.lld", "-shared", "-soname", Path(LIBRARY).name, *linked, "-o", "shared")
    library = (folder / "shared").read_bytes()
    java = sorted(_ANDROID.glob("java/*/*.java"))
    return {
        LIBRARY: library,
        f"jniLibs/{_ANDROID_ABIS[architecture]}/{Path(LIBRARY).name}": library,
        **{path.relative_to(_ANDROID).as_posix(): path.read_bytes() for path in java},
    }


def _android_stubs(folder: Path, architecture: str) -> list[str]:
    """Libraries of empty functions to link against, as the NDK's are."""
    imports: dict[str, str] = tomllib.loads((_ANDROID / "imports.toml").read_text("utf-8"))
    for library, names in imports.items():
        (folder / "stub.c").write_text("".join(f"void {x}(void) {{}}\n" for x in names.split()))
        _android_clang(folder, architecture, "-fno-builtin", "-w", "stub.c")
        _zig(folder, "ld.lld", "-shared", "-soname", library, "stub.o", "-o", library)
    return list(imports)


def _android_clang(folder: Path, architecture: str, *arguments: str | Path) -> None:
    family = architecture.removesuffix("_64")
    libc = (f"{architecture}-linux-musl", "generic-musl", f"{family}-linux-any", "any-linux-any")
    headers = [zig().parent / "lib" / x for x in ("include", *(f"libc/include/{x}" for x in libc))]
    flags = [f"--target={architecture}-linux-android{_ANDROID_API}", "-fPIC", "-nostdinc"]
    flags += ["-mno-outline-atomics"] if architecture == "aarch64" else []  # no helpers are linked
    _zig(folder, "clang", *flags, *(f"-isystem{each}" for each in headers), "-c", *arguments)


# ---- Every system, by the name that `--system` takes

SYSTEMS = {
    "linux": _linux(_GLIBC, "manylinux_2_17_{}"),
    "linux-musl": _linux("musl", "musllinux_1_2_{}"),
    "windows": System(
        ("x86_64",),
        _WINDOWS_DLL,
        _windows_libraries,
        _windows_runner,
        lambda _: "win_amd64",
        runner="castiron-run.exe",
        has_gpu=True,
    ),
    "macos": System(
        ("aarch64", "x86_64"), _MACOS_DYLIB, _macos_libraries, _macos_runner, _macos_wheel_tag
    ),
    # Its kernel is Linux, which is all that a static runner needs.
    "android": System(tuple(_ANDROID_ABIS), LIBRARY, _android_libraries, _linux_runner, None),
}
