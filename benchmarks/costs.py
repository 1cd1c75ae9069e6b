"""Measure what castiron costs besides a call's time: compiling, loading, the file and memory."""

import json
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks import convert, footprint
from benchmarks.engines import OURS, PTE
from benchmarks.models import MODELS
from benchmarks.options import common_parser
from castiron._reference.answers import TOLERANCE, error
from harness import machine
from harness.cli import progress, publish
from harness.markdown import listing, number, table
from harness.process import ChildError, in_child, run

_SCAN_MODEL = "segresnet"
_SCAN_SHAPE = (4, 224, 224, 128)
_SCAN = f"{_SCAN_MODEL} at {'x'.join(map(str, (1, *_SCAN_SHAPE)))}"


@dataclass
class Costs:
    model: str
    compile_seconds: float | None = None
    warm_seconds: float | None = None
    """From the exported program on, in a new process that finds the first one's cache."""
    executorch_seconds: float | None = None
    load_seconds: float | None = None
    file_bytes: int | None = None
    arena_bytes: int | None = None
    live_bytes: int | None = None
    failures: dict[str, str] = field(default_factory=dict)


@dataclass
class Scan:
    """One call of SegResNet at the size of a real scan."""

    castiron_peak_bytes: int | None = None
    castiron_seconds: float | None = None
    eager_peak_bytes: int | None = None
    eager_seconds: float | None = None
    error: float | None = None
    failures: dict[str, str] = field(default_factory=dict)


def main() -> int:
    parser = common_parser("benchmarks.costs", __doc__)
    parser.add_argument("--lowering", action="store_true", help="also time ExecuTorch's lowering")
    parser.add_argument("--no-scan", action="store_true", help="skip SegResNet at a scan's size")
    options = parser.parse_args()
    rows = [_measure_costs(model, options.target, options.lowering) for model in options.models]
    wants_scan = _SCAN_MODEL in options.models and not options.no_scan
    scan = _measure_scan(options.target) if wants_scan else None

    setup = machine.describe(options.target, ["torch", "executorch", OURS])
    parts = [setup, _costs_table(rows), *([_scan_table(scan)] if scan else [])]
    failed = {row.model: row.failures for row in rows} | {_SCAN: scan.failures if scan else {}}
    notes = [f"{x} fails in {name} (`{why}`)" for x in failed for name, why in failed[x].items()]
    parts += listing("### Failures", notes)
    publish(options, parts, vars(setup) | {"rows": rows, "scan": scan})
    return any(OURS in row.failures for row in rows) or bool(scan and scan.failures)


def _measure_costs(model: str, target: str, lowering: bool) -> Costs:
    costs = Costs(model)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        if lowering:
            progress(f"{model}: lowering with ExecuTorch")
            with _noting_failure(costs.failures, "executorch"):
                costs.executorch_seconds = in_child(convert.write_peer, model, PTE, folder)
        progress(f"{model}: compiling with an empty cache, and then again")
        with _noting_failure(costs.failures, OURS):
            path = folder / "model.iron"
            own_cache = partial(in_child, environment={"CASTIRON_CACHE": str(folder / "cache")})
            costs.compile_seconds = own_cache(convert.write_castiron, model, target, path)
            costs.warm_seconds = own_cache(convert.time_after_export, model, target, path)
            costs.file_bytes = path.stat().st_size
            costs.load_seconds = in_child(footprint.load_seconds, path)
            costs.arena_bytes, costs.live_bytes = _arena_and_live_bytes(path)
    return costs


def _arena_and_live_bytes(path: Path) -> tuple[int, int]:
    inspected = run(sys.executable, "-m", "castiron", "inspect", path, "--json")
    [routine] = json.loads(inspected.output)["targets"][0]["methods"]
    return routine["arena_bytes"], routine["live_bytes"]


def _measure_scan(target: str) -> Scan:
    scan = Scan()
    with tempfile.TemporaryDirectory() as folder:
        path, input_path = Path(folder, "model.iron"), Path(folder, "input.npy")
        [x] = replace(MODELS[_SCAN_MODEL], shape=_SCAN_SHAPE).inputs(seed=1)
        np.save(input_path, x.numpy())
        eager = None
        progress(f"{_SCAN_MODEL}: a scan in PyTorch")
        with _noting_failure(scan.failures, "PyTorch"):
            eager = in_child(footprint.run_eager, _SCAN_MODEL, input_path)
            scan.eager_peak_bytes, scan.eager_seconds = eager.peak_bytes, eager.seconds
        progress(f"{_SCAN_MODEL}: a scan in castiron")
        with _noting_failure(scan.failures, OURS):
            in_child(convert.write_castiron, _SCAN_MODEL, target, path, _SCAN_SHAPE)
            ours = in_child(footprint.run_castiron, path, input_path)
            scan.castiron_peak_bytes, scan.castiron_seconds = ours.peak_bytes, ours.seconds
            scan.error = error(ours.output, eager.output) if eager else None
    if scan.error is not None and scan.error > TOLERANCE:
        scan.failures[OURS] = f"wrong result: error {scan.error:.1e}"
    return scan


@contextmanager
def _noting_failure(failures: dict[str, str], engine: str) -> Iterator[None]:
    try:
        yield
    except ChildError as problem:
        failures[engine] = str(problem)


def _costs_table(rows: list[Costs]) -> str:
    header = ["model", "cold compile, s", "ExecuTorch lowering, s", "cold / lowering"]
    header += ["warm after export, s", "load, ms"]
    header += ["file, MB", "arena, MB", "live set, MB", "arena / live set"]
    body = [
        [
            row.model,
            _number(row.compile_seconds),
            _number(row.executorch_seconds),
            _ratio(row.compile_seconds, row.executorch_seconds),
            _number(row.warm_seconds),
            _number(row.load_seconds, unit=1e-3),
            *(_number(size, 1e6) for size in (row.file_bytes, row.arena_bytes, row.live_bytes)),
            _ratio(row.arena_bytes, row.live_bytes),
        ]
        for row in rows
    ]
    return table(header, body)


def _scan_table(scan: Scan) -> str:
    error = number(scan.error, ".1e")
    header = [_SCAN, "peak resident memory, MB", "first call, s", "error"]
    body = [
        [OURS, _number(scan.castiron_peak_bytes, 1e6), _number(scan.castiron_seconds), error],
        ["eager PyTorch", _number(scan.eager_peak_bytes, 1e6), _number(scan.eager_seconds), ""],
    ]
    return table(header, body)


def _number(value: float | None, unit: float = 1) -> str:
    return number(value, ".1f", unit)


def _ratio(value: float | None, baseline: float | None) -> str:
    return f"{value / baseline:.2f}" if value and baseline else "-"


if __name__ == "__main__":
    sys.exit(main())
