"""Time castiron's int8 against its own float32, and check both."""

import statistics
import sys
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

from benchmarks import files
from benchmarks.answers import LowPrecisionAnswers
from benchmarks.candidates import Setting, candidates_for, describe, measure_row, prepare
from benchmarks.comparison import Candidate, Outcome
from benchmarks.engines import OURS
from benchmarks.options import add_reuse_option, add_timing_options, common_parser
from harness.cli import publish
from harness.markdown import number, table

_MODELS = ["yolov8n", "yolo11n-pose", "efficientdet-d0", "segresnet", "resnet50", "mobilenetv2"]


@dataclass(frozen=True)
class Row:
    model: str
    threads: int
    float32: Outcome
    int8: Outcome

    @property
    def speed_up(self) -> float | None:
        is_timed = self.float32.times and self.int8.times
        return self.float32.median / self.int8.median if is_timed else None

    def cells(self) -> list[object]:
        times = (
            f"{x.failure} (`{x.detail}`)" if x.failure else f"{x.median * 1e3:.2f} ±{x.spread:.0%}"
            for x in (self.float32, self.int8)
        )
        figures = number(self.speed_up, ".2f", suffix="x"), number(self.int8.decibels, ".1f")
        return [self.model, self.threads, *times, *figures]


def main() -> int:
    parser = common_parser("benchmarks.int8", __doc__, default_models=_MODELS)
    add_timing_options(parser, seconds=3)
    add_reuse_option(parser)
    options = parser.parse_args()

    for precision in ("float32", "int8"):
        prepare(options.models, [OURS], Setting(options.target, precision, options.reuse))
    rows = []
    for model in options.models:
        with tempfile.TemporaryDirectory() as exact, tempfile.TemporaryDirectory() as rounded:
            pair = [
                _candidate(model, Setting(options.target, precision, options.reuse), Path(folder))
                for precision, folder in (("float32", exact), ("int8", rounded))
            ]
            for threads in options.threads:
                found = measure_row(model, pair, files.answers(model), threads, options.seconds)
                rows.append(Row(model, threads, *found.outcomes))

    setup = describe(options.target, [OURS])
    caption = "Median milliseconds per call, and the SNR of int8's worst output."
    publish(options, [setup, caption, to_table(rows)], vars(setup) | {"rows": rows})
    return any(row.speed_up is None for row in rows)


def to_table(rows: list[Row]) -> str:
    body = []
    for threads in dict.fromkeys(row.threads for row in rows):
        some = [row for row in rows if row.threads == threads]
        body += [row.cells() for row in some]
        if all(ratios := [row.speed_up or 0 for row in some]):
            mean = statistics.geometric_mean(ratios)
            body.append(["geometric mean", threads, "", "", f"{mean:.2f}x", ""])
    return table(["model", "threads", "float32", "int8", "speed-up", "dB"], body)


def _candidate(model: str, setting: Setting, folder: Path) -> Candidate | Outcome:
    (entry,) = candidates_for(model, OURS, setting, folder)
    if isinstance(entry, Outcome) or setting.precision == "float32":
        return entry
    answers = LowPrecisionAnswers(**vars(files.answers(model)))
    return replace(entry, route=setting.precision, answers=answers)


if __name__ == "__main__":
    sys.exit(main())
