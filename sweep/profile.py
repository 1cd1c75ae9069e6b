"""Writes where a compiled model's time goes, by kind of step and step by step."""

from collections import defaultdict
from pathlib import Path

import numpy as np

import castiron
from castiron._runtime.program import describe, time_steps
from harness.markdown import table

_CALLS = 3


def write_profile(model: Path, inputs: list[np.ndarray], path: Path) -> None:
    program = castiron.load(model, threads=1)
    # The fastest of a few calls leaves out cold caches and the machine's other work.
    times = np.min([time_steps(program, inputs) for _ in range(_CALLS)], axis=0)
    layers = describe(program).routines[0].layers

    def cells(steps: list[int]) -> list[str]:
        seconds, flops = times[steps].sum(), sum(layers[step].flops for step in steps)
        rate = f"{flops / seconds / 1e9:.0f}" if flops and seconds else ""
        return [f"{seconds * 1e3:.3f}", f"{seconds / times.sum():.1%}", rate]

    kinds = defaultdict(list)
    step_rows = []
    for step, layer in enumerate(layers):
        kind = f"{layer.kernel}: {' '.join(layer.operators)}"
        kinds[kind].append(step)
        step_rows.append([kind, str(step), *cells([step]), layer.module, layer.source])
    slowest_first = sorted(kinds.items(), key=lambda item: -times[item[1]].sum())
    kind_rows = [[kind, str(len(steps)), *cells(steps)] for kind, steps in slowest_first]
    kind_rows.append(["all", str(len(layers)), *cells(list(range(len(layers))))])
    columns = ["ms", "share", "GFLOPS"]
    by_kind = table(["kind", "steps", *columns], kind_rows)
    by_step = table(["kind", "step", *columns, "module", "source"], step_rows)
    path.write_text(f"{by_kind}\n\n{by_step}\n")
