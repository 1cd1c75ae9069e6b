"""Time ExecuTorch with castiron as its backend against ExecuTorch with XNNPACK."""

import argparse
import sys
from dataclasses import replace
from functools import partial

from benchmarks import convert, files
from benchmarks.comparison import Candidate, Outcome, compare, speed_up
from benchmarks.engines import OURS, PTE, executorch, executorch_castiron
from benchmarks.options import add_timing_options, common_parser
from harness import machine
from harness.cli import progress, publish
from harness.markdown import table
from harness.process import ChildError, in_child


def main() -> int:
    parser = common_parser("benchmarks.delegate", __doc__, default_models=["yolov8n"])
    add_timing_options(parser, seconds=5)
    parser.add_argument("--reuse", action="store_true", help="keep to the last run's castiron code")
    options = parser.parse_args()

    rows = []
    for model in options.models:
        try:
            candidates, answers = _candidates(model, options), files.answers(model)
        except ChildError as error:
            sys.exit(f"{model} cannot be converted: {error}")
        for threads in options.threads:
            progress(f"{model}: timing with threads={threads}")
            outcomes = compare(candidates, answers, machine.pick_cpus(threads), options.seconds)
            results = {outcome.route: _result(outcome) for outcome in outcomes}
            rows.append(
                {"model": model, "threads": threads, **results, "speed-up": speed_up(outcomes)}
            )
    cells = [[f"{x:.2f}" if isinstance(x, float) else x for x in row.values()] for row in rows]
    publish(options, [table(rows[0], cells)], rows)
    return any(isinstance(row["castiron ms"], str) for row in rows)


def _candidates(model: str, options: argparse.Namespace) -> list[Candidate]:
    folder = files.root() / model / f"delegate-{options.target}"
    if not (options.reuse and (folder / PTE.file).exists()):
        progress(f"{model}: lowering to castiron")
        folder.mkdir(parents=True, exist_ok=True)
        lower = partial(executorch_castiron.convert, target=options.target)
        in_child(convert.write_peer, model, replace(PTE, convert=lower), folder)
    return [
        Candidate("executorch", "XNNPACK ms", executorch.load, files.peer_file(model, PTE)),
        Candidate(OURS, "castiron ms", executorch_castiron.load, folder / PTE.file),
    ]


def _result(outcome: Outcome) -> float | str:
    return f"{outcome.failure}: {outcome.detail}" if outcome.failure else outcome.median * 1e3


if __name__ == "__main__":
    sys.exit(main())
