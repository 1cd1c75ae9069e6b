"""The results of a speed benchmark, as Markdown for the docs or as JSON."""

import json
import math
import statistics
from dataclasses import asdict, dataclass
from typing import Any

from benchmarks.engines import ENGINES, OURS
from benchmarks.markdown import describe_setting, table
from benchmarks.race import Outcome, fastest, fastest_peer, speed_up


@dataclass(frozen=True)
class Row:
    model: str
    threads: int
    outcomes: list[Outcome]
    fma_peak_before: float
    fma_peak_after: float


@dataclass(frozen=True)
class Report:
    cpu: str
    target: str
    versions: dict[str, str | None]
    rows: list[Row]

    def to_markdown(self) -> str:
        parts = [
            describe_setting(self.cpu, self.target, self.versions),
            "Median milliseconds per call, float32, batch 1, ± half the interquartile range. "
            "The fastest correct peer is in bold, and the speed-up is its median over castiron's. "
            "The FMA peak is in GFLOPS, before and after the row was timed.",
        ]
        for threads, rows in self._by_threads().items():
            parts += [f"### {threads} thread{'s' * (threads > 1)}", _table(rows)]
        if failures := self._failures():
            parts += ["### Failures", "\n".join(failures)]
        return "\n\n".join(parts)

    def to_json(self) -> str:
        document = {
            **vars(self),
            "rows": [_row_record(row) for row in self.rows],
            "geometric_means": {n: _geometric_mean(rows) for n, rows in self._by_threads().items()},
        }
        return json.dumps(document, indent=2)

    def _by_threads(self) -> dict[int, list[Row]]:
        groups: dict[int, list[Row]] = {}
        for row in self.rows:
            groups.setdefault(row.threads, []).append(row)
        return groups

    def _failures(self) -> list[str]:
        lines = [
            f"- {row.model}, {ENGINES[o.engine].title} from {o.route}: {o.failure} (`{o.detail}`)"
            for row in self.rows
            for o in row.outcomes
            if o.failure
        ]
        return list(dict.fromkeys(lines))


def _table(rows: list[Row]) -> str:
    engines = list(dict.fromkeys(outcome.engine for row in rows for outcome in row.outcomes))
    header = ["model", *(ENGINES[engine].title for engine in engines), "speed-up", "FMA peak"]
    body = [
        [
            row.model,
            *(_cell(row, engine) for engine in engines),
            _ratio(speed_up(row.outcomes)),
            f"{row.fma_peak_before:.0f}, {row.fma_peak_after:.0f}",
        ]
        for row in rows
    ]
    if OURS in engines:
        compared = sum(speed_up(row.outcomes) is not None for row in rows)
        label = "geometric mean" + (f" ({compared} of {len(rows)})" if compared < len(rows) else "")
        body.append([label, *[""] * len(engines), _ratio(_geometric_mean(rows)), ""])
    return table(header, body)


def _cell(row: Row, engine: str) -> str:
    routes = [outcome for outcome in row.outcomes if outcome.engine == engine]
    best = fastest(routes)
    if best is None:
        return str(routes[0].failure)
    milliseconds = f"{best.median * 1e3:.{1 if best.median >= 0.01 else 2}f}"
    if best is fastest_peer(row.outcomes):
        milliseconds = f"**{milliseconds}**"
    return f"{milliseconds} ±{best.spread:.0%}"


def _ratio(value: float | None) -> str:
    return "-" if value is None else f"{value:.2f}x"


def _geometric_mean(rows: list[Row]) -> float | None:
    ratios = [ratio for row in rows if (ratio := speed_up(row.outcomes))]
    return statistics.geometric_mean(ratios) if ratios else None


def _row_record(row: Row) -> dict[str, Any]:
    outcomes = [_outcome_record(outcome) for outcome in row.outcomes]
    return {**vars(row), "outcomes": outcomes, "speed_up": speed_up(row.outcomes)}


def _outcome_record(outcome: Outcome) -> dict[str, Any]:
    record = asdict(outcome)
    record["calls"] = len(record.pop("times"))
    record["median_ms"] = outcome.median * 1e3 if outcome.times else None
    record["spread"] = outcome.spread if outcome.times else None
    if outcome.error == math.inf:  # JSON has no infinity.
        record["error"] = None
    return record
