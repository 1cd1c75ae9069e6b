"""Build castiron-run, the runner for a device, or the C library."""

import argparse
import os
from pathlib import Path

from castiron._backends.cpu import targets
from castiron._backends.cpu.toolchain import failures
from castiron._cli.options import check_output, read_file
from castiron._runtime import building, machine
from castiron._support.atomic_file import atomic_file
from castiron._support.distribution import require, version
from castiron._support.errors import InputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "file", metavar="MODEL.iron", nargs="?", help="build the runner that this file needs"
    )
    parser.add_argument("--target", metavar="T", help="as aarch64 (default: the file's, or native)")
    parser.add_argument(
        "--system", choices=building.SYSTEMS, help="the operating system (default: this one)"
    )
    parser.add_argument(
        "--gpu",
        action="store_true",
        help="for Linux, link it with glibc, not statically, so that it can load NVIDIA's driver",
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
    system = options.system or (machine.SYSTEM if machine.IS_SUPPORTED else "linux")
    architecture, gpu = _machine(options, system)
    require("Building", "compile", "ziglang")
    try:
        _build(options, system, architecture, gpu)
    except building.BuildError as error:
        raise failures.failed(error.status, error.output) from None


def _build(options: argparse.Namespace, system: str, architecture: str, gpu: bool) -> None:
    if options.library:
        prefix = Path(options.output or "castiron-library")
        prefix.mkdir(exist_ok=True)
        files = building.build_library(architecture, version(), system)
        for name, contents in files.items():
            (prefix / name).parent.mkdir(parents=True, exist_ok=True)
            with atomic_file(prefix / name) as file:
                file.write(contents)
        return
    output = options.output or building.SYSTEMS[system].runner
    check_output(output, filter(None, [options.file]))
    runner = building.build_runner(architecture, gpu, system)
    with atomic_file(output) as file:
        file.write(runner)
        if os.path.isfile(file.name):
            mode = os.fstat(file.fileno()).st_mode
            os.chmod(file.name, mode | (mode & 0o444) >> 2)  # whoever may read it may run it


def _machine(options: argparse.Namespace, system: str) -> tuple[str, bool]:
    """Its architecture, and whether it has a GPU."""
    known, has_gpu = building.SYSTEMS[system].architectures, building.SYSTEMS[system].has_gpu
    gpu = options.gpu or (options.target or "").partition("-")[0] == "cuda"
    if gpu and not has_gpu:
        raise InputError(f"NVIDIA has no driver for {system}, so its runner cannot use a GPU")
    usual = machine.ARCHITECTURE if system.startswith(machine.SYSTEM) else known[0]
    choices = sorted(known, key=lambda each: each != usual)
    if options.target:
        choices = [_architecture(options.target)]
        if choices[0] not in known:
            raise InputError(
                f"castiron runs on {system} only on {' or '.join(known)}, not on {choices[0]}. "
                "Give another --target, or --system linux."
            )
    if options.file is None:
        return choices[0], gpu
    builds = read_file(options.file).bundle.builds
    for architecture in choices:
        if suited := [build for build in builds if build.architecture == architecture]:
            return architecture, gpu or (has_gpu and any(build.gpu for build in suited))
    raise InputError(f"{options.file}: the file has no code for {' or '.join(choices)}")


def _architecture(target: str) -> str:
    """One runner serves every CPU of an architecture."""
    target = "native" if target == "cuda" else target.removeprefix("cuda-")
    if target in building.ARCHITECTURES:
        return target
    return targets.resolve(target)[0].architecture
