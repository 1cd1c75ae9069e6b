"""The results of a speed benchmark, as Markdown for the docs or as JSON."""

import math
import statistics
from collections.abc import Iterable
from dataclasses import asdict, dataclass, replace
from typing import Any

from benchmarks.answers import BROKEN_DECIBELS
from benchmarks.comparison import Outcome, fastest, fastest_peer, speed_up
from benchmarks.engines import ENGINES, OURS
from harness.machine import Setup
from harness.markdown import listing, number, table


@dataclass(frozen=True)
class Row:
    model: str
    threads: int
    outcomes: list[Outcome]
    fma_peak_before: float
    fma_peak_after: float


@dataclass(frozen=True)
class Report:
    setup: Setup
    rows: list[Row]
    precision: str = "float32"
    not_measured: str | None = None
    """Why a speed-up would mislead on this machine, in which case none is given."""

    def to_markdown(self) -> list[str]:
        parts = [
            str(self.setup),
            f"Median milliseconds per call, {self.precision}, batch 1, ± half the interquartile "
            "range. The fastest correct peer is in bold, and the speed-up is its median over "
            "castiron's. The FMA peak is in GFLOPS, before and after the row was timed.",
        ]
        if self.precision != "float32":
            parts.append(
                "After each time come the worst output's signal-to-noise ratio against float32, "
                "its largest error, and a peer's fastest route. An answer counts as correct unless "
                f"it has the wrong shape, is not finite, or is under {BROKEN_DECIBELS} dB in any "
                "output (from rank 3 up, in any channel)."
            )
        if self.not_measured:
            parts.append(f"**The speed-up is not measured:** {self.not_measured}")
        for threads, rows in self._by_threads().items():
            parts += [f"### {counted_threads(threads)}", self._table(rows)]
        return parts + failures((row.model, x) for row in self.rows for x in row.outcomes)

    def mean_of(self, models: list[str]) -> list[str]:
        """A sentence with their geometric means, if each of them has a speed-up."""
        rows = [row for row in self.rows if row.model in models]
        if {row.model for row in rows} != set(models) or not all(map(self._speed_up, rows)):
            return []
        groups = replace(self, rows=rows)._by_threads().items()
        means = (
            f"{_ratio(self._geometric_mean(some))} on {counted_threads(n)}" for n, some in groups
        )
        return [f"Over {', '.join(models)}, the geometric mean is {' and '.join(means)}."]

    def summary(self) -> str:
        """One row for each model, with only the fastest peer at each count of threads."""
        header, means = ["model"], ["geometric mean"]
        body: dict[str, list[str]] = {row.model: [row.model] for row in self.rows}
        for threads, rows in self._by_threads().items():
            header += [f"fastest, {counted_threads(threads)}", "its ms", OURS, "speed-up"]
            means += ["", "", "", _ratio(self._geometric_mean(rows))]
            for row in rows:
                peer = fastest_peer(row.outcomes)
                theirs = (
                    [ENGINES[peer.engine].title, self._cell(row, peer.engine)] if peer else "--"
                )
                body[row.model] += [
                    *(x.replace("*", "") for x in theirs),
                    self._cell(row, OURS),
                    _ratio(self._speed_up(row)),
                ]
        return table(header, [*body.values(), means])

    def to_record(self) -> dict[str, Any]:
        means = {n: self._geometric_mean(rows) for n, rows in self._by_threads().items()}
        rows = [self._row_record(row) for row in self.rows]
        precision = {"precision": self.precision, "not_measured": self.not_measured}
        return {**vars(self.setup), "rows": rows, **precision, "geometric_means": means}

    def _by_threads(self) -> dict[int, list[Row]]:
        groups: dict[int, list[Row]] = {}
        for row in self.rows:
            groups.setdefault(row.threads, []).append(row)
        return groups

    def _table(self, rows: list[Row]) -> str:
        engines = list(dict.fromkeys(outcome.engine for row in rows for outcome in row.outcomes))
        header = ["model", *(ENGINES[engine].title for engine in engines), "speed-up", "FMA peak"]
        body = [
            [
                row.model,
                *(self._cell(row, engine) for engine in engines),
                _ratio(self._speed_up(row)),
                f"{row.fma_peak_before:.0f}, {row.fma_peak_after:.0f}",
            ]
            for row in rows
        ]
        if OURS in engines and not self.not_measured:
            compared = sum(self._speed_up(row) is not None for row in rows)
            label = "geometric mean" + f" ({compared} of {len(rows)})" * (compared < len(rows))
            body.append([label, *[""] * len(engines), _ratio(self._geometric_mean(rows)), ""])
        return table(header, body)

    def _cell(self, row: Row, engine: str) -> str:
        routes = [outcome for outcome in row.outcomes if outcome.engine == engine]
        best = fastest(routes)
        if best is None:
            return str(routes[0].failure)
        milliseconds = f"{best.median * 1e3:.{1 if best.median >= 0.01 else 2}f}"
        if best is fastest_peer(row.outcomes):
            milliseconds = f"**{milliseconds}**"
        cell = f"{milliseconds} ±{best.spread:.0%}" if len(best.times) > 2 else milliseconds
        if self.precision != "float32":
            cell += f", {best.decibels:.1f} dB, {best.error:.1e}"
            cell += f", {best.route}" if len(routes) > 1 else ""
        return cell

    def _speed_up(self, row: Row) -> float | None:
        return None if self.not_measured else speed_up(row.outcomes)

    def _geometric_mean(self, rows: list[Row]) -> float | None:
        ratios = [ratio for row in rows if (ratio := self._speed_up(row))]
        return statistics.geometric_mean(ratios) if ratios else None

    def _row_record(self, row: Row) -> dict[str, Any]:
        outcomes = [_outcome_record(outcome) for outcome in row.outcomes]
        return {**vars(row), "outcomes": outcomes, "speed_up": self._speed_up(row)}


def failures(outcomes: Iterable[tuple[str, Any]]) -> list[str]:
    """Return the section on those that failed, from pairs of a model and an outcome."""
    lines = [
        f"{model}, {ENGINES[x.engine].title} from {x.route}: {x.failure} (`{x.detail}`)"
        for model, x in outcomes
        if x.failure
    ]
    return listing("### Failures", lines)


def counted_threads(count: int) -> str:
    return f"{count} thread{'s' * (count > 1)}"


def _ratio(value: float | None) -> str:
    return number(value, ".2f", suffix="x")


def _outcome_record(outcome: Outcome) -> dict[str, Any]:
    record = asdict(outcome)
    record["calls"] = len(record.pop("times"))
    record["median_ms"] = outcome.median * 1e3 if outcome.times else None
    record["spread"] = outcome.spread if outcome.times else None
    # JSON has no infinity.
    return {key: None if value in (math.inf, -math.inf) else value for key, value in record.items()}
