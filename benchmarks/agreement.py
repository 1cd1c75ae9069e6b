"""Measure how well trained models, quantised by castiron and by its peers, agree with float32."""

import argparse
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from benchmarks import files, predictions, samples
from benchmarks.candidates import Setting, candidates_for, describe, engines_at
from benchmarks.comparison import Candidate
from benchmarks.engines import ENGINES, OURS
from benchmarks.options import add_engine_options, common_parser
from benchmarks.samples import Inputs
from castiron._reference.answers import decibels
from harness.cli import progress, publish
from harness.markdown import table
from harness.process import ChildError

_TASKS = {
    "resnet50": ("int8", samples.photographs),
    samples.SENTIMENT: ("int8-dynamic", samples.sentences),
}


@dataclass(frozen=True)
class Score:
    engine: str
    route: str
    same_class: int | None = None
    """The number of items whose largest logit is float32's."""
    decibels: float | None = None
    failure: str | None = None


@dataclass(frozen=True)
class Evaluation:
    model: str
    scheme: str
    items: int
    scores: list[Score]

    def to_markdown(self) -> str:
        body = [
            [f"{ENGINES[score.engine].title} from {score.route}", *self._cells(score)]
            for score in self.scores
        ]
        header = [f"{self.model}, {self.scheme}", "same top class", "logits' signal to noise"]
        return table(header, body)

    def _cells(self, score: Score) -> list[str]:
        if score.failure:
            return [score.failure, ""]
        return [f"{score.same_class} of {self.items}", f"{score.decibels:.1f} dB"]


def main() -> int:
    options = _parse_options()
    try:
        items = {model: _TASKS[model][1](options.items) for model in options.models}
        runs = [_evaluate(model, inputs, options) for model, inputs in items.items()]
    except (FileNotFoundError, ChildError) as error:
        sys.exit(str(error))
    engines = options.engines or engines_at("int8")
    setup = describe(options.target, engines, *(run.scheme for run in runs))
    publish(options, [setup, *map(Evaluation.to_markdown, runs)], vars(setup) | {"trials": runs})
    return any(s.failure for run in runs for s in run.scores if s.engine == OURS)


def score(engine: str, route: str, got: np.ndarray, want: np.ndarray) -> Score:
    """Compare logits, which have a row for each item."""
    if got.shape != want.shape or not np.isfinite(got).all():
        return Score(engine, route, failure="wrong result")
    same_class = int((got.argmax(axis=1) == want.argmax(axis=1)).sum())
    return Score(engine, route, same_class, decibels(got, want))


def _parse_options() -> argparse.Namespace:
    parser = common_parser("benchmarks.agreement", __doc__, list(_TASKS), list(_TASKS))
    add_engine_options(parser, engines_at("int8"))
    parser.add_argument(
        "--items", type=int, default=200, metavar="N", help="most inputs to test on (default: 200)"
    )
    options = parser.parse_args()
    if options.items < 1:
        parser.error("--items must be at least 1")
    return options


def _evaluate(model: str, inputs: list[Inputs], options: argparse.Namespace) -> Evaluation:
    scheme = _TASKS[model][0]
    progress(f"{model}: PyTorch's logits")
    want = files.float_logits(model, inputs)
    setting = Setting(options.target, scheme, options.reuse)
    scores = [
        found
        for engine in engines_at(scheme)
        if not options.engines or engine in options.engines
        for found in _score_routes(model, engine, setting, inputs, want)
    ]
    return Evaluation(model, scheme, len(inputs), scores)


def _score_routes(
    model: str, engine: str, setting: Setting, inputs: list[Inputs], want: np.ndarray
) -> Iterator[Score]:
    with tempfile.TemporaryDirectory() as folder:
        for entry in candidates_for(model, engine, setting, Path(folder)):
            if not isinstance(entry, Candidate):
                yield Score(engine, entry.route, failure=f"{entry.failure} (`{entry.detail}`)")
                continue
            try:
                if engine == OURS:
                    got = predictions.logits(entry, inputs)
                else:
                    got = files.peer_logits(model, entry, inputs)
                yield score(engine, entry.route, got, want)
            except ChildError as error:
                yield Score(engine, entry.route, failure=f"fails to run (`{error}`)")


if __name__ == "__main__":
    sys.exit(main())
