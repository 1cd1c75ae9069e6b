"""Compile a small seeded model of each causal architecture in transformers that has no result yet,
and compare the tokens that it generates."""

import argparse
import sys
from collections import Counter
from pathlib import Path

import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from harness import cache
from harness.cli import progress
from harness.process import ChildError, Worker
from sweep.causal.check import Result, check
from sweep.causal.report import page
from sweep.preload import preload
from sweep.records import Outcome

_PAGE = Path(__file__).parents[2] / "docs" / "architectures.md"
_KINDS = sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m sweep.causal", description=__doc__)
    parser.add_argument("kinds", nargs="*", help="only these model types, such as qwen3_moe")
    what = parser.add_mutually_exclusive_group()
    what.add_argument("--failed", action="store_true", help="also redo those that did not pass")
    what.add_argument("--again", action="store_true", help="also redo those that have a result")
    parser.add_argument("--timeout", type=float, default=600, help="seconds allowed for a model")
    parser.add_argument("--page", type=Path, default=_PAGE, help="where the report goes")
    options = parser.parse_args()
    if unknown := [kind for kind in options.kinds if kind not in _KINDS]:
        parser.error(f"transformers has no causal model of the type {unknown[0]!r}")

    def is_due(kind: str) -> bool:
        found = _result(kind)
        return not found or options.again or (options.failed and found.outcome != Outcome.PASSES)

    chosen = options.kinds or _KINDS
    _check(list(filter(is_due, chosen)), options.timeout)
    results = {kind: _result(kind) for kind in _KINDS}
    outcomes = {kind: x.outcome if x else "not run" for kind, x in results.items()}
    print(", ".join(f"{name}: {n}" for name, n in Counter(outcomes.values()).most_common()))
    print(f"Results and logs are in {_folder()}")
    if not options.kinds:
        options.page.write_text(page(results), encoding="utf-8")
        print(f"The report is {options.page}")
    return int(any(outcomes[kind] in (Outcome.WRONG, Outcome.CRASHED) for kind in chosen))


def _folder() -> Path:
    return cache.root("sweep") / f"causal-{transformers.__version__}"


def _result(kind: str) -> Result | None:
    return cache.load_record(Result, _folder() / f"{kind}.json")


def _check(pending: list[str], timeout: float) -> None:
    """One process serves them all, since imports take as long as a model does, until it is lost."""
    _folder().mkdir(parents=True, exist_ok=True)
    if pending:
        preload(["transformers"])
    while pending:
        with Worker(fork=True, log=_folder() / "log.txt") as worker:
            while pending and not worker.has_failed:
                try:
                    found = worker.call(check, kind := pending.pop(0), timeout=timeout)
                except ChildError as failure:
                    found = Result(Outcome.CRASHED, str(failure))
                cache.save_record(found, _folder() / f"{kind}.json")
                cause = " ".join(found.cause.split())
                progress(f"{kind}: {found.outcome} in {found.seconds:.0f} s. {cause}")


if __name__ == "__main__":
    sys.exit(main())
