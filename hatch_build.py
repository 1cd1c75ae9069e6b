"""Builds the C runtime for wheels and editable installs.

`CASTIRON_WHEEL_SYSTEM=linux CASTIRON_WHEEL_ARCH=aarch64 pip wheel --no-deps .` makes the wheel for
another machine; each defaults to this one's. After a change to the runtime's sources,
`python hatch_build.py` rebuilds Python's copy in place.
"""

import os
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
machine = SimpleNamespace(**runpy.run_path(str(RUNTIME / "machine.py")))


def this_machine() -> tuple[str, str] | None:
    """Its system and architecture, or None if there is no runtime for it."""
    if not machine.IS_SUPPORTED:
        return None
    has_musl = "musl" in (sysconfig.get_config_var("HOST_GNU_TYPE") or "")
    return "linux-musl" if has_musl else machine.SYSTEM, machine.ARCHITECTURE


def wheel_machine() -> tuple[str, str] | None:
    system, architecture = (os.environ.get(f"CASTIRON_WHEEL_{x}") for x in ("SYSTEM", "ARCH"))
    if not system and not architecture:
        return this_machine()
    system = system or machine.SYSTEM
    systems = tuple(name for name, each in building.SYSTEMS.items() if each.wheel_tag)
    if system not in systems:
        raise ValueError(f"CASTIRON_WHEEL_SYSTEM must be one of {systems}: {system}")
    known = building.SYSTEMS[system].architectures
    if architecture and architecture not in known:
        raise ValueError(f"CASTIRON_WHEEL_ARCH must be one of {known} for {system}: {architecture}")
    usual = machine.ARCHITECTURE if machine.ARCHITECTURE in known else known[0]
    return system, architecture or usual


def replace_in_place(system: str, files: dict[str, bytes]) -> None:
    """Written aside and renamed, since a running process may have the old one mapped."""
    library = building.SYSTEMS[system].library
    aside = RUNTIME / f".{os.getpid()}.so"
    aside.write_bytes(files[library])
    aside.replace(RUNTIME / Path(library).name)


class RuntimeHook(BuildHookInterface):
    scratch: Path | None = None

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        editable = version == "editable"
        supported = this_machine() if editable else wheel_machine()
        if supported is None:
            return  # the package explains, when it is asked to load a file
        system, architecture = supported
        files = building.build_library(architecture, self.metadata.version, system)

        # These go under the environment's prefix, where CMake and pkg-config look.
        self.scratch = Path(tempfile.mkdtemp(prefix="castiron-"))
        for name, contents in files.items():
            built = self.scratch / Path(name).name
            built.write_bytes(contents)
            build_data["shared_data"][str(built)] = name
        if editable:
            replace_in_place(system, files)
            return
        library = Path(building.SYSTEMS[system].library).name
        for_python = shutil.copy(self.scratch / library, self.scratch / "for-python")
        build_data["force_include"][str(for_python)] = f"castiron/_runtime/{library}"
        build_data["pure_python"] = False
        build_data["tag"] = f"py3-none-{building.SYSTEMS[system].wheel_tag(architecture)}"

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        if self.scratch is not None:
            shutil.rmtree(self.scratch)


if __name__ == "__main__":
    if (supported := this_machine()) is None:
        sys.exit(machine.why_unsupported())
    system, architecture = supported
    replace_in_place(system, building.build_library(architecture, "", system))
