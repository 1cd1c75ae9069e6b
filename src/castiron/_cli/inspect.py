"""Show what a .iron or .pte file holds and needs, without running any of it."""

import argparse
import json
import textwrap
from dataclasses import asdict
from typing import Any

from castiron._cli import pte
from castiron._cli.options import CheckedFile, read_file
from castiron._cli.terminal import say, say_table
from castiron._format import records
from castiron._format.bundle import Build, Bundle, Layer, Method, Port
from castiron._interop.pte.contents import is_pte
from castiron._runtime.opened import OpenedMethod
from castiron._runtime.registry import KINDS
from castiron._support.units import quantity
from castiron.ultralytics._metadata import Metadata
from castiron.vision._labels import Labels
from castiron.vision._preprocessing import Preprocessing


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE")
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def execute(options: argparse.Namespace) -> None:
    if is_pte(options.file):
        pte.inspect(options)
        return
    file = read_file(options.file)
    bundle = file.bundle
    if options.json:
        print(json.dumps(_report(file), indent=2))
        return
    say(f"{options.file}: {quantity(len(file.contents), 'B')}, made by {bundle.producer}")
    since = f", since {file.why_not}" if file.why_not else ""
    say(f"runs here as {file.runs_as}{since}" if file.runs_as else file.why_not)
    for delegate in _delegates(bundle):
        packages = " and ".join(delegate["packages"])
        say(
            f"needs the delegate {delegate['name']}{f', and so {packages}' * bool(packages)} "
            f"(regions: {delegate['regions']}, {quantity(delegate['bytes'], 'B')})"
        )
    if bundle.state.size:
        say(f"state: {quantity(bundle.state.size, 'B')}")
    for name, contents in bundle.attachments.items():
        say(f"attachment {name}: {quantity(len(contents), 'B')}")
    if metadata := Metadata.read(bundle.attachments):
        say(f"ultralytics: {metadata}")
    if preprocessing := Preprocessing.read(bundle.attachments):
        say(f"preprocessing: {preprocessing}")
    if labels := Labels.read(bundle.attachments):
        say(f"labels: {len(labels.names)} ({textwrap.shorten('; '.join(labels.names), 80)})")
    for method in bundle.methods:
        _say_method(method)
    for build in bundle.builds:
        _say_build(bundle, build)


def _delegates(bundle: Bundle) -> list[dict[str, Any]]:
    sizes: dict[str, list[int]] = {}
    for name, payload in bundle.regions:
        sizes.setdefault(name, []).append(len(payload))
    return [
        {
            "name": name,
            "packages": KINDS[name].packages if name in KINDS else (),
            "regions": len(each),
            "bytes": sum(each),
        }
        for name, each in sizes.items()
    ]


def _say_method(method: Method) -> None:
    say()
    say(f"method {method.name}")
    rows = [
        (role, port.name, port.dtype, port.shape_text, "written in place" if port.written else "")
        for role, ports in (("input", method.inputs), ("output", method.outputs))
        for port in ports
    ]
    say_table(rows, indent=2)


def _say_build(bundle: Bundle, build: Build) -> None:
    say()
    say(f"target {build.target}{', strict math' if build.strict_math else ''}")
    gpu = ", and an NVIDIA GPU of compute capability 8.0 or more" if build.gpu else ""
    say(f"  needs {' '.join((build.architecture, *build.features))}{gpu}")
    sizes = {"code": len(build.image), "PTX": _ptx_bytes(build), "weights": build.weights.size}
    sizes["packed at load"] = build.packer.bytes if build.packer else None
    say("  " + ", ".join(f"{k} {quantity(v, 'B')}" for k, v in sizes.items() if v is not None))
    for method in bundle.methods:
        opened = OpenedMethod(bundle, build, method)
        routine = opened.routine
        say()
        say(
            f"  {method.name}: {quantity(sum(layer.flops for layer in routine.layers), 'FLOP')}, "
            f"arena {quantity(routine.arena_bytes, 'B')} "
            f"(at most {quantity(routine.live_bytes, 'B')} alive), "
            f"scratch {quantity(routine.scratch_bytes, 'B')} a thread"
        )
        if build.gpu:
            steps = ", ".join(str(n) for n, x in enumerate(routine.layers) if _is_on_host(x))
            say(f"  steps that run on the host: {steps or 'none'}")
        rows: list[tuple[object, ...]] = [
            ("step", "kernel", "operators", "FLOP", "weights", "module", "source")
        ]
        for step, (layer, size) in enumerate(zip(routine.layers, _weights(opened), strict=True)):
            flops = quantity(layer.flops, "").strip() if layer.flops else ""
            weights, operators = quantity(size, "B") if size else "", " ".join(layer.operators)
            rows.append((step, layer.kernel, operators, flops, weights, layer.module, layer.source))
        say_table(rows, indent=4, right=(0, 3, 4))


def _ptx_bytes(build: Build) -> int | None:
    return sum(map(len, build.gpu.modules)) if build.gpu else None


def _is_on_host(layer: Layer) -> bool:
    """Of a GPU's build."""
    return layer.kernel.startswith("host ")


def _weights(opened: OpenedMethod) -> list[int | None]:
    """The bytes that each step reads, where the file says."""
    if step_map := opened.step_map():
        return [step.weights_bytes for step in step_map.steps]
    return [None] * len(opened.routine.layers)


def _report(file: CheckedFile) -> dict[str, Any]:
    bundle = file.bundle
    preprocessing, labels = Preprocessing.read(bundle.attachments), Labels.read(bundle.attachments)
    metadata = Metadata.read(bundle.attachments)
    return {
        "format_version": records.HEADER.unpack_first(file.contents).version,
        "file_bytes": len(file.contents),
        "producer": bundle.producer,
        "runs_here_as": file.runs_as,
        "cannot_run_because": None if file.runs_as else file.why_not,
        "no_gpu_because": file.why_not or None if file.runs_as else None,
        "state_bytes": bundle.state.size,
        "delegates": _delegates(bundle),
        "attachments": [{"name": k, "bytes": len(v)} for k, v in bundle.attachments.items()],
        "ultralytics": metadata and asdict(metadata),
        "preprocessing": preprocessing and asdict(preprocessing),
        "labels": labels and labels.names,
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
                "ptx_bytes": _ptx_bytes(build),
                "weights_bytes": build.weights.size,
                "packed_bytes": build.packer.bytes if build.packer else 0,
                "methods": [
                    _routine_report(OpenedMethod(bundle, build, x)) for x in bundle.methods
                ],
            }
            for build in bundle.builds
        ],
    }


def _port_report(port: Port) -> dict[str, Any]:
    shape = [dim.upper if dim.lower == dim.upper else dim._asdict() for dim in port.shape]
    return {"name": port.name, "dtype": port.dtype.name, "shape": shape, "written": port.written}


def _routine_report(opened: OpenedMethod) -> dict[str, Any]:
    routine = opened.routine
    layers = zip(routine.layers, _weights(opened), strict=True)
    host_steps = [step for step, layer in enumerate(routine.layers) if _is_on_host(layer)]
    return {
        "name": opened.method.name,
        "arena_bytes": routine.arena_bytes,
        "live_bytes": routine.live_bytes,
        "scratch_bytes": routine.scratch_bytes,
        "host_steps": host_steps if opened.build.gpu else None,
        "layers": [{**asdict(layer), "weights_bytes": size} for layer, size in layers],
    }
