"""Builds the C library and the runner, for any Linux machine, with the clang in `ziglang`.

The wheel's build runs this file on its own, so it imports nothing of castiron's.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

ARCHITECTURES = ("x86_64", "aarch64")
GLIBC = "gnu.2.17"
LIBRARY = "lib/libcastiron.so"

_HERE = Path(__file__).absolute().parent  # the compiler runs in another folder
_CORE = sorted(_HERE.glob("*.c"))
_MAIN = _HERE / "runner" / "main.c"
_RUNNER = sorted(set(_MAIN.parent.glob("*.c")) - {_MAIN})
_PACKAGING = {
    "castiron.pc": "lib/pkgconfig",
    "castiron-config.cmake": "lib/cmake/castiron",
    "castiron-config-version.cmake": "lib/cmake/castiron",
}
# The baseline CPU, so that any machine can at least be told what a file needs.
_FLAGS = """-std=c11 -O2 -g0 -mcpu=baseline -fPIC -fvisibility=hidden -fno-sanitize=all -pthread
    -Wall -Wextra -Wpedantic -Wshadow -Wconversion -Werror""".split()
# They are set for the machine's own compiler, and would put its headers before the toolchain's.
_NOT_INHERITED = ("CPATH", "C_INCLUDE_PATH", "CPLUS_INCLUDE_PATH", "CCC_OVERRIDE_OPTIONS")


class BuildError(ChildProcessError):
    def __init__(self, status: int, output: str) -> None:
        super().__init__(f"The C compiler failed with status {status}:\n{output[:4000]}")
        self.status, self.output = status, output


def environment() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if name not in _NOT_INHERITED}


def build_runner(architecture: str, gpu: bool = False) -> bytes:
    """`castiron-run`. It is static, unless it is for a GPU, whose driver needs glibc."""
    libc, linking = (GLIBC, []) if gpu else ("musl", ["-static", "-DCASTIRON_STATIC"])
    with tempfile.TemporaryDirectory(prefix="castiron-") as folder:
        sources = [*_CORE, *_RUNNER, _MAIN]
        _compile(folder, architecture, libc, *sources, *linking, "-s", "-o", "runner")
        return Path(folder, "runner").read_bytes()


def build_library(architecture: str, version: str, libc: str = GLIBC) -> dict[str, bytes]:
    """The files that an application is built against, by their paths under a prefix."""
    files = {"include/castiron.h": (_HERE / "castiron.h").read_bytes()}
    for name, place in _PACKAGING.items():
        template = (_HERE / "packaging" / name).read_bytes()
        files[f"{place}/{name}"] = template.replace(b"@VERSION@", version.encode())
    with tempfile.TemporaryDirectory(prefix="castiron-") as folder:
        shared = ("-shared", "-s", f"-Wl,-soname,{Path(LIBRARY).name}", "-o", "shared")
        _compile(folder, architecture, libc, *_CORE, *shared)
        _compile(folder, architecture, libc, *_RUNNER, "-r", "-o", "runner.o")
        _zig(folder, "ar", "rcsD", "archive", "runner.o")
        files[LIBRARY] = Path(folder, "shared").read_bytes()
        files["lib/libcastiron_runner.a"] = Path(folder, "archive").read_bytes()
    return files


def _compile(folder: str, architecture: str, libc: str, *arguments: str | Path) -> None:
    flags = ["-target", f"{architecture}-linux-{libc}", *_FLAGS, "-I", str(_HERE)]
    if architecture == "aarch64":
        # Cortex-A53 errata. 843419 needs an ADRP, and zig cc cannot have its linker patch those.
        # The tiny code model has none, but reaches only 1 MB, so it is for what is linked here.
        flags += ["-mfix-cortex-a53-835769", *([] if "-r" in arguments else ["-mcmodel=tiny"])]
    _zig(folder, "cc", *flags, *arguments)


def _zig(folder: str, *arguments: str | Path) -> None:
    command = [sys.executable, "-m", "ziglang", *arguments]
    done = subprocess.run(command, cwd=folder, capture_output=True, env=environment())
    if done.returncode:
        raise BuildError(done.returncode, done.stderr.decode(errors="replace"))
