"""Time castiron on a batch against castiron on one item, and check the answers of both."""

import argparse
import json
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path

from benchmarks import cache, machine
from benchmarks.engines import ENGINES, OURS
from benchmarks.entries import compile_model, versions
from benchmarks.markdown import describe_setting, table
from benchmarks.models import MODELS
from benchmarks.options import (
    add_race_options,
    add_reuse_option,
    add_save_option,
    common_parser,
    progress,
    publish,
)
from benchmarks.race import Entrant, Outcome, race
from benchmarks.worker import WorkerError


@dataclass(frozen=True)
class Row:
    """The times are medians for one item."""

    model: str
    threads: int
    single_ms: float | None = None
    batched_ms: float | None = None
    failure: str | None = None

    @classmethod
    def of(cls, model: str, threads: int, single: Outcome, batched: Outcome, batch: int) -> "Row":
        for outcome in (single, batched):
            if outcome.failure:
                failure = f"{outcome.route}: {outcome.failure} (`{outcome.detail}`)"
                return cls(model, threads, failure=failure)
        return cls(model, threads, single.median * 1e3, batched.median * 1e3 / batch)

    def cells(self) -> list[str]:
        if self.single_ms is None or self.batched_ms is None:
            return [self.model, str(self.threads), "-", "-", str(self.failure)]
        times = f"{self.single_ms:.2f}", f"{self.batched_ms:.2f}"
        return [self.model, str(self.threads), *times, f"{self.batched_ms / self.single_ms:.2f}"]


def main() -> int:
    parser = common_parser("benchmarks.batch", __doc__, default_models=list(MODELS))
    parser.add_argument("--batch", type=int, default=8, help="default: 8")
    add_race_options(parser, seconds=3)
    add_reuse_option(parser)
    add_save_option(parser)
    options = parser.parse_args()
    if options.batch < 2:
        parser.error("--batch must be at least 2")

    rows = [row for model in options.models for row in _measure(model, options)]
    rows.sort(key=lambda row: row.threads)
    cpu, installed = machine.cpu_name(), versions([OURS])
    header = ["model", "threads", "batch 1", f"batch {options.batch}", "ratio"]
    parts = [
        describe_setting(cpu, options.target, installed),
        "Median milliseconds for each item. A ratio under 1 means that the batch is quicker.",
        table(header, [row.cells() for row in rows]),
    ]
    setting = {"cpu": cpu, "target": options.target, "versions": installed, "batch": options.batch}
    record = setting | {"rows": [asdict(row) for row in rows]}
    publish(options, "\n\n".join(parts), json.dumps(record, indent=2))
    return any(row.failure for row in rows)


def _measure(model: str, options: argparse.Namespace) -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as folder:
        progress(f"{model}: compiling")
        build = partial(compile_model, model, options.target, options.reuse)
        try:
            single, batched = cache.answers(model), cache.batch_answers(model, options.batch)
            paths = build(Path(folder, "1")), build(Path(folder, "many"), batch=options.batch)
        except WorkerError as error:
            yield from (Row(model, n, failure=f"fails (`{error}`)") for n in options.threads)
            return
        load = ENGINES[OURS].load
        entrants = [
            Entrant(OURS, "batch 1", load, paths[0]),
            Entrant(OURS, f"batch {options.batch}", load, paths[1], answers=batched),
        ]
        for threads in options.threads:
            progress(f"{model}: timing with threads={threads}")
            outcomes = race(entrants, single, machine.pick_cpus(threads), options.seconds)
            yield Row.of(model, threads, *outcomes, options.batch)


if __name__ == "__main__":
    sys.exit(main())
