"""The worker's side of a race: it holds one loaded model, and times calls to it."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.engines import Loader
from benchmarks.results import flatten

_WARM_UP_CALLS = 20
_WARM_UP_SECONDS = 0.2
# A call longer than this does not notice cold caches or a pool that has to wake.
_LONG_CALL_SECONDS = 0.15

_call: Callable[[], Any] | None = None


def start(load: Loader, path: Path, threads: int, inputs: list[np.ndarray]) -> list[np.ndarray]:
    """Load a model and warm it up, and return the answer that it gives once it is warm."""
    global _call
    _call = None  # An earlier model goes first, with its threads.
    run = load(path, threads)

    def call() -> Any:
        return run(*inputs)

    _call = call
    deadline = time.perf_counter() + _WARM_UP_SECONDS
    for _ in range(_WARM_UP_CALLS):
        result = call()
        if time.perf_counter() > deadline:
            break
    return [np.array(output) for output in flatten(result)]


def take_turn(seconds: float) -> list[float]:
    """Return the time of each call, for about `seconds` and at least one call."""
    first = _time_call()
    times = [first] if first > _LONG_CALL_SECONDS else [_time_call()]
    while sum(times) < seconds:
        times.append(_time_call())
    return times


def _time_call() -> float:
    begin = time.perf_counter()
    _call()
    return time.perf_counter() - begin


def load_looping(load: Loader, path: Path, threads: int) -> Callable[..., Any]:
    """For a batch, with a file that takes one item. It returns the last one's results."""
    run = load(path, threads)

    def loop(*batches: np.ndarray) -> Any:
        *others, last = zip(*(batch[:, None] for batch in batches), strict=True)
        for item in others:
            run(*item)
        return run(*last)

    return loop
