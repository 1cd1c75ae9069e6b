"""A classifier's logits for many inputs, a row for each, from a process of their own."""

from pathlib import Path

import numpy as np

from benchmarks.comparison import Candidate
from benchmarks.engines import Loader
from benchmarks.results import flatten
from harness.process import in_child


def logits(candidate: Candidate, calls: list[tuple[np.ndarray, ...]]) -> np.ndarray:
    return in_child(
        _predict, candidate.load, candidate.path, calls, environment=candidate.environment
    )


def _predict(load: Loader, path: Path, calls: list[tuple[np.ndarray, ...]]) -> np.ndarray:
    run = load(path, 1)
    # Each is copied, since an engine may write the next answer in the same place.
    return np.concatenate([np.array(flatten(run(*inputs))[0]) for inputs in calls])
