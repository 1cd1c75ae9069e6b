"""Builds the backend for the ExecuTorch that is installed, and registers it with its runtime."""

import ctypes
import functools
import importlib
from importlib import metadata
from pathlib import Path

from castiron._backends.cpu.toolchain import errata
from castiron._interop.pte import require_executorch
from castiron._runtime import library, machine
from castiron._support.distribution import require_compiler
from castiron._support.errors import LoadError

BACKEND_SOURCE = Path(__file__).with_name("castiron_backend.cpp")
"""For a C++ application to compile, and to link with ExecuTorch and with castiron's C library."""

# ExecuTorch was built with GCC's C++ library. The one type from there that the backend reads is a
# variant, which the last flag gives the same layout in the toolchain's library.
_FLAGS = """-std=c++17 -O2 -g0 -DNDEBUG -mcpu=baseline -fPIC -fno-exceptions -fno-rtti
    -fno-sanitize=all -w -D_LIBCPP_ABI_VARIANT_INDEX_TYPE_OPTIMIZATION""".split()


@functools.cache
def load_backend() -> None:
    """Lets ExecuTorch's Python runtime load programs that were lowered to castiron."""
    if machine.SYSTEM != "linux":
        raise LoadError(
            "ExecuTorch's Python runtime can take castiron's backend only on Linux. Run or check "
            "the program there, or export it with verify=False (--no-verify)."
        )
    require_executorch("The backend")
    require_compiler("Building the backend")
    from castiron._backends.cpu.toolchain.cache import cached
    from castiron._backends.cpu.toolchain.commands import scratch_folder

    # The backend finds these libraries by name, among those that are loaded.
    importlib.import_module("torch")
    importlib.import_module("executorch.extension.pybindings._C")
    library.library()

    versions = [machine.ARCHITECTURE, *map(metadata.version, ("executorch", "ziglang")), *_FLAGS]
    sources = (BACKEND_SOURCE, Path(library.PATH).with_name("castiron.h"))
    built = cached(b"".join([repr(versions).encode(), *map(Path.read_bytes, sources)]), _build)
    with scratch_folder() as folder:
        Path(folder, "backend.so").write_bytes(built)
        try:
            ctypes.CDLL(f"{folder}/backend.so")
        except OSError as error:
            raise LoadError(f"ExecuTorch's runtime cannot take the backend: {error}") from None


def against_installed() -> tuple[list[str], list[str]]:
    """The compiler's flags and the libraries, for the ExecuTorch in this environment."""
    root = Path(next(iter(importlib.import_module("executorch").__path__)))
    folders = (root / "include", root / "include/executorch/runtime/core/portable_type/c10")
    macros = ("C10_USING_CUSTOM_GENERATED_MACROS", "ET_EVENT_TRACER_ENABLED", "ET_USE_THREADPOOL")
    flags = [*(f"-isystem{x}" for x in folders), *(f"-D{x}" for x in macros)]
    libraries = (root / "lib/libexecutorch.so", root / "lib/libexecutorch_threadpool.so")
    return [*flags, f"-I{Path(library.PATH).parent}"], [*map(str, libraries), library.PATH]


def _build() -> bytes:
    """Linked with no C++ library of its own: it uses the one that ExecuTorch has loaded."""
    from castiron._backends.cpu.toolchain.commands import ZIG, run, scratch_folder

    flags, libraries = against_installed()
    flags += errata.compiler_flags(machine.ARCHITECTURE)
    with scratch_folder() as folder:
        compiler = [str(ZIG), "c++", "-target", f"{machine.ARCHITECTURE}-linux-gnu"]
        run([*compiler, *_FLAGS, *flags, "-c", str(BACKEND_SOURCE), "-o", f"{folder}/backend.o"])
        linker = [str(ZIG), "ld.lld", "-shared", "-z", "nodelete"]
        linker += errata.linker_flags(machine.ARCHITECTURE)
        return run([*linker, f"{folder}/backend.o", *libraries, "-o", "-"])
