"""Time castiron and other CPU engines on the reference models, and check their answers."""

import argparse
import os
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks import cache, machine
from benchmarks.answers import RoughAnswers
from benchmarks.engines import ENGINES, OURS
from benchmarks.entries import Setting, engines_at, enter, versions
from benchmarks.options import DEFAULT_MODELS, add_engine_options, common_parser, progress
from benchmarks.quantisers import RECIPES
from benchmarks.race import Entrant, Outcome, race
from benchmarks.report import Report, Row
from benchmarks.worker import WorkerError

_QUANTISED_MODELS = {
    "int8": ["yolov8n", "yolo11n-pose", "resnet50", "mobilenetv2"],
    "int8-dynamic": ["distilbert"],
}
_NO_BFLOAT16 = "this CPU has no bfloat16 instructions, so OpenVINO's default is not bfloat16."


def main() -> int:
    options = _parse_options()
    progress(f"Conversions, also failed ones, are kept in {cache.root()}")
    rows: list[Row] = []
    for model in options.models:
        rows += _benchmark(model, options)
    installed = versions(options.engines, options.precision)
    caveat = (
        _NO_BFLOAT16 if options.precision == "bfloat16" and not machine.has_bfloat16() else None
    )
    report = Report(machine.cpu_name(), options.target, installed, rows, options.precision, caveat)
    print(report.to_json() if options.json else report.to_markdown())
    return any(o.failure for row in rows for o in row.outcomes if o.engine == OURS)


def _parse_options() -> argparse.Namespace:
    available = len(os.sched_getaffinity(0))
    parser = common_parser("benchmarks", __doc__, default_models=None)
    precisions = parser.add_mutually_exclusive_group()
    precisions.add_argument("--quantize", choices=RECIPES, help="quantise in every engine")
    precisions.add_argument(
        "--precision",
        choices=("float32", "bfloat16"),
        default="float32",
        help="bfloat16 is compared with OpenVINO's default precision",
    )
    add_engine_options(parser, ENGINES)
    parser.add_argument(
        "--threads",
        nargs="+",
        type=int,
        default=[1, 2][:available],
        metavar="N",
        help="thread counts (default: 1 2)",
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
    options.precision = options.quantize or options.precision
    options.models = options.models or _QUANTISED_MODELS.get(options.precision, DEFAULT_MODELS)
    compared = engines_at(options.precision)
    options.engines = options.engines or compared
    if not set(options.engines) <= set(compared):
        parser.error(f"at {options.precision}, --engines must be among {', '.join(compared)}")
    return options


def _benchmark(model: str, options: argparse.Namespace) -> Iterator[Row]:
    progress(f"{model}: PyTorch's answers")
    try:
        answers = cache.answers(model)
    except WorkerError as error:
        sys.exit(f"{model} cannot be run in PyTorch: {error}")
    setting = Setting(options.target, options.precision, options.reuse)
    if options.precision != "float32":
        answers = RoughAnswers(**vars(answers))
    with tempfile.TemporaryDirectory() as folder:
        entries = [
            entry
            for engine in options.engines
            for entry in enter(model, engine, setting, Path(folder))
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


if __name__ == "__main__":
    sys.exit(main())
