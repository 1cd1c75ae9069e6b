"""Turns the records into the page of models in the docs."""

import statistics
import textwrap
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from castiron._backends.cpu import targets
from castiron._reference.answers import CONDITIONING_FACTOR, TOLERANCE
from harness import machine
from harness.markdown import listing, number, paragraph, table
from sweep import timing
from sweep.catalogue import Entry
from sweep.records import Check, Outcome, Peer, Timing

_UNCOUNTED = (Outcome.EXPORT_FAILS, Outcome.NOT_BUILT)

_COMMANDS = """\
```sh
# Not run in CI: it is a long benchmark.
scripts/install compile,sweep
.venv/bin/python -m sweep               # compile and check each model that has no result yet
.venv/bin/python -m sweep --time        # time the saved files; needs an idle machine
.venv/bin/python -m sweep --failed      # redo those that did not pass
.venv/bin/python -m sweep --stale       # redo those that an older castiron compiled
.venv/bin/python -m sweep --again yolo  # redo those whose name contains "yolo"
```

`python -m sweep.race` [times some of them](performance.md#twenty-held-out-architectures) against
other engines."""

_METHOD = f"""\
- **The list** is `sweep/catalogue.py`, fixed before the first run. Each model is the smallest
  variant of its family or one of them, unchanged, in float32 at batch 1, with all its outputs.
  The transformers have `use_cache=False`, and those that read text take a padding mask.
  Detectors take 300 by 400 images. Those named by their class are built from the settings in
  `sweep/configured.py`.
- **Weights** are trained where the table says so, and come from the Hugging Face Hub. The others
  are seeded, with batch-norm statistics taken from data and no scale or head left at zero. Inputs
  are synthetic.
- **A pass** needs eager PyTorch's answers on the example, and from the saved file on a second
  input that the compiler never saw. The limit is an error of {TOLERANCE:.0e} or, for an
  ill-conditioned output, {CONDITIONING_FACTOR} times PyTorch's own error against float64.
- **Other outcomes.** `refused` is a `CompileError` that says what cannot be compiled. `crashed` is
  any other exception, a signal or a hang. `export fails` means that `torch.export` alone fails.
  `not built` means that the model's library could not make it.
- **Error** is the largest among the outputs, on the second input. **Contrast** is the error that
  the example's answer would have there, and shows how far the answer depends on the input.
- **Compile** is CPU seconds, with `torch.export` and the check of the example. The cache of
  compiled objects may be warm.
- **Speed-up** is ONNX Runtime's median over castiron's. Both run on one thread of the same core,
  NumPy in to NumPy out, taking turns for at least {timing.SECONDS:g} s and {timing.MIN_ROUNDS}
  rounds. That is enough to find slow paths, and not to rank close results.
- **ONNX files** come from PyTorch's TorchScript exporter, or from the `torch.export` one where
  that fails. ONNX Runtime has all its general optimisations on, and must pass the same check on
  the second input to be timed.
- **Files** are kept in `castiron-sweep` in the user's cache folder, with a log and a profile by
  step for each model. Results are not redone when the compiler changes: use `--again`."""


@dataclass(frozen=True)
class _Row:
    entry: Entry
    check: Check
    peer: Peer | None
    timing: Timing | None


def page(entries: Sequence[Entry]) -> str:
    """Return the page for those of `entries` that have a result."""
    rows = [
        _Row(entry, check, Peer.load(entry), Timing.load(entry))
        for entry in entries
        if (check := Check.load(entry))
    ]
    libraries = list(dict.fromkeys(row.entry.library for row in rows))
    packages = ["castiron", "torch", *libraries, "onnxruntime"]
    parts = [
        "# Models",
        paragraph(f"{_headline(rows)} `python -m sweep` writes this page."),
        _summary(rows, libraries),
        paragraph(machine.describe(targets.native().name, packages)),
        *_failures(rows),
        "## Commands",
        _COMMANDS,
        "## Method",
        _METHOD,
    ]
    for library in libraries:
        parts += [f"## {library}", _models([row for row in rows if row.entry.library == library])]
    return "\n\n".join(parts) + "\n"


def _headline(rows: list[_Row]) -> str:
    counts = Counter(row.check.outcome for row in rows)
    exported = len(rows) - sum(counts[outcome] for outcome in _UNCOUNTED)
    passes = counts[Outcome.PASSES]
    text = (
        f"Of {len(rows)} public architectures, {exported} can be traced. Of those, "
        f"{passes} ({passes / max(exported, 1):.0%}) compile and give PyTorch's answers, "
        f"and {counts[Outcome.WRONG] or 'none'} give a wrong answer."
    )
    if ratios := _speed_ups(rows):
        text += (
            f" On one thread, castiron is faster than ONNX Runtime on {sum(r > 1 for r in ratios)}"
            f" of the {len(ratios)} timed on both. The speed-up's geometric mean is"
            f" {statistics.geometric_mean(ratios):.2f}, and it runs from {min(ratios):.2f} to"
            f" {max(ratios):.2f}."
        )
    return text


def _summary(rows: list[_Row], libraries: list[str]) -> str:
    def cells(title: str, some: list[_Row]) -> list[str]:
        counts, ratios = Counter(row.check.outcome for row in some), _speed_ups(some)
        mean = f"{statistics.geometric_mean(ratios):.2f}" if ratios else ""
        return [title, str(len(some)), *(str(counts[outcome]) for outcome in Outcome), mean]

    lines = [cells(name, [row for row in rows if row.entry.library == name]) for name in libraries]
    return table(["library", "models", *Outcome, "speed-up"], [*lines, cells("all", rows)])


def _failures(rows: list[_Row]) -> list[str]:
    items = [
        f"**{row.entry.title}**, {row.check.outcome}: {_reason(row.check.detail)}"
        for row in rows
        if row.check.outcome != Outcome.PASSES
    ]
    return listing("## Models that do not pass", items)


def _reason(message: str) -> str:
    """Deeply indented lines of a message give places, which for a refusal are many."""
    lines = [line for line in message.splitlines() if not line.startswith("    ")]
    return textwrap.shorten(" ".join(lines), 400)


def _models(rows: list[_Row]) -> str:
    header = ["model", "input", "weights", "outcome", "error", "contrast", "compile, s"]
    return table([*header, "castiron, ms", "ONNX Runtime, ms", "speed-up"], list(map(_cells, rows)))


def _cells(row: _Row) -> list[str]:
    check, found = row.check, row.timing
    peer_failure = row.peer.failure if row.peer else ""
    return [
        row.entry.name,
        check.shape,
        "trained" if row.entry.trained else "seeded",
        check.outcome,
        number(check.error, ".0e"),
        number(check.contrast, ".2g"),
        number(check.compile_seconds, ".1f"),
        number(found and found.castiron, ".2f", 1e-3),
        peer_failure or number(found and found.onnxruntime, ".2f", 1e-3),
        number(found and found.speed_up, ".2f"),
    ]


def _speed_ups(rows: list[_Row]) -> list[float]:
    return [row.timing.speed_up for row in rows if row.timing and row.timing.speed_up]
