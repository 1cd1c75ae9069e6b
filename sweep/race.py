"""Time castiron against every peer on architectures drawn by seed, and check their answers."""

import argparse
import sys
from collections.abc import Iterator

from benchmarks.answers import Answers
from benchmarks.candidates import describe, environment, measure_row
from benchmarks.comparison import Candidate, Outcome
from benchmarks.engines import ENGINES, MNN, ONNX, OURS, PNNX, PTE
from benchmarks.engines.castiron import load_flat
from benchmarks.options import add_engine_options, add_timing_options, common_parser
from benchmarks.report import Report, Row
from harness.cli import publish
from harness.machine import version
from harness.process import Workers
from sweep import files
from sweep.catalogue import DRAWN, ENTRIES, HELD_OUT, Entry
from sweep.files import Job
from sweep.records import IRON, folder_of

_BY_NAME = {entry.name: entry for entry in ENTRIES}
_FORMATS = {"executorch": PTE, "onnxruntime": ONNX, "openvino": ONNX, "ncnn": PNNX, "mnn": MNN}


def main() -> int:
    options = _parse_options()
    entries = HELD_OUT if options.held_out else [_BY_NAME[name] for name in options.models]
    compilations = files.compilations(entries, options.target, options.reuse)
    formats = {_FORMATS[engine] for engine in options.engines if engine != OURS}
    jobs = [files.answers(entry) for entry in entries]
    if OURS in options.engines:
        jobs += compilations.values()
    if any(ONNX in (form, form.source) for form in formats):
        jobs += map(files.onnx_export, entries)
    files.make(jobs)
    files.make([files.conversion(x, form) for form in formats - {ONNX} for x in entries])

    with Workers() as workers:
        rows = [row for x in entries for row in _measure(x, compilations[x], options, workers)]
    report = Report(describe(options.target, options.engines), rows)
    summary = ["### The fastest peers", report.summary()] if OURS in options.engines else []
    publish(options, report.to_markdown() + summary, report.to_record())
    return any(o.failure for row in rows for o in row.outcomes if o.engine == OURS)


def _parse_options() -> argparse.Namespace:
    parser = common_parser("sweep.race", __doc__, _BY_NAME, [entry.name for entry in DRAWN])
    parser.add_argument("--held-out", action="store_true", help="the twenty, in place of --models")
    add_engine_options(parser, ENGINES)
    add_timing_options(parser, seconds=2)
    options = parser.parse_args()
    options.engines = options.engines or list(ENGINES)
    formats = [_FORMATS[engine] for engine in options.engines if engine != OURS]
    needed = [*options.engines, *(name for form in formats for name in form.packages)]
    if missing := [name for name in needed if not version(name)]:
        parser.error(f"{missing[0]} is not installed. Run: scripts/install compile,bench,sweep")
    return options


def _measure(
    entry: Entry, compilation: Job, options: argparse.Namespace, workers: Workers
) -> Iterator[Row]:
    if failure := files.answers(entry).failure:
        sys.exit(f"{entry.title} cannot be run in PyTorch: {failure}")
    answers = Answers.load(files.answers(entry).folder)
    entries = list(candidates_for(entry, options.engines, options.target, compilation))
    for threads in options.threads:
        yield measure_row(entry.name, entries, answers, threads, options.seconds, workers)


def candidates_for(
    entry: Entry, engines: list[str], target: str, compilation: Job
) -> Iterator[Candidate | Outcome]:
    """Yield a candidate for each engine, or the reason why there is none."""
    for engine in engines:
        form = _FORMATS.get(engine)
        route, file = (form.name, form.file) if form else ("iron", IRON)
        if form is ONNX:
            # Even a file on which ONNX Runtime failed is tried, since OpenVINO may do better.
            folder = folder_of(entry)
            failure = None if (folder / file).exists() else "its export fails"
        else:
            job = files.conversion(entry, form) if form else compilation
            folder, failure = job.folder, job.failure
        if failure == files.OUT_OF_TIME:
            yield Outcome(engine, route, failure="out of time", detail=failure)
        elif failure:
            verb = "convert" if form else "compile"
            yield Outcome(engine, route, failure=f"fails to {verb}", detail=failure)
        else:
            load = ENGINES[engine].load if form else load_flat
            yield Candidate(engine, route, load, folder / file, environment(engine, target))


if __name__ == "__main__":
    sys.exit(main())
