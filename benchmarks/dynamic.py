"""Time one file with dynamic sizes against a static compile of each size."""

import argparse
import tempfile
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from torch.export import Dim

import castiron
from benchmarks.models import MODELS
from benchmarks.options import common_parser
from harness.cli import progress, publish
from harness.markdown import table
from harness.timing import medians

_ROUNDS = 10
_TURN_SECONDS = 0.2


@dataclass(frozen=True)
class Range:
    dims: dict[int, Any]
    sizes: tuple[int, ...]
    """Each is given to every dynamic dimension."""


RANGES = {
    "yolov8n": Range(
        {2: 32 * Dim("height", min=10, max=20), 3: 32 * Dim("width", min=10, max=20)},
        (320, 480, 640),
    ),
    "distilbert": Range({1: Dim("tokens", min=16, max=512)}, (16, 50, 128, 512)),
}


def main() -> None:
    parser = common_parser("benchmarks.dynamic", __doc__, RANGES, list(RANGES))
    parser.add_argument("--sizes", nargs="+", type=int, help="default: both bounds, and between")
    parser.add_argument("--threads", type=int, default=2)
    options = parser.parse_args()

    results = [row for name in options.models for row in _measure(name, options)]
    rows = [
        [
            row["model"],
            str(row["size"]),
            f"{row['static_ms']:.2f}",
            f"{row['dynamic_ms']:.2f}",
            f"{row['dynamic_ms'] / row['static_ms'] - 1:+.0%}",
        ]
        for row in results
    ]
    header = ["model", "size", "static ms", "dynamic ms", "slower by"]
    publish(options, [table(header, rows)], results)


def _measure(name: str, options: argparse.Namespace) -> list[dict[str, Any]]:
    """Every program is checked against PyTorch as it is compiled."""
    reference, span = MODELS[name], RANGES[name]
    model = reference.build()

    def compiled(x: Any, dims: Any = None) -> castiron.Program:
        program = castiron.compile(
            model, (x,), dynamic_shapes=dims, outputs=reference.outputs, target=options.target
        )
        with tempfile.TemporaryDirectory() as folder:
            program.save(Path(folder, "model.iron"))
            return castiron.load(Path(folder, "model.iron"), options.threads)

    progress(f"{name}: compiling with dynamic sizes")
    dynamic = compiled(*reference.inputs(), (span.dims,))
    rows = []
    for size in options.sizes or span.sizes:
        progress(f"{name}: compiling and timing at {size}")
        shape = [size if axis in span.dims else n for axis, n in enumerate((1, *reference.shape))]
        x = reference.draw(tuple(shape), 0)
        calls = [partial(program, x.numpy()) for program in (compiled(x), dynamic)]
        static_ms, dynamic_ms = (1e3 * each for each in medians(calls, _TURN_SECONDS, _ROUNDS))
        rows.append({"model": name, "size": size, "static_ms": static_ms, "dynamic_ms": dynamic_ms})
    return rows


if __name__ == "__main__":
    main()
