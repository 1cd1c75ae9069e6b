"""Time castiron on a batch against castiron on the same items one by one, and check both."""

import argparse
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from benchmarks import files, in_worker
from benchmarks.answers import Answers
from benchmarks.candidates import compile_model, describe, measure_row
from benchmarks.comparison import Candidate, Outcome
from benchmarks.engines import ENGINES, OURS
from benchmarks.options import add_reuse_option, add_timing_options, common_parser
from harness.cli import progress, publish
from harness.markdown import table
from harness.process import ChildError, parallel_map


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
    add_timing_options(parser, seconds=3)
    add_reuse_option(parser)
    options = parser.parse_args()
    if options.batch < 2:
        parser.error("--batch must be at least 2")

    rows = list(_measure(options))
    setup = describe(options.target, [OURS])
    header = ["model", "threads", "batch 1", f"batch {options.batch}", "ratio"]
    parts = [
        setup,
        "Median milliseconds for each item. A ratio under 1 means that the batch is quicker.",
        table(header, [row.cells() for row in rows]),
    ]
    publish(options, parts, vars(setup) | {"batch": options.batch, "rows": rows})
    return any(row.failure for row in rows)


def one_by_one(candidate: Candidate, answers: Answers) -> Candidate:
    """A candidate for single items that takes the batch in `answers`, and is checked on its last.

    Both sides are then timed over equal spans. A median of shorter calls would miss the bursts of
    noise that every long call includes.
    """
    last = replace(answers, outputs=[output[-1:] for output in answers.outputs])
    return replace(candidate, load=partial(in_worker.load_looping, candidate.load), answers=last)


def _candidate_pair(
    options: argparse.Namespace, folder: Path, model: str
) -> list[Candidate | Outcome]:
    return [_candidate(options, folder, model, batch) for batch in (1, options.batch)]


def _candidate(
    options: argparse.Namespace, folder: Path, model: str, batch: int
) -> Candidate | Outcome:
    route, path = f"batch {batch}", folder / f"{model}-{batch}.iron"
    progress(f"{model}: compiling for {route}")
    sizes = {"batch": batch} if batch > 1 else {}  # Batch 1 shares the other commands' file.
    try:
        answers = files.batch_answers(model, options.batch)
        path = compile_model(model, options.target, options.reuse, path, **sizes)
    except ChildError as error:
        return Outcome(OURS, route, failure="fails to compile", detail=str(error))
    candidate = Candidate(OURS, route, ENGINES[OURS].load, path, answers=answers)
    return candidate if sizes else one_by_one(candidate, answers)


def _measure(options: argparse.Namespace) -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as folder:
        pairs = parallel_map(partial(_candidate_pair, options, Path(folder)), options.models)
        for threads in options.threads:
            for model, pair in zip(options.models, pairs, strict=True):
                row = measure_row(model, pair, files.answers(model), threads, options.seconds)
                yield Row.of(model, threads, *row.outcomes, options.batch)


if __name__ == "__main__":
    sys.exit(main())
