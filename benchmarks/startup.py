"""Measure a process that loads a model and calls it once: its time and its peak memory."""

import argparse
import random
import statistics
import sys
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from benchmarks import files
from benchmarks.answers import Answers
from benchmarks.candidates import Setting, candidates_for, describe
from benchmarks.comparison import Candidate
from benchmarks.engines import ENGINES, OURS
from benchmarks.options import add_engine_options, common_parser, thread_count
from benchmarks.report import failures
from harness import machine
from harness.cli import progress, publish
from harness.machine import cpu_count
from harness.markdown import table
from harness.process import ChildError, run

_TIMEOUT_SECONDS = 300
# A peer's route stops once it has had so many starts, and is so many times behind the best peer.
_FAR_BEHIND = ((1, 2.5), (3, 1.5))
_FIGURES = {"seconds": ("Milliseconds to the first result", 1e-3), "peak": ("Peak memory, MB", 1e6)}
_METHOD = (
    "Each process is Python with NumPy and one engine, from its start to its first result, with "
    "the files in the page cache. Memory is resident memory. A peer is credited with its best "
    "route for each figure, with or without its cache of compiled models. ExecuTorch's Python "
    "runtime links against PyTorch, so its figures include PyTorch's. The best correct peer is in "
    "bold, and the ratio is its figure over castiron's. Each figure is a median, of fewer starts "
    "for a peer that is far behind another."
)


@dataclass
class Starts:
    """Of one engine by one route. One that failed or was wrong has no figures."""

    engine: str
    route: str
    seconds: list[float] = field(default_factory=list)
    peak: list[int] = field(default_factory=list)
    """In bytes."""
    failure: str | None = None
    detail: str = ""

    def fail(self, failure: str, detail: str) -> None:
        self.failure, self.detail, self.seconds, self.peak = failure, detail, [], []


def main() -> int:
    options = _parse_options()
    rows = {model: _measure(model, options) for model in options.models}
    setup = describe(options.target, options.engines)
    record = vars(setup) | {"threads": options.threads, "models": rows}
    publish(options, [f"{setup} Threads: {options.threads}.", *to_markdown(rows)], record)
    return any(starts.failure for row in rows.values() for starts in row if starts.engine == OURS)


def _parse_options() -> argparse.Namespace:
    parser = common_parser("benchmarks.startup", __doc__)
    add_engine_options(parser, ENGINES)
    threads = min(2, cpu_count())
    parser.add_argument("--threads", type=thread_count, default=threads, help="default: 2")
    parser.add_argument("--starts", type=int, default=9, help="to take the median of (default: 9)")
    options = parser.parse_args()
    if options.starts < 1:
        parser.error("--starts must be at least 1")
    options.engines = options.engines or list(ENGINES)
    return options


def _measure(model: str, options: argparse.Namespace) -> list[Starts]:
    setting = Setting(options.target, "float32", options.reuse)
    with tempfile.TemporaryDirectory() as folder:
        entries = [
            x
            for engine in options.engines
            for x in candidates_for(model, engine, setting, Path(folder))
        ]
        progress(f"{model}: starting")
        candidates = [x for x in entries if isinstance(x, Candidate)]
        cpus = machine.pick_cpus(options.threads)
        row = measure(candidates, files.answers(model), cpus, options.starts)
    absent = [x for x in entries if not isinstance(x, Candidate)]
    row += (Starts(x.engine, x.route, failure=x.failure, detail=x.detail) for x in absent)
    return sorted(row, key=lambda starts: options.engines.index(starts.engine))


def measure(
    candidates: list[Candidate], answers: Answers, cpus: list[int], count: int
) -> list[Starts]:
    """A first round fills every cache, and does not count.

    The order changes each round, since a start depends on the memory that the last one freed.
    """
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        for number, array in enumerate(answers.inputs):
            np.save(scratch / f"input-{number}.npy", array)
        runs = []
        for candidate in candidates:
            arguments = [candidate.engine, candidate.path, len(cpus), scratch]
            runs.append((Starts(candidate.engine, candidate.route), candidate, arguments))
            if ENGINES[candidate.engine].caches:
                cached = Starts(candidate.engine, f"{candidate.route}, cached")
                runs.append((cached, candidate, [*arguments, tempfile.mkdtemp(dir=scratch)]))
        row = [starts for starts, *_ in runs]
        for number in range(1 + count):
            for starts, candidate, arguments in random.Random(number).sample(runs, len(runs)):
                if not starts.failure and not is_far_behind(starts, row):
                    _start(starts, candidate, arguments, cpus, answers, scratch)
    for starts in row:
        del starts.seconds[:1], starts.peak[:1]
    return row


def is_far_behind(starts: Starts, row: list[Starts]) -> bool:
    """By each one's quickest start, since noise only adds time. `row` holds the first round."""
    peers = [seconds for x in row if x.engine != OURS for seconds in x.seconds]
    return starts.engine != OURS and any(
        len(starts.seconds) > count and min(starts.seconds) > factor * min(peers)
        for count, factor in _FAR_BEHIND
    )


def _start(
    starts: Starts,
    candidate: Candidate,
    arguments: list[object],
    cpus: list[int],
    answers: Answers,
    scratch: Path,
) -> None:
    command = [sys.executable, "-m", "benchmarks.first_result", *arguments]
    try:
        done = run(*command, cpus=cpus, environment=candidate.environment, timeout=_TIMEOUT_SECONDS)
    except ChildError as error:
        return starts.fail("fails to run", str(error))
    with np.load(scratch / "result.npz") as saved:
        (end, peak), *outputs = saved.values()
    correct, error = answers.check(outputs)
    if not correct:
        return starts.fail("wrong result", f"error {error:.1e}")
    starts.seconds.append(float(end) - done.started)
    starts.peak.append(int(peak))


def to_markdown(rows: dict[str, list[Starts]]) -> list[str]:
    engines = list(dict.fromkeys(starts.engine for row in rows.values() for starts in row))
    header = ["model", *(ENGINES[engine].title for engine in engines), "ratio"]
    parts = [_METHOD]
    for figure, (title, unit) in _FIGURES.items():
        body = [[model, *_cells(row, engines, figure, unit)] for model, row in rows.items()]
        parts += [f"### {title}", table(header, body)]
    return parts + failures((model, x) for model, row in rows.items() for x in row)


def _cells(row: list[Starts], engines: list[str], figure: str, unit: float) -> list[str]:
    best: dict[str, float] = {}
    for starts in row:
        if not starts.failure:
            median = statistics.median(getattr(starts, figure)) / unit
            best[starts.engine] = min(median, best.get(starts.engine, median))
    leader = min(best.keys() - {OURS}, key=best.__getitem__, default=None)
    cells = {starts.engine: str(starts.failure) for starts in row}
    cells |= {x: f"**{best[x]:.0f}**" if x == leader else f"{best[x]:.0f}" for x in best}
    ratio = f"{best[leader] / best[OURS]:.2f}x" if leader and OURS in best else "-"
    return [*(cells[engine] for engine in engines), ratio]


if __name__ == "__main__":
    sys.exit(main())
