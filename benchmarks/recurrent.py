"""Time LSTM and GRU layers against ONNX Runtime's own operators for them."""

import argparse
import inspect
import statistics
import sys
import warnings
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.answers import Answers, LowPrecisionAnswers
from benchmarks.comparison import Candidate, compare, speed_up
from benchmarks.engines import ENGINES, OURS
from benchmarks.options import add_timing_options, common_parser
from harness import cache, machine
from harness.cli import progress, publish
from harness.markdown import table
from harness.process import Workers

_PEER = "onnxruntime"
_LENGTH = 100


@dataclass(frozen=True)
class Layers:
    """The input has as many features as the state."""

    kind: str
    layers: int
    bidirectional: bool
    hidden: int
    batch: int

    def build(self) -> tuple[Any, Any]:
        import torch

        torch.manual_seed(0)
        options = {"bidirectional": self.bidirectional, "batch_first": True}
        module = getattr(torch.nn, self.kind)(self.hidden, self.hidden, self.layers, **options)
        return module.eval(), torch.randn(self.batch, _LENGTH, self.hidden)


_KINDS = {"bilstm": ("LSTM", 2, True), "lstm": ("LSTM", 1, False), "gru": ("GRU", 1, False)}
MODELS = {
    f"{name}-{hidden}-{batch}": Layers(*kind, hidden, batch)
    for name, kind in _KINDS.items()
    for hidden in (64, 128, 256, 512)
    for batch in (1, 8)
}


def main() -> int:
    parser = common_parser("benchmarks.recurrent", __doc__, MODELS, list(MODELS))
    parser.add_argument("--quantize", choices=["int8-dynamic", "w8", "w4"], help="castiron's only")
    add_timing_options(parser, seconds=1)
    options = parser.parse_args()

    races = {name: _race(name, options) for name in options.models}
    results = []
    for threads in options.threads:
        with Workers() as workers:
            for name, race in races.items():
                outcomes = compare(*race, machine.pick_cpus(threads), options.seconds, workers)
                if failed := next((each for each in outcomes if each.failure), None):
                    sys.exit(f"{name}: {failed.engine}: {failed.failure} ({failed.detail})")
                times = {f"{each.engine}_ms": 1e3 * each.median for each in outcomes}
                results.append({"model": name, "threads": threads, **times})
                results[-1]["speed_up"] = speed_up(outcomes)

    header = ["model-hidden-batch", "threads", "castiron ms", "ONNX Runtime ms", "speed-up"]
    rows = [
        [f"{cell:.2f}" if isinstance(cell, float) else str(cell) for cell in row.values()]
        for row in results
    ]
    means = [
        f"On {count} thread{'s' * (count > 1)}, the geometric mean is "
        f"{statistics.geometric_mean(x['speed_up'] for x in results if x['threads'] == count):.2f}."
        for count in options.threads
    ]
    setup = machine.describe(options.target, [_PEER])
    publish(options, [setup, table(header, rows), " ".join(means)], results)
    return 0


def _race(name: str, options: argparse.Namespace) -> tuple[list[Candidate], Answers]:
    """The files are kept, so that a second run costs only the timing."""
    layers, settings = MODELS[name], {"target": options.target, "quantize": options.quantize}

    def folder(write: Any, *facts: object) -> Path:
        digest = cache.digest(inspect.getsource(Layers), machine.version("torch"), _LENGTH, *facts)
        return cache.fill(cache.root("benchmarks") / name / digest, partial(write, layers))

    progress(f"{name}: converting and compiling")
    peers = folder(_write_onnx_and_answers)
    ours = folder(
        partial(_compile, **settings), cache.source_digest(), machine.cpu_name(), settings
    )
    answers = Answers.load(peers)
    own = LowPrecisionAnswers(**vars(answers)) if options.quantize else None
    return [
        Candidate(OURS, "iron", ENGINES[OURS].load, ours / "model.iron", answers=own),
        Candidate(_PEER, "onnx", ENGINES[_PEER].load, peers / "model.onnx"),
    ], answers


def _write_onnx_and_answers(layers: Layers, folder: Path) -> None:
    """The older exporter writes one LSTM or GRU node for a layer without tracing its steps."""
    import torch

    from castiron._reference.torch_private import pytree

    module, x = layers.build()
    with torch.no_grad(), warnings.catch_warnings(action="ignore"):
        torch.onnx.export(module, (x,), str(folder / "model.onnx"), dynamo=False)
        outputs = [each.numpy() for each in pytree.tree_leaves(module(x))]
    Answers([x.numpy()], outputs, [0.0] * len(outputs)).save(folder)


def _compile(layers: Layers, folder: Path, **settings: Any) -> None:
    """The race checks its answers."""
    import castiron

    module, x = layers.build()
    castiron.compile(module, (x,), verify=False, **settings).save(folder / "model.iron")


if __name__ == "__main__":
    sys.exit(main())
