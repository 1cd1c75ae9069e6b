"""Time one file with dynamic sizes against a static compile of each size."""

import argparse
import json
import statistics
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from torch.export import Dim

import castiron
from benchmarks.markdown import table
from benchmarks.models import MODELS
from benchmarks.options import progress

_WARM_UP_CALLS = 3
_TURNS = 10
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
    parser = argparse.ArgumentParser("python -m benchmarks.dynamic", description=__doc__)
    parser.add_argument("--models", nargs="+", choices=RANGES, default=list(RANGES))
    parser.add_argument("--sizes", nargs="+", type=int, help="default: both bounds, and between")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--target", default="native", help="castiron's target (default: native)")
    parser.add_argument("--json", action="store_true", help="print JSON instead of Markdown")
    options = parser.parse_args()

    results = [row for name in options.models for row in _measure(name, options)]
    if options.json:
        print(json.dumps(results, indent=2))
        return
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
    print(table(["model", "size", "static ms", "dynamic ms", "slower by"], rows))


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
        static_ms, dynamic_ms = _medians([compiled(x), dynamic], x.numpy())
        rows.append({"model": name, "size": size, "static_ms": static_ms, "dynamic_ms": dynamic_ms})
    return rows


def _medians(programs: Sequence[Callable[..., Any]], x: np.ndarray) -> list[float]:
    """The programs take turns, so that a change in the machine's speed falls on both."""
    times: list[list[float]] = [[] for _ in programs]
    for _ in range(_TURNS):
        for program, taken in zip(programs, times, strict=True):
            for _ in range(_WARM_UP_CALLS):
                program(x)
            deadline = time.perf_counter() + _TURN_SECONDS
            while (start := time.perf_counter()) < deadline:
                program(x)
                taken.append(time.perf_counter() - start)
    return [1000 * statistics.median(taken) for taken in times]


if __name__ == "__main__":
    main()
