"""The worker's side of a comparison: it holds one loaded model, and times calls to it."""

import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.engines import Loader
from benchmarks.results import flatten
from harness.timing import time_calls

_WARM_UP_CALLS = 20
_WARM_UP_SECONDS = 0.2

_call: Callable[[], Any] | None = None


def start(load: Loader, path: Path, threads: int, inputs: list[np.ndarray]) -> list[np.ndarray]:
    """Load a model and warm it up, and return the answer that it gives once it is warm."""
    global _call
    _call = None  # An earlier model goes first, with its threads.
    _call = partial(load(path, threads), *inputs)
    deadline = time.perf_counter() + _WARM_UP_SECONDS
    for _ in range(_WARM_UP_CALLS):
        result = _call()
        if time.perf_counter() > deadline:
            break
    return [np.array(output) for output in flatten(result)]


def take_turn(seconds: float) -> list[float]:
    return time_calls(_call, seconds)


def load_looping(load: Loader, path: Path, threads: int) -> Callable[..., Any]:
    """For a batch, with a file that takes one item. It returns the last one's results."""
    run = load(path, threads)

    def loop(*batches: np.ndarray) -> Any:
        *others, last = zip(*(batch[:, None] for batch in batches), strict=True)
        for item in others:
            run(*item)
        return run(*last)

    return loop
