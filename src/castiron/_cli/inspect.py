"""Show what a .iron file holds and needs, without running any of it."""

import argparse
import json
import os
import stat
from dataclasses import asdict
from typing import Any

from castiron._cli.terminal import quantity, say, say_table
from castiron._container import records
from castiron._container.bundle import Build, Bundle, Method, Port, Routine
from castiron._container.reader import read_bundle
from castiron._container.sections import allocate
from castiron._errors import LoadError
from castiron._runtime.instance import check_file


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="MODEL.iron")
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def execute(options: argparse.Namespace) -> None:
    try:
        file = _read(options.file)
        chosen, why_not = check_file(file)
        bundle = read_bundle(file)
    except LoadError as error:
        raise LoadError(f"{options.file}: {error}") from None

    if options.json:
        print(json.dumps(_report(file, bundle, chosen, why_not), indent=2))
        return
    say(f"{options.file}: {quantity(len(file), 'B')}, made by {bundle.producer}")
    say(why_not if chosen is None else f"runs here as {bundle.builds[chosen].target}")
    if bundle.state.size:
        say(f"state: {quantity(bundle.state.size, 'B')}")
    for method in bundle.methods:
        _say_method(method)
    for build in bundle.builds:
        _say_build(build, bundle.methods)


def _read(path: str) -> memoryview:
    facts = os.stat(path)
    if not stat.S_ISREG(facts.st_mode):
        raise LoadError("cannot read the file: it is not a regular file")
    file = allocate(facts.st_size)
    with open(path, "rb") as source:
        return file[: source.readinto(file)]


def _say_method(method: Method) -> None:
    say()
    say(f"method {method.name}")
    rows = [
        (role, port.name, port.dtype, port.shape_text, "written in place" if port.written else "")
        for role, ports in (("input", method.inputs), ("output", method.outputs))
        for port in ports
    ]
    say_table(rows, indent=2)


def _say_build(build: Build, methods: tuple[Method, ...]) -> None:
    say()
    say(f"target {build.target}{', strict math' if build.strict_math else ''}")
    say(f"  needs {' '.join((build.architecture, *build.features))}")
    say(f"  code {quantity(len(build.image), 'B')}, weights {quantity(build.weights.size, 'B')}")
    for method, routine in zip(methods, build.routines, strict=True):
        say()
        say(
            f"  {method.name}: {quantity(sum(layer.flops for layer in routine.layers), 'FLOP')}, "
            f"arena {quantity(routine.arena_bytes, 'B')} "
            f"(at most {quantity(routine.live_bytes, 'B')} alive), "
            f"scratch {quantity(routine.scratch_bytes, 'B')} a thread"
        )
        rows: list[tuple[object, ...]] = [
            ("step", "kernel", "operators", "FLOP", "module", "source")
        ]
        for step, layer in enumerate(routine.layers):
            flops = quantity(layer.flops, "").strip() if layer.flops else ""
            operators = " ".join(layer.operators)
            rows.append((step, layer.kernel, operators, flops, layer.module, layer.source))
        say_table(rows, indent=4, right=(0, 3))


def _report(file: memoryview, bundle: Bundle, chosen: int | None, why_not: str) -> dict[str, Any]:
    return {
        "format_version": records.HEADER.unpack_first(file).version,
        "file_bytes": len(file),
        "producer": bundle.producer,
        "runs_here_as": None if chosen is None else bundle.builds[chosen].target,
        "cannot_run_because": why_not or None,
        "state_bytes": bundle.state.size,
        "methods": [
            {
                "name": method.name,
                "inputs": list(map(_port_report, method.inputs)),
                "outputs": list(map(_port_report, method.outputs)),
            }
            for method in bundle.methods
        ],
        "targets": [
            {
                "name": build.target,
                "architecture": build.architecture,
                "features": build.features,
                "strict_math": build.strict_math,
                "code_bytes": len(build.image),
                "weights_bytes": build.weights.size,
                "methods": list(map(_routine_report, bundle.methods, build.routines)),
            }
            for build in bundle.builds
        ],
    }


def _port_report(port: Port) -> dict[str, Any]:
    shape = [dim.upper if dim.lower == dim.upper else asdict(dim) for dim in port.shape]
    return {"name": port.name, "dtype": port.dtype.name, "shape": shape, "written": port.written}


def _routine_report(method: Method, routine: Routine) -> dict[str, Any]:
    return {
        "name": method.name,
        "arena_bytes": routine.arena_bytes,
        "live_bytes": routine.live_bytes,
        "scratch_bytes": routine.scratch_bytes,
        "layers": list(map(asdict, routine.layers)),
    }
