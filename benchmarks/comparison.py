"""Time engines on one model: each in its own process, on the same cores, taking turns."""

import statistics
import time
from collections.abc import Iterable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from benchmarks import in_worker
from benchmarks.answers import Answers
from benchmarks.engines import OURS, Loader
from harness.process import ChildError, Worker, Workers
from harness.timing import rounds

_TURN_SECONDS = 0.1
# Timing goes on to five rounds, unless three already take this long.
_FEWEST_ROUNDS, _USUAL_ROUNDS, _LONG_RUN_SECONDS = 3, 5, 15
_TIMEOUT_SECONDS = 300
# A peer whose best call is this many times the leader's median leaves its time to the others.
_DROPPED_AT_ONCE, _DROPPED_LATER = 2.5, 1.5


@dataclass(frozen=True)
class Candidate:
    engine: str
    route: str
    load: Loader
    path: Path
    environment: Mapping[str, str] = field(default_factory=dict)
    answers: Answers | None = None
    """If it has other inputs than the rest."""


@dataclass
class Outcome:
    """An engine's times, or else its failure: one that failed or was wrong has no times."""

    engine: str
    route: str
    times: list[float] = field(default_factory=list)
    error: float | None = None
    failure: str | None = None
    detail: str = ""
    decibels: float | None = None

    @property
    def median(self) -> float:
        return statistics.median(self.times)

    @property
    def spread(self) -> float:
        """Half the distance between the quartiles, as a share of the median."""
        low, high = np.percentile(self.times, [25, 75])
        return float(high - low) / 2 / self.median

    def fail(self, failure: str, detail: str) -> None:
        self.failure, self.detail, self.times = failure, detail, []


def compare(
    candidates: Iterable[Candidate],
    answers: Answers,
    cpus: list[int],
    seconds: float,
    kept: Workers | None = None,
) -> list[Outcome]:
    """Check every candidate's answer, and time the right ones for about `seconds` in all."""
    with nullcontext(kept) if kept else Workers() as workers:
        running = []
        for candidate in candidates:
            name = candidate.engine, candidate.route
            worker = workers.get(name, cpus=cpus, environment=candidate.environment)
            running.append(
                (worker, _start(worker, candidate, candidate.answers or answers, len(cpus)))
            )
        outcomes = [outcome for _, outcome in running]

        cutoff = time.monotonic() + max(seconds, _LONG_RUN_SECONDS)
        for done, order in enumerate(rounds(running, _USUAL_ROUNDS, seconds)):
            running = [x for x in order if x in running and _goes_on(x[1], outcomes, done)]
            if not running or (done >= _FEWEST_ROUNDS and time.monotonic() > cutoff):
                break
            for worker, outcome in running:
                _take_turn(worker, outcome)
    return outcomes


def fastest(outcomes: Iterable[Outcome]) -> Outcome | None:
    return min((o for o in outcomes if o.times), key=lambda o: o.median, default=None)


def fastest_peer(outcomes: Iterable[Outcome]) -> Outcome | None:
    return fastest(outcome for outcome in outcomes if outcome.engine != OURS)


def speed_up(outcomes: list[Outcome]) -> float | None:
    """Return the fastest correct peer's median over ours, if there are both."""
    ours = fastest(outcome for outcome in outcomes if outcome.engine == OURS)
    peer = fastest_peer(outcomes)
    return peer.median / ours.median if ours and peer else None


def _start(worker: Worker, candidate: Candidate, answers: Answers, threads: int) -> Outcome:
    outcome = Outcome(candidate.engine, candidate.route)
    arguments = candidate.load, candidate.path, threads, answers.inputs
    try:
        got = worker.call(in_worker.start, *arguments, timeout=_TIMEOUT_SECONDS)
    except ChildError as error:
        outcome.fail("fails to run", str(error))
        return outcome
    correct, outcome.error = answers.check(got)
    outcome.decibels = answers.decibels(got)
    if not correct:
        outcome.fail("wrong result", f"error {outcome.error:.1e}, {outcome.decibels:.1f} dB")
    return outcome


def _take_turn(worker: Worker, outcome: Outcome) -> None:
    try:
        outcome.times += worker.call(in_worker.take_turn, _TURN_SECONDS, timeout=_TIMEOUT_SECONDS)
    except ChildError as error:
        outcome.fail("fails to run", str(error))


def _goes_on(outcome: Outcome, outcomes: list[Outcome], rounds_done: int) -> bool:
    leader = fastest_peer(outcomes)
    if outcome.failure or leader is None or outcome.engine == OURS:
        return not outcome.failure
    factor = _DROPPED_AT_ONCE if rounds_done < _FEWEST_ROUNDS else _DROPPED_LATER
    return min(outcome.times) <= factor * leader.median
