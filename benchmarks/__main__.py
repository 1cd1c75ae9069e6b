"""Time castiron and other CPU engines on the reference models, and check their answers."""

import argparse
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks import files
from benchmarks.answers import LowPrecisionAnswers
from benchmarks.candidates import (
    Setting,
    candidates_for,
    describe,
    engines_at,
    measure_row,
    prepare,
)
from benchmarks.engines import ENGINES, OURS
from benchmarks.options import DEFAULT_MODELS, add_engine_options, add_timing_options, common_parser
from benchmarks.quantisers import RECIPES
from benchmarks.report import Report, Row
from harness import machine
from harness.cli import progress, publish
from harness.process import ChildError, Workers

_QUANTISED_MODELS = {
    "int8": ["yolov8n", "yolo11n-pose", "resnet50", "mobilenetv2"],
    "int8-dynamic": ["distilbert"],
}
_NO_BFLOAT16 = "this CPU has no bfloat16 instructions, so OpenVINO's default is not bfloat16."


def main() -> int:
    options = _parse_options()
    progress(f"Conversions, also failed ones, are kept in {files.root()}")
    setting = Setting(options.target, options.precision, options.reuse)
    prepare(options.models, options.engines, setting)
    with Workers() as workers:
        rows = [row for x in options.models for row in _benchmark(x, setting, options, workers)]
    setup = describe(options.target, options.engines, options.precision)
    caveat = (
        _NO_BFLOAT16 if options.precision == "bfloat16" and not machine.has_bfloat16() else None
    )
    report = Report(setup, rows, options.precision, caveat)
    publish(
        options, [*report.to_markdown(), *report.mean_of(DEFAULT_MODELS[:4])], report.to_record()
    )
    return any(o.failure for row in rows for o in row.outcomes if o.engine == OURS)


def _parse_options() -> argparse.Namespace:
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
    add_timing_options(parser, seconds=5)
    options = parser.parse_args()
    options.precision = options.quantize or options.precision
    options.models = options.models or _QUANTISED_MODELS.get(options.precision, DEFAULT_MODELS)
    compared = engines_at(options.precision)
    options.engines = options.engines or compared
    if not set(options.engines) <= set(compared):
        parser.error(f"at {options.precision}, --engines must be among {', '.join(compared)}")
    return options


def _benchmark(
    model: str, setting: Setting, options: argparse.Namespace, workers: Workers
) -> Iterator[Row]:
    progress(f"{model}: PyTorch's answers")
    try:
        answers = files.answers(model)
    except ChildError as error:
        sys.exit(f"{model} cannot be run in PyTorch: {error}")
    if options.precision != "float32":
        answers = LowPrecisionAnswers(**vars(answers))
    with tempfile.TemporaryDirectory() as folder:
        entries = [
            entry
            for engine in options.engines
            for entry in candidates_for(model, engine, setting, Path(folder))
        ]
        for threads in options.threads:
            yield measure_row(model, entries, answers, threads, options.seconds, workers)


if __name__ == "__main__":
    sys.exit(main())
