"""Time, speed and share for each layer and module, as plain values that JSON can hold."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import Any

import numpy as np

from castiron._cli.reports.times import Times
from castiron._format.bundle import Layer
from castiron._format.step_map import Shapes
from castiron._runtime.opened import OpenedMethod

Report = dict[str, Any]


def summarise(opened: OpenedMethod, times: Times) -> Report:
    """A layer's time is its median. Those of modules, and of the whole, are sums of them."""
    layers = opened.routine.layers
    medians = np.median(times.nanoseconds, axis=0)
    total = float(medians.sum())

    def cost(steps: Sequence[int]) -> Report:
        nanoseconds = float(medians[list(steps)].sum())
        flops = sum(layers[step].flops for step in steps if medians[step])
        has_speed = flops and times.at_largest_sizes
        return {
            "ms": nanoseconds / 1e6,
            "share": nanoseconds / total if total else 0.0,
            "gflops": flops / nanoseconds if has_speed else None,
        }

    step_map = opened.step_map()
    shapes = step_map.shapes if step_map and step_map.shapes else [Shapes()] * len(layers)
    whole = cost(range(len(layers)))
    return {
        "method": opened.method.name,
        "target": opened.build.target,
        "threads": times.threads,
        "runs": len(times.nanoseconds),
        "at_largest_sizes": times.at_largest_sizes,
        "ms": whole["ms"],
        "gflops": whole["gflops"],
        "layers": [
            {"step": n, **asdict(layer), **shapes[n]._asdict(), **cost([n])}
            for n, layer in enumerate(layers)
        ],
        "modules": [
            {"module": module, "steps": steps, **cost(steps)}
            for module, steps in _steps_by_module(layers).items()
        ],
    }


def enclosing(module: str) -> Iterator[str]:
    """For `a.b.c`: `a`, `a.b` and `a.b.c`."""
    parts = module.split(".") if module else []
    return (".".join(parts[: depth + 1]) for depth in range(len(parts)))


def _steps_by_module(layers: Sequence[Layer]) -> dict[str, list[int]]:
    """Each module is followed by those inside it, in the order in which they first run."""
    steps = defaultdict(list)
    for step, layer in enumerate(layers):
        for module in enclosing(layer.module):
            steps[module].append(step)
    order = sorted(steps, key=lambda module: [steps[outer][0] for outer in enclosing(module)])
    return {module: steps[module] for module in order}
