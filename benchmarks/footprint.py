"""Load time and peak memory. Each function needs a fresh process, with only its own imports."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

import castiron
from benchmarks.first_result import peak_resident_bytes
from harness.timing import timed


@dataclass(frozen=True)
class Run:
    peak_bytes: int
    seconds: float
    output: np.ndarray


def load_seconds(path: Path) -> float:
    return timed(lambda: castiron.load(path))[0]


def run_castiron(path: Path, input_path: Path) -> Run:
    program, x = castiron.load(path), np.load(input_path)
    seconds, output = timed(lambda: program(x))
    return Run(peak_resident_bytes(), seconds, output)


def run_eager(name: str, input_path: Path) -> Run:
    import torch

    from benchmarks.models import MODELS

    model, x = MODELS[name].build(), torch.from_numpy(np.load(input_path))
    with torch.inference_mode():
        seconds, output = timed(lambda: model(x).numpy())
    return Run(peak_resident_bytes(), seconds, output)
