"""Build castiron-run, the static runner for a device, or the C library."""

import argparse
import os
from pathlib import Path

from castiron._backends.cpu import targets
from castiron._backends.cpu.toolchain import failures
from castiron._runtime import building
from castiron._support.atomic_file import atomic_file, check_writable
from castiron._support.distribution import require, version


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--target", metavar="T", default="native", help="as aarch64 (default: native)"
    )
    parser.add_argument(
        "--library",
        action="store_true",
        help="write the C library, its header, and its CMake and pkg-config files into a folder",
    )
    parser.add_argument(
        "-o", "--output", metavar="OUT", help="default: castiron-run, or castiron-library"
    )


def execute(options: argparse.Namespace) -> None:
    architecture = _architecture(options.target)
    require("Building", "compile", "ziglang")
    try:
        _build(options, architecture)
    except building.BuildError as error:
        raise failures.failed(error.status, error.output) from None


def _build(options: argparse.Namespace, architecture: str) -> None:
    if options.library:
        prefix = Path(options.output or "castiron-library")
        prefix.mkdir(exist_ok=True)
        files = building.build_library(architecture, version())
        for name, contents in files.items():
            (prefix / name).parent.mkdir(parents=True, exist_ok=True)
            with atomic_file(prefix / name) as file:
                file.write(contents)
        return
    output = options.output or "castiron-run"
    check_writable(output)
    runner = building.build_runner(architecture)
    with atomic_file(output) as file:
        file.write(runner)
        if os.path.isfile(file.name):
            mode = os.fstat(file.fileno()).st_mode
            os.fchmod(file.fileno(), mode | (mode & 0o444) >> 2)  # whoever may read it may run it


def _architecture(target: str) -> str:
    """One runner serves every CPU of an architecture."""
    if target in building.ARCHITECTURES:
        return target
    return targets.resolve(target)[0].architecture
