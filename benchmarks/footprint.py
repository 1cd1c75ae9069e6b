"""Load time and peak memory. Each function needs a fresh process, with only its own imports."""

import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np

import castiron
from benchmarks.first_result import peak_resident_bytes


@dataclass(frozen=True)
class Run:
    peak_bytes: int
    seconds: float
    output: np.ndarray


def load_seconds(path: Path) -> float:
    load = castiron.load
    start = time.perf_counter()
    load(path)
    return time.perf_counter() - start


def run_castiron(path: Path, input_path: Path) -> Run:
    program, x = castiron.load(path), np.load(input_path)
    start = time.perf_counter()
    output = program(x)
    return Run(peak_resident_bytes(), time.perf_counter() - start, output)


def run_eager(name: str, input_path: Path) -> Run:
    import torch

    from benchmarks.models import MODELS

    model, x = MODELS[name].build(), torch.from_numpy(np.load(input_path))
    start = time.perf_counter()
    with torch.inference_mode():
        output = model(x).numpy()
    return Run(peak_resident_bytes(), time.perf_counter() - start, output)
