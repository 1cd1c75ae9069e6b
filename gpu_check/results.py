"""What a run has found so far, and its report."""

import statistics
from collections.abc import Iterator
from dataclasses import dataclass, field

from harness.markdown import listing, number, paragraph, table

OURS, COMPILED = "castiron", "torch.compile"
EAGER = ("eager", "eager, channels last")

# At batch 1: a geometric mean of speed-ups over the first models, and no loss on those and more.
_MEAN_TARGET, _MODELS_IN_MEAN, _MODELS_NEVER_SLOWER = 1.3, 4, 6


@dataclass
class Row:
    model: str
    batch: int
    file_bytes: int | None = None
    decibels: float | None = None
    least_decibels: float | None = None
    is_right: bool = False
    seconds: dict[str, float] = field(default_factory=dict)  # each racer's median
    cold_seconds: float | None = None
    warm_seconds: float | None = None
    device_bytes: int | None = None

    @property
    def speed_up(self) -> float | None:
        peers = [seconds for racer, seconds in self.seconds.items() if racer != OURS]
        is_timed = peers and OURS in self.seconds
        return min(peers) / self.seconds[OURS] if self.is_right and is_timed else None

    @property
    def has_both_peers(self) -> bool:
        return COMPILED in self.seconds and any(racer in self.seconds for racer in EAGER)


@dataclass
class Results:
    is_emulated: bool
    rows: list[Row]
    setup: str = ""
    passed: list[str] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)  # ours, which fail the run
    notes: list[str] = field(default_factory=list)  # the peers' failures, and what time left out
    install_bytes: dict[str, int] = field(default_factory=dict)


def report(results: Results, reference_models: list[str]) -> str:
    blocks = [
        results.setup,
        f"{len(results.passed)} checks passed, {len(results.failures)} failed.",
    ]
    if results.rows:
        blocks.append(_accuracy(results.rows))
    if results.is_emulated:
        blocks.append("Nothing ran on a GPU, so there are no times.")
    elif results.rows:
        blocks += [_race(results.rows), *map(paragraph, _targets(results.rows, reference_models))]
        blocks.append(_costs(results.rows))
    if sizes := results.install_bytes.items():
        blocks.append(table(["to install", "MB"], ([x, number(n, ".2f", 1e6)] for x, n in sizes)))
    blocks += listing("Failed:", results.failures) + listing("Left out:", results.notes)
    return "\n\n".join(blocks) + "\n"


def _accuracy(rows: list[Row]) -> str:
    def cells(row: Row) -> list[object]:
        verdict = "right" if row.is_right else "unchecked" if row.decibels is None else "wrong"
        found = (number(x, ".1f") for x in (row.decibels, row.least_decibels))
        return [row.model, row.batch, verdict, *found]

    return table(["model", "batch", "answer", "dB", "least dB"], map(cells, rows))


def _race(rows: list[Row]) -> str:
    racers = (OURS, *EAGER, COMPILED)

    def cells(row: Row) -> list[object]:
        times = (number(row.seconds.get(racer), ".3f", 1e-3) for racer in racers)
        remark = "" if row.has_both_peers else ", a peer is missing"
        return [row.model, row.batch, *times, number(row.speed_up, ".2f", suffix=remark)]

    return table(["model", "batch", *(f"{x} (ms)" for x in racers), "speed-up"], map(cells, rows))


def _targets(rows: list[Row], reference_models: list[str]) -> Iterator[str]:
    found = {x.model: x.speed_up for x in rows if x.batch == 1 and x.has_both_peers and x.speed_up}
    for what, summary, count, target in (
        ("geometric mean", statistics.geometric_mean, _MODELS_IN_MEAN, _MEAN_TARGET),
        ("least", min, _MODELS_NEVER_SLOWER, 1),
    ):
        models = reference_models[:count]
        head = f"The {what} of the first {count} speed-ups at batch 1 should be {target} or more"
        if missing := [model for model in models if model not in found]:
            yield f"{head}: unknown, with no full race for {', '.join(missing)}."
        else:
            value = summary([found[model] for model in models])
            yield f"{head}: {'met' if value >= target else 'missed'}, at {value:.3f}."


def _costs(rows: list[Row]) -> str:
    def cells(row: Row) -> list[object]:
        times = (number(x, ".2f") for x in (row.cold_seconds, row.warm_seconds))
        sizes = (number(x, ".1f", 1e6) for x in (row.device_bytes, row.file_bytes))
        return [row.model, row.batch, *times, *sizes]

    heads = ["first result, cold (s)", "warm (s)", "device memory (MB)", "file (MB)"]
    return table(["model", "batch", *heads], map(cells, rows))
