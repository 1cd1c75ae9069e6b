"""Writes a run's results as Markdown."""

import textwrap
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

import torch

from conformance.exclusions import EXCLUDED, reason_to_exclude
from conformance.samples import MOST_SAMPLES
from conformance.verdicts import Outcome, Verdict
from harness.markdown import paragraph, table

DTYPES = ("float32", "int64", "bool")

Results = Mapping[tuple[str, str], Verdict]  # by entry and dtype


def page(results: Results, entries: Iterable[str]) -> str:
    template = Path(__file__).with_name("operators.template.md").read_text()
    return template.format(
        torch=torch.__version__.partition("+")[0],
        most_samples=MOST_SAMPLES,
        totals=totals(results),
        failures=_failures(results),
        passes="\n\n".join(_passes(results)),
        exclusions=_exclusions(list(entries)),
    )


def totals(results: Results) -> str:
    rows = []
    for dtype in dict.fromkeys(dtype for _, dtype in results):
        counts = Counter(v.outcome for (_, own), v in results.items() if own == dtype)
        exported = counts.total() - counts[Outcome.unexported] - counts[Outcome.unsampled]
        share = f"{counts[Outcome.passed] / max(exported, 1):.1%}"
        rows.append([dtype, counts.total(), *(counts[outcome] for outcome in Outcome), share])
    return table(["dtype", "entries", *Outcome, "passed, of those that export"], rows)


def _failures(results: Results) -> str:
    alike: dict[tuple[str, str, str], list[str]] = {}
    for (name, dtype), verdict in sorted(results.items(), key=lambda item: item[0][0]):
        if verdict.outcome != Outcome.passed:
            last_line = verdict.detail.strip().rpartition("\n")[2]
            cause = textwrap.shorten(last_line, 160, placeholder=" …")
            alike.setdefault((name, verdict.outcome, cause), []).append(dtype)
    rows = [[f"`{name}`", ", ".join(dtypes), *why] for (name, *why), dtypes in alike.items()]
    return table(["entry", "dtypes", "outcome", "cause"], rows)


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
        yield paragraph(_listed(names))


def _exclusions(entries: Sequence[str]) -> str:
    rows = [[why, _listed(x for x in entries if reason_to_exclude(x) == why)] for why in EXCLUDED]
    return table(["kind", "entries"], rows)


def _listed(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in sorted(names))
