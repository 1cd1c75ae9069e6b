"""Writes a run's results as Markdown."""

import textwrap
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

import torch

from conformance.exclusions import EXCLUDED, reason_to_exclude
from conformance.samples import MOST_SAMPLES
from conformance.verdicts import Outcome, Verdict

DTYPES = ("float32", "int64", "bool")

Results = Mapping[tuple[str, str], Verdict]  # by entry and dtype


def page(results: Results, entries: Iterable[str]) -> str:
    template = Path(__file__).with_name("operators.template.md").read_text()
    return template.format(
        torch=torch.__version__.partition("+")[0],
        most_samples=MOST_SAMPLES,
        totals="\n".join(totals(results)),
        failures="\n".join(_failures(results)),
        passes="\n\n".join(_passes(results)),
        exclusions="\n".join(_exclusions(list(entries))),
    )


def totals(results: Results) -> Iterator[str]:
    yield from _heading(["dtype", "entries", *Outcome, "passed, of those that export"])
    for dtype in dict.fromkeys(dtype for _, dtype in results):
        counts = Counter(v.outcome for (_, own), v in results.items() if own == dtype)
        exported = counts.total() - counts[Outcome.unexported] - counts[Outcome.unsampled]
        share = f"{counts[Outcome.passed] / max(exported, 1):.1%}"
        yield _row([dtype, counts.total(), *(counts[outcome] for outcome in Outcome), share])


def _failures(results: Results) -> Iterator[str]:
    alike: dict[tuple[str, Outcome, str], list[str]] = {}
    for (name, dtype), verdict in sorted(results.items(), key=lambda item: item[0][0]):
        if verdict.outcome != Outcome.passed:
            last_line = verdict.detail.strip().rpartition("\n")[2]
            cause = textwrap.shorten(last_line, 160, placeholder=" …").replace("|", "\\|")
            alike.setdefault((name, verdict.outcome, cause), []).append(dtype)
    yield from _heading(["entry", "dtypes", "outcome", "cause"])
    for (name, outcome, cause), dtypes in alike.items():
        yield _row([f"`{name}`", ", ".join(dtypes), outcome, cause])


def _passes(results: Results) -> Iterator[str]:
    passed: dict[str, list[str]] = {}
    for (name, dtype), verdict in results.items():
        if verdict.outcome == Outcome.passed:
            passed.setdefault(name, []).append(dtype)
    groups: dict[str, list[str]] = {}
    for name, dtypes in passed.items():
        groups.setdefault(", ".join(dtypes), []).append(name)
    for dtypes_text, names in sorted(groups.items(), key=lambda group: -len(group[1])):
        yield f"### In {dtypes_text}"
        yield textwrap.fill(_listed(names), 100, break_on_hyphens=False)


def _exclusions(entries: Sequence[str]) -> Iterator[str]:
    yield from _heading(["kind", "entries"])
    for reason in EXCLUDED:
        yield _row([reason, _listed(x for x in entries if reason_to_exclude(x) == reason)])


def _listed(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in sorted(names))


def _heading(titles: Sequence[str]) -> list[str]:
    return [_row(titles), _row(["---"] * len(titles))]


def _row(cells: Iterable[object]) -> str:
    return f"| {' | '.join(map(str, cells))} |"
