"""Time castiron on a batch against castiron on the same items one by one, and check both."""

import argparse
import json
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path

from benchmarks import cache, machine, timing
from benchmarks.answers import Answers
from benchmarks.engines import ENGINES, OURS
from benchmarks.entries import compile_model, race_row, versions
from benchmarks.markdown import describe_setting, table
from benchmarks.options import (
    add_race_options,
    add_reuse_option,
    add_save_option,
    common_parser,
    cpu_count,
    progress,
    publish,
)
from benchmarks.race import Entrant, Outcome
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
        return cls(model, threads, single.median * 1e3 / batch, batched.median * 1e3 / batch)

    def cells(self) -> list[str]:
        if self.single_ms is None or self.batched_ms is None:
            return [self.model, str(self.threads), "-", "-", str(self.failure)]
        times = f"{self.single_ms:.2f}", f"{self.batched_ms:.2f}"
        return [self.model, str(self.threads), *times, f"{self.batched_ms / self.single_ms:.2f}"]


def main() -> int:
    parser = common_parser("benchmarks.batch", __doc__)
    parser.add_argument("--batch", type=int, default=8, help="default: 8")
    add_race_options(parser, seconds=3)
    add_reuse_option(parser)
    add_save_option(parser)
    options = parser.parse_args()
    if options.batch < 2:
        parser.error("--batch must be at least 2")

    rows = list(_measure(options))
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


def one_by_one(entrant: Entrant, answers: Answers) -> Entrant:
    """An entrant for single items that takes the batch in `answers`, and is checked on its last.

    Both sides are then timed over equal spans. A median of shorter calls would miss the bursts of
    noise that every long call includes.
    """
    last = replace(answers, outputs=[output[-1:] for output in answers.outputs])
    return replace(entrant, load=partial(timing.load_looping, entrant.load), answers=last)


def _enter(options: argparse.Namespace, folder: Path, model: str, batch: int) -> Entrant | Outcome:
    route, path = f"batch {batch}", folder / f"{model}-{batch}.iron"
    progress(f"{model}: compiling for {route}")
    sizes = {"batch": batch} if batch > 1 else {}  # Batch 1 shares the other commands' file.
    try:
        answers = cache.batch_answers(model, options.batch)
        path = compile_model(model, options.target, options.reuse, path, **sizes)
    except WorkerError as error:
        return Outcome(OURS, route, failure="fails to compile", detail=str(error))
    entrant = Entrant(OURS, route, ENGINES[OURS].load, path, answers=answers)
    return entrant if sizes else one_by_one(entrant, answers)


def _measure(options: argparse.Namespace) -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as folder:
        enter = partial(_enter, options, Path(folder))
        with ThreadPoolExecutor(cpu_count()) as pool:
            pairs = list(pool.map(lambda x: [enter(x, 1), enter(x, options.batch)], options.models))
        for threads in options.threads:
            for model, pair in zip(options.models, pairs, strict=True):
                row = race_row(model, pair, cache.answers(model), threads, options.seconds)
                yield Row.of(model, threads, *row.outcomes, options.batch)


if __name__ == "__main__":
    sys.exit(main())
