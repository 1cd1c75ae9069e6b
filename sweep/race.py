"""Time castiron against every peer on the thirty drawn architectures, and check their answers."""

import argparse
import sys
from collections.abc import Iterator

from benchmarks.answers import Answers
from benchmarks.candidates import describe, environment, measure_row
from benchmarks.comparison import Candidate, Outcome
from benchmarks.engines import ENGINES, ONNX, OURS, PNNX, PTE
from benchmarks.options import add_engine_options, add_timing_options, common_parser
from benchmarks.report import Report, Row
from harness.cli import publish
from harness.machine import version
from harness.process import Workers
from sweep import files
from sweep.catalogue import DRAWN, Entry
from sweep.files import Job
from sweep.records import IRON, Peer, folder_of

_BY_NAME = {entry.name: entry for entry in DRAWN}
_FORMATS = {"executorch": PTE, "onnxruntime": ONNX, "openvino": ONNX, "ncnn": PNNX}


def main() -> int:
    options = _parse_options()
    entries = [_BY_NAME[name] for name in options.models]
    needs_onnx = any(_FORMATS.get(engine) is ONNX for engine in options.engines)
    if needs_onnx and (unswept := [e.title for e in entries if not Peer.load(e)]):
        sys.exit(f"The sweep makes the ONNX files. First run: python -m sweep {' '.join(unswept)}")

    compilations = files.compilations(entries, options.target, options.reuse)
    jobs = [files.answers(entry) for entry in entries]
    if OURS in options.engines:
        jobs += compilations.values()
    if not options.no_convert:
        own_formats = [_FORMATS[x] for x in options.engines if _FORMATS.get(x, ONNX) is not ONNX]
        jobs += (files.conversion(entry, form) for form in own_formats for entry in entries)
    files.make(jobs)

    with Workers() as workers:
        rows = [row for x in entries for row in _measure(x, compilations[x], options, workers)]
    report = Report(describe(options.target, options.engines), rows)
    publish(options, report.to_markdown(), report.to_record())
    return any(o.failure for row in rows for o in row.outcomes if o.engine == OURS)


def _parse_options() -> argparse.Namespace:
    parser = common_parser("sweep.race", __doc__, _BY_NAME, list(_BY_NAME))
    add_engine_options(parser, ENGINES)
    add_timing_options(parser, seconds=2)
    parser.add_argument(
        "--no-convert", action="store_true", help="report peers that have no file as not measured"
    )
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
        elif not folder.exists():
            yield Outcome(engine, route, failure="not measured", detail="not converted")
        else:
            load = ENGINES[engine].load
            yield Candidate(engine, route, load, folder / file, environment(engine, target))


if __name__ == "__main__":
    sys.exit(main())
