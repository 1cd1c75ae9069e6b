"""Time castiron and other CPU engines on the reference models, and check their answers."""

import argparse
import os
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks import cache, convert, machine
from benchmarks.engines import ENGINES, OURS, openvino, version
from benchmarks.options import common_parser, progress
from benchmarks.race import Entrant, Outcome, race
from benchmarks.report import Report, Row
from benchmarks.worker import WorkerError, in_fresh_process


def main() -> int:
    options = _parse_options()
    progress(f"Conversions, also failed ones, are kept in {cache.root()}")
    rows: list[Row] = []
    for model in options.models:
        rows += _benchmark(model, options)
    versions = {package: version(package) for package in ("torch", *options.engines)}
    report = Report(machine.cpu_name(), options.target, versions, rows)
    print(report.to_json() if options.json else report.to_markdown())
    return any(o.failure for row in rows for o in row.outcomes if o.engine == OURS)


def _parse_options() -> argparse.Namespace:
    available = len(os.sched_getaffinity(0))
    parser = common_parser("benchmarks", __doc__)
    parser.add_argument(
        "--threads",
        nargs="+",
        type=int,
        default=[1, 2][:available],
        metavar="N",
        help="thread counts (default: 1 2)",
    )
    parser.add_argument(
        "--engines",
        nargs="+",
        choices=ENGINES,
        default=list(ENGINES),
        metavar="NAME",
        help=f"any of {', '.join(ENGINES)} (default: all)",
    )
    parser.add_argument(
        "--seconds",
        type=float,
        default=5,
        help="time that the engines share for each model and thread count (default: 5)",
    )
    options = parser.parse_args()
    if not all(1 <= threads <= available for threads in options.threads):
        parser.error(f"--threads must be from 1 to {available}, the CPUs that this process has")
    return options


def _benchmark(model: str, options: argparse.Namespace) -> Iterator[Row]:
    progress(f"{model}: PyTorch's answers")
    try:
        answers = cache.answers(model)
    except WorkerError as error:
        sys.exit(f"{model} cannot be run in PyTorch: {error}")
    with tempfile.TemporaryDirectory() as folder:
        entries = [
            entry
            for engine in options.engines
            for entry in _enter(model, engine, options.target, Path(folder))
        ]
        entrants = [entry for entry in entries if isinstance(entry, Entrant)]
        absent = [entry for entry in entries if isinstance(entry, Outcome)]
        for threads in options.threads:
            progress(f"{model}: timing with threads={threads}")
            cpus = machine.pick_cpus(threads)
            peak_before = machine.fma_peak(cpus)
            outcomes = race(entrants, answers, cpus, options.seconds) + absent
            outcomes.sort(key=lambda outcome: options.engines.index(outcome.engine))
            yield Row(model, threads, outcomes, peak_before, machine.fma_peak(cpus))


def _enter(model: str, engine: str, target: str, folder: Path) -> Iterator[Entrant | Outcome]:
    """Yield an entrant for each of the engine's routes, or the reason why there is none."""
    load = ENGINES[engine].load
    if engine == OURS:
        progress(f"{model}: compiling")
        try:
            in_fresh_process(convert.write_castiron, model, target, folder / "model.iron")
            yield Entrant(engine, "iron", load, folder / "model.iron")
        except WorkerError as error:
            yield Outcome(engine, "iron", failure="fails to compile", detail=str(error))
        return

    held_to_avx2 = engine == "openvino" and target.startswith("x86_64-v3")
    for file_format in ENGINES[engine].formats:
        route = file_format.name
        if missing := [name for name in (engine, *file_format.packages) if not version(name)]:
            yield Outcome(engine, route, failure="not installed", detail=missing[0])
            continue
        progress(f"{model}: {route} file for {engine}")
        try:
            path = cache.peer_file(model, file_format)
            yield Entrant(engine, route, load, path, openvino.AVX2_ONLY if held_to_avx2 else {})
        except WorkerError as error:
            yield Outcome(engine, route, failure="fails to convert", detail=str(error))


if __name__ == "__main__":
    sys.exit(main())
