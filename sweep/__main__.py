"""Compile and check each architecture that has no result yet, or time those that pass."""

import argparse
import sys
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

from harness import cache
from harness.cli import progress
from harness.process import ChildError, in_child, parallel_map
from sweep import timing
from sweep.catalogue import ENTRIES, Entry
from sweep.records import LOG, Check, Outcome, Timing, folder_of, root

_PAGE = Path(__file__).parent.parent / "docs" / "models.md"
_FAULTS = (Outcome.WRONG, Outcome.CRASHED)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m sweep", description=__doc__)
    parser.add_argument("names", nargs="*", help="only models whose name contains one of these")
    what = parser.add_mutually_exclusive_group()
    what.add_argument("--failed", action="store_true", help="also redo those that did not pass")
    what.add_argument("--again", action="store_true", help="also redo those that have a result")
    what.add_argument("--stale", action="store_true", help="also redo those of an older castiron")
    what.add_argument("--time", action="store_true", help="time the saved files, compiling nothing")
    parser.add_argument("--timeout", type=float, default=900, help="seconds allowed for a model")
    parser.add_argument("--page", type=Path, default=_PAGE, help="where the report goes")
    options = parser.parse_args()
    for name in options.names:
        if not any(name in entry.title for entry in ENTRIES):
            parser.error(f"no model's name contains {name!r}; sweep/catalogue.py lists them")
    chosen = [e for e in ENTRIES if any(name in e.title for name in options.names or [""])]

    timed = True
    if options.time:
        timed = _time([e for e in chosen if _outcome(e) == Outcome.PASSES], options.timeout)
    elif options.again:
        _check(chosen, options.timeout)
    elif options.stale:
        source = cache.source_digest()
        _check(
            [e for e in chosen if not (x := Check.load(e)) or x.source != source], options.timeout
        )
    elif options.failed:
        _check([e for e in chosen if _outcome(e) != Outcome.PASSES], options.timeout)
    else:
        _check([e for e in chosen if _outcome(e) is None], options.timeout)

    counts = Counter(_outcome(entry) or "not run" for entry in ENTRIES)
    print(", ".join(f"{outcome}: {count}" for outcome, count in counts.most_common()))
    print(f"Files, logs and profiles are in {root()}")
    if "not run" not in counts:
        from sweep.report import page

        options.page.write_text(page(ENTRIES), encoding="utf-8")
        print(f"The report is {options.page}")
    return int(not timed or any(_outcome(entry) in _FAULTS for entry in chosen))


def _outcome(entry: Entry) -> str | None:
    check = Check.load(entry)
    return check.outcome if check else None


def _check(entries: list[Entry], timeout: float) -> None:
    if not entries:
        return
    from sweep.preload import preload

    preload(entry.library for entry in entries)
    parallel_map(partial(_check_apart, timeout, cache.source_digest()), entries)


def _check_apart(timeout: float, source: str, entry: Entry) -> None:
    log = folder_of(entry) / LOG
    log.parent.mkdir(parents=True, exist_ok=True)
    log.write_text("")
    Check.forget(entry)
    Timing.forget(entry)
    failure = _run_isolated(_check_one, entry, timeout)
    check = Check.load(entry) or Check(Outcome.CRASHED, failure or "")
    replace(check, source=source).save(entry)
    progress(f"{entry.title}: {check.outcome}. {check.detail or failure or ''}".rstrip())


def _check_one(entry: Entry) -> None:
    from sweep import correctness

    correctness.run(entry)


def _time(entries: list[Entry], timeout: float) -> bool:
    """Return whether all of them could be timed."""
    for entry in entries:
        Timing.forget(entry)
        failure = _run_isolated(timing.run, entry, timeout)
        if found := Timing.load(entry):
            ratio = f", speed-up {found.speed_up:.2f}" if found.speed_up else ""
            progress(f"{entry.title}: {found.castiron * 1e3:.2f} ms{ratio}")
        else:
            progress(f"{entry.title}: not timed. {failure}")
    return all(map(Timing.load, entries))


def _run_isolated(job: Callable[[Entry], None], entry: Entry, timeout: float) -> str | None:
    """Return what went wrong, if anything. A crash or a hang costs one row and not the sweep."""
    try:
        return in_child(job, entry, timeout=timeout, fork=True, log=folder_of(entry) / LOG)
    except ChildError as error:
        return str(error)


if __name__ == "__main__":
    sys.exit(main())
