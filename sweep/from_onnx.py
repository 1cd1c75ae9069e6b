"""Compile the sweep's ONNX files, or time those programs against the ones from PyTorch."""

import argparse
import functools
import os
import statistics
import sys
from dataclasses import dataclass, replace

import castiron
from benchmarks.answers import Answers
from castiron._runtime.program import run_ports
from harness.cli import progress
from harness.machine import pick_cpus
from harness.markdown import number, table
from harness.process import ChildError, in_child, parallel_map
from harness.timing import cpu_seconds, medians, timed
from sweep.catalogue import ENTRIES, Entry
from sweep.records import IRON, ONNX, Check, Outcome, Peer, Record, folder_of

_PROGRAM = "from_onnx.iron"
_ALLOWED_SLOWDOWN = 1.05
_TURN_SECONDS, _LEAST_ROUNDS = 0.02, 4


@dataclass(frozen=True)
class FromOnnx(Record):
    outcome: str
    detail: str = ""
    compile_seconds: float | None = None
    """Of CPU time, with the check against ONNX Runtime."""
    seconds: float | None = None
    """The median of a call's."""
    slowdown: float | None = None
    """That time over the time of the program that was compiled from PyTorch."""


def main() -> int:
    parser = argparse.ArgumentParser(
        "python -m sweep.from_onnx",
        description=__doc__,
        epilog="It takes the files that `python -m sweep` has left.",
    )
    parser.add_argument("names", nargs="*", help="only models whose name contains one of these")
    parser.add_argument("--time", action="store_true", help="time the saved files, on one thread")
    parser.add_argument("--again", action="store_true", help="also redo those that have a result")
    parser.add_argument("--seconds", type=float, default=1.5, help="how long to time each model")
    options = parser.parse_args()
    chosen = [e for e in ENTRIES if any(name in e.title for name in options.names or [""])]
    if not (entries := list(filter(_has_files, chosen))):
        parser.error("no such model has an ONNX file yet; run `python -m sweep` first")

    passed = {x: r for x in entries if (r := FromOnnx.load(x)) and r.outcome == Outcome.PASSES}
    if options.time:
        for entry, record in passed.items():
            if options.again or not record.slowdown:
                _timed(entry, record, options.seconds).save(entry)
    else:
        parallel_map(_compile_apart, [x for x in entries if options.again or x not in passed])
    records = {entry.title: record for entry in entries if (record := FromOnnx.load(entry))}
    print(_report(records))
    return any(record.outcome != Outcome.PASSES for record in records.values())


def _has_files(entry: Entry) -> bool:
    check, peer = Check.load(entry), Peer.load(entry)
    return bool(check and check.outcome == Outcome.PASSES and peer and not peer.failure)


def _compile_apart(entry: Entry) -> None:
    import castiron._driver.pipeline
    import castiron._frontends.onnx.capture  # noqa: F401  # once, for all children

    try:
        record = in_child(_compiled, entry, fork=True, log=folder_of(entry) / "from_onnx.log")
    except ChildError as error:
        record = FromOnnx(Outcome.CRASHED, str(error))
    record.save(entry)
    progress(f"{entry.title}: {record.outcome}. {record.detail}".rstrip())


def _compiled(entry: Entry) -> FromOnnx:
    """With no example. The saved answers are PyTorch's, so they check the whole way."""
    folder = folder_of(entry)
    try:
        seconds, program = timed(lambda: castiron.compile(folder / ONNX), cpu_seconds)
    except castiron.CompileError as error:
        return FromOnnx(Outcome.REFUSED, str(error))
    except castiron.VerifyError as error:
        return FromOnnx(Outcome.WRONG, str(error))
    answers = Answers.load(folder)
    results = program(*answers.inputs)  # the file may name one output twice
    same, error = answers.check(list(results) if isinstance(results, tuple) else [results])
    if not same:
        return FromOnnx(Outcome.WRONG, f"its error against PyTorch is {error:.0e}")
    program.save(folder / _PROGRAM)
    return FromOnnx(Outcome.PASSES, compile_seconds=seconds)


def _timed(entry: Entry, record: FromOnnx, seconds: float) -> FromOnnx:
    os.sched_setaffinity(0, pick_cpus(1))
    folder = folder_of(entry)
    inputs = Answers.load(folder).inputs
    programs = (castiron.load(folder / name, threads=1) for name in (_PROGRAM, IRON))
    calls = [functools.partial(run_ports, program, inputs) for program in programs]
    ours, theirs = medians(calls, _TURN_SECONDS, _LEAST_ROUNDS, seconds)
    return replace(record, seconds=ours, slowdown=ours / theirs)


def _report(records: dict[str, FromOnnx]) -> str:
    rows = [
        [
            title,
            x.outcome,
            number(x.compile_seconds, ".1f"),
            number(x.seconds, ".2f", 1e-3),
            number(x.slowdown, ".3f"),
        ]
        for title, x in records.items()
    ]
    passing = sum(x.outcome == Outcome.PASSES for x in records.values())
    summary = f"{passing} of {len(records)} pass."
    if ratios := [x.slowdown for x in records.values() if x.slowdown]:
        summary += (
            f" {sum(x <= _ALLOWED_SLOWDOWN for x in ratios)} of the {len(ratios)} that were timed "
            f"are within 5% of their speed from PyTorch. The ratio's geometric mean is "
            f"{statistics.geometric_mean(ratios):.3f}, and its greatest {max(ratios):.3f}."
        )
    header = ["model", "outcome", "compile, s", "call, ms", "time over PyTorch's file's"]
    return f"{table(header, rows)}\n\n{summary}"


if __name__ == "__main__":
    sys.exit(main())
