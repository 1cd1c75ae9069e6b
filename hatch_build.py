"""Builds the C runtime for wheels and editable installs.

After a change to its sources, `python hatch_build.py` rebuilds it in place.
"""

import os
import platform
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

RUNTIME = Path(__file__).parent / "src" / "castiron" / "_runtime"
LIBRARY = "libcastiron.so"
FLAGS = (
    *("-std=c11", "-O2", "-g0", "-mcpu=baseline", "-fPIC", "-fvisibility=hidden"),
    *("-fno-sanitize=all", "-Wall", "-Wextra", "-Wpedantic", "-Wshadow", "-Wconversion", "-Werror"),
    *("-shared", "-s", "-pthread", f"-Wl,-soname,{LIBRARY}"),
)


def host() -> tuple[str, str] | None:
    """zig's target and the wheel's platform tag, or None where there is no runtime."""
    machine = platform.machine()
    if sys.platform != "linux" or machine not in ("x86_64", "aarch64"):
        return None
    if "musl" in (sysconfig.get_config_var("HOST_GNU_TYPE") or ""):
        return f"{machine}-linux-musl", f"musllinux_1_2_{machine}"
    return f"{machine}-linux-gnu.2.17", f"manylinux_2_17_{machine}"


def build_library(target: str, folder: Path) -> Path:
    sources = sorted(RUNTIME.glob("*.c"))
    # Built aside and renamed, since a running process may have the old one mapped.
    with tempfile.TemporaryDirectory(dir=folder, prefix=".build-") as scratch:
        built = Path(scratch) / LIBRARY
        compiler = [sys.executable, "-m", "ziglang", "cc", "-target", target]
        subprocess.run([*compiler, *FLAGS, *sources, "-o", built], check=True)
        os.replace(built, folder / LIBRARY)
    return folder / LIBRARY


class RuntimeHook(BuildHookInterface):
    scratch: Path | None = None

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        supported = host()
        if supported is None:
            return  # the package explains, when it is asked to load a file
        target, tag = supported
        if version == "editable":
            build_library(target, RUNTIME)
            return
        self.scratch = Path(tempfile.mkdtemp(prefix="castiron-"))
        library = build_library(target, self.scratch)
        build_data["force_include"][str(library)] = f"castiron/_runtime/{LIBRARY}"
        build_data["pure_python"] = False
        build_data["tag"] = f"py3-none-{tag}"

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        if self.scratch is not None:
            shutil.rmtree(self.scratch)


if __name__ == "__main__":
    if (supported := host()) is None:
        sys.exit("The castiron runtime supports only Linux on x86-64 and aarch64.")
    print(build_library(supported[0], RUNTIME))
