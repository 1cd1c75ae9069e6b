"""Measure, stage by stage, how compile time grows with the number of layers."""

import argparse
import contextlib
import gc
import os
import random
import sys
import tempfile
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch import Tensor, nn

import castiron
from benchmarks.engines import OURS
from benchmarks.seeding import picture, seed_weights
from castiron._backends.cpu.build import schedule
from castiron._backends.cpu.codegen import Image
from castiron._backends.cpu.toolchain.clang import build_image
from castiron._driver.quantising import prepare
from castiron._frontends.torch.capture import capture
from castiron._frontends.torch.sources import open_source
from castiron._verify.verifier import Verifier
from harness import machine
from harness.cli import progress
from harness.markdown import table
from harness.process import in_child
from harness.timing import cpu_seconds, timed

YOLOV8N_CONVOLUTIONS = 64
# Time is taken to grow as layers ** exponent. Ten times the layers may take 14 times as long.
MOST_EXPONENT = 1.15

_IMAGE = (3, 20, 20)
_WIDTHS = range(16, 97)
_CONVOLUTIONS_PER_BLOCK = 4
_STAGES = {
    "torch.export": open_source,
    "capture": capture,
    "passes": prepare,
    "eager PyTorch": Verifier.__init__,
    "schedule": schedule,
    "generate C": Image.write,
    "clang and link": build_image,
    "verify": Verifier.check,
}
_TOTAL = "all"


@dataclass(frozen=True)
class Measurement:
    convolutions: int
    seconds: dict[str, float]
    """Of CPU time, by stage, so that neither other work nor the number of cores counts."""
    code_bytes: int


class _Block(nn.Module):
    """YOLOv8's C2f block."""

    def __init__(self, before: int, half: int, hidden: int, after: int) -> None:
        super().__init__()
        self.widen = _layer(before, 2 * half, 1)
        self.bottleneck = nn.Sequential(_layer(half, hidden, 3), _layer(hidden, half, 3))
        self.mix = _layer(3 * half, after, 1)

    def forward(self, x: Tensor) -> Tensor:
        left, right = self.widen(x).chunk(2, 1)
        return self.mix(torch.cat([left, right, right + self.bottleneck(right)], 1))


def _layer(before: int, after: int, size: int) -> nn.Module:
    convolution = nn.Conv2d(before, after, size, padding=size // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(after), nn.SiLU())


def network(convolutions: int) -> nn.Module:
    """Widths are random, since equal layers would share their code and hide its growth."""
    widths = random.Random(0)
    blocks, before = [], _IMAGE[0]
    for _ in range(convolutions // _CONVOLUTIONS_PER_BLOCK):
        half, hidden, after = widths.sample(_WIDTHS, 3)
        blocks.append(_Block(before, half, hidden, after))
        before = after
    return seed_weights(nn.Sequential(*blocks), [picture((4, *_IMAGE), seed=1)])


def measure(convolutions: int) -> Measurement:
    """Time one `castiron.compile` with an empty cache."""
    torch.set_num_threads(1)
    example = (picture((1, *_IMAGE)),)
    # First use imports much of torch, a fixed cost that would flatter the growth.
    _compile_cold(network(_CONVOLUTIONS_PER_BLOCK), example)
    model = network(convolutions)
    # A full collection over torch's own objects would be charged to whichever stage it fell in.
    gc.freeze()
    seconds: Counter[str] = Counter()
    results = {}

    def charged(stage: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            taken, results[stage] = timed(lambda: function(*args, **kwargs), cpu_seconds)
            seconds[stage] += taken
            return results[stage]

        return call

    with contextlib.ExitStack() as patches:
        for stage, function in _STAGES.items():
            for owner, name in _bindings(function):
                patches.enter_context(mock.patch.object(owner, name, charged(stage, function)))
        charged(_TOTAL, _compile_cold)(model, example)
    return Measurement(convolutions, dict(seconds), len(results["clang and link"]))


def exponent(measurements: list[Measurement], stage: str) -> float:
    """The slope of log time against log layers: 1 is linear, and 2 quadratic."""
    layers = np.log([m.convolutions for m in measurements])
    return float(np.polyfit(layers, np.log([m.seconds[stage] for m in measurements]), 1)[0])


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.scaling", description=__doc__)
    parser.add_argument(
        "--multiples",
        nargs="+",
        type=int,
        default=[1, 10],
        metavar="N",
        help=f"of YOLOv8n's {YOLOV8N_CONVOLUTIONS} convolutions (default: 1 10)",
    )
    multiples = sorted(set(parser.parse_args().multiples))
    if len(multiples) < 2 or multiples[0] < 1:
        parser.error("--multiples takes at least two different positive numbers")
    measurements = []
    for convolutions in (multiple * YOLOV8N_CONVOLUTIONS for multiple in multiples):
        progress(f"compiling {convolutions} convolutions")
        measurements.append(in_child(measure, convolutions))

    print(machine.describe("native", ["torch", "ziglang", OURS]), end="\n\n")
    print("CPU seconds with an empty cache. An exponent of 1 is linear growth.")
    print("Deep networks magnify rounding, so verify then adds a run in float64.", end="\n\n")
    print(_markdown(measurements))
    return int(exponent(measurements, _TOTAL) > MOST_EXPONENT)


def _bindings(function: object) -> list[tuple[object, str]]:
    """Every name that castiron has for `function`, so that it is timed whoever calls it."""
    modules = [module for name, module in sys.modules.items() if name.startswith("castiron.")]
    classes = {x for module in modules for x in vars(module).values() if type(x) is type}
    return [(x, name) for x in (*modules, *classes) for name, y in vars(x).items() if y is function]


def _markdown(measurements: list[Measurement]) -> str:
    rows = [
        [
            stage,
            *(f"{m.seconds[stage]:.2f}" for m in measurements),
            f"{exponent(measurements, stage):.2f}",
        ]
        for stage in (*_STAGES, _TOTAL)
    ]
    rows.append(["machine code, kB", *(f"{m.code_bytes / 1e3:.0f}" for m in measurements), ""])
    return table(["convolutions", *(str(m.convolutions) for m in measurements), "exponent"], rows)


def _compile_cold(model: nn.Module, example: tuple[Tensor]) -> None:
    with tempfile.TemporaryDirectory() as cache, mock.patch.dict(os.environ, CASTIRON_CACHE=cache):
        castiron.compile(model, example)


if __name__ == "__main__":
    sys.exit(main())
