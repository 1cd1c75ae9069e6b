"""Builds the C runtime for wheels and editable installs.

`CASTIRON_WHEEL_ARCH=aarch64 pip wheel --no-deps .` makes the wheel for another machine. After a
change to the runtime's sources, `python hatch_build.py` rebuilds Python's copy in place.
"""

import os
import platform
import runpy
import shutil
import sys
import sysconfig
import tempfile
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

RUNTIME = Path(__file__).parent / "src" / "castiron" / "_runtime"
building = SimpleNamespace(**runpy.run_path(str(RUNTIME / "building.py")))
LIBRARY = Path(building.LIBRARY).name


def machine(wanted: str | None = None) -> tuple[str, str, str] | None:
    """The architecture, the libc and the wheel's platform tag; None where there is no runtime."""
    if wanted and wanted not in building.ARCHITECTURES:
        raise ValueError(f"CASTIRON_WHEEL_ARCH must be one of {building.ARCHITECTURES}: {wanted}")
    architecture = wanted or platform.machine()
    if not wanted and (sys.platform != "linux" or architecture not in building.ARCHITECTURES):
        return None
    if not wanted and "musl" in (sysconfig.get_config_var("HOST_GNU_TYPE") or ""):
        return architecture, "musl", f"musllinux_1_2_{architecture}"
    return architecture, building.GLIBC, f"manylinux_2_17_{architecture}"


def replace_in_place(library: bytes) -> None:
    """Written aside and renamed, since a running process may have the old one mapped."""
    aside = RUNTIME / f".{os.getpid()}.so"
    aside.write_bytes(library)
    aside.replace(RUNTIME / LIBRARY)


class RuntimeHook(BuildHookInterface):
    scratch: Path | None = None

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        editable = version == "editable"
        supported = machine(None if editable else os.environ.get("CASTIRON_WHEEL_ARCH"))
        if supported is None:
            return  # the package explains, when it is asked to load a file
        architecture, libc, tag = supported
        files = building.build_library(architecture, self.metadata.version, libc)

        # These go under the environment's prefix, where CMake and pkg-config look.
        self.scratch = Path(tempfile.mkdtemp(prefix="castiron-"))
        for name, contents in files.items():
            built = self.scratch / Path(name).name
            built.write_bytes(contents)
            build_data["shared_data"][str(built)] = name
        if editable:
            replace_in_place(files[building.LIBRARY])
            return
        for_python = shutil.copy(self.scratch / LIBRARY, self.scratch / "python.so")
        build_data["force_include"][str(for_python)] = f"castiron/_runtime/{LIBRARY}"
        build_data["pure_python"] = False
        build_data["tag"] = f"py3-none-{tag}"

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        if self.scratch is not None:
            shutil.rmtree(self.scratch)


if __name__ == "__main__":
    if (supported := machine()) is None:
        sys.exit("The castiron runtime supports only Linux on x86-64 and aarch64.")
    architecture, libc, _ = supported
    replace_in_place(building.build_library(architecture, "", libc)[building.LIBRARY])
