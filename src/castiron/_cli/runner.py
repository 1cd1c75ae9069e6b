"""Build castiron-run, the runner for a device, or the C library."""

import argparse
import os
from pathlib import Path

from castiron._backends.cpu import targets
from castiron._backends.cpu.toolchain import failures
from castiron._cli.options import check_output, read_file
from castiron._runtime import building
from castiron._support.atomic_file import atomic_file
from castiron._support.distribution import require, version
from castiron._support.errors import InputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "file", metavar="MODEL.iron", nargs="?", help="build the runner that this file needs"
    )
    parser.add_argument("--target", metavar="T", help="as aarch64 (default: the file's, or native)")
    parser.add_argument(
        "--gpu",
        action="store_true",
        help="link it with glibc instead of statically, so that it can load NVIDIA's driver",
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
    architecture, gpu = _machine(options)
    require("Building", "compile", "ziglang")
    try:
        _build(options, architecture, gpu)
    except building.BuildError as error:
        raise failures.failed(error.status, error.output) from None


def _build(options: argparse.Namespace, architecture: str, gpu: bool) -> None:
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
    check_output(output, filter(None, [options.file]))
    runner = building.build_runner(architecture, gpu)
    with atomic_file(output) as file:
        file.write(runner)
        if os.path.isfile(file.name):
            mode = os.fstat(file.fileno()).st_mode
            os.fchmod(file.fileno(), mode | (mode & 0o444) >> 2)  # whoever may read it may run it


def _machine(options: argparse.Namespace) -> tuple[str, bool]:
    """Its architecture, and whether it has a GPU."""
    target = options.target or "native"
    architecture, gpu = _architecture(target), options.gpu or target.partition("-")[0] == "cuda"
    if options.file is None:
        return architecture, gpu
    builds = read_file(options.file).bundle.builds
    if options.target is None and all(build.architecture != architecture for build in builds):
        architecture = builds[0].architecture
    builds = tuple(build for build in builds if build.architecture == architecture)
    if not builds:
        raise InputError(f"{options.file}: the file has no code for {architecture}")
    return architecture, gpu or any(build.gpu for build in builds)


def _architecture(target: str) -> str:
    """One runner serves every CPU of an architecture."""
    target = "native" if target == "cuda" else target.removeprefix("cuda-")
    if target in building.ARCHITECTURES:
        return target
    return targets.resolve(target)[0].architecture
