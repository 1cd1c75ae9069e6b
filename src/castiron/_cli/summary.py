"""A call's outputs in a few lines."""

from collections.abc import Sequence

import numpy as np

from castiron._cli.terminal import say_table
from castiron._format.bundle import Port
from castiron._runtime.tensors import from_pairs
from castiron._support.dtypes import DType

_MOST_LISTED = 10


def say_outputs(ports: Sequence[Port], arrays: Sequence[np.ndarray], indent: int = 0) -> None:
    rows = []
    for port, array in zip(ports, map(from_pairs, arrays, ports), strict=True):
        dtype = array.dtype if array.dtype.kind == "c" else port.dtype
        rows.append((port.name, dtype, list(array.shape), _contents(_numbers(array, port.dtype))))
    say_table(rows, indent)


def say_classes(classes: Sequence[tuple[str, float]], indent: int = 0) -> None:
    say_table([(f"{probability:6.1%}", name) for name, probability in classes], indent)


def _numbers(array: np.ndarray, dtype: DType) -> np.ndarray:
    flat = array.ravel()
    return (flat.astype(np.uint32) << 16).view(np.float32) if dtype is DType.bfloat16 else flat


def _contents(values: np.ndarray) -> str:
    if values.size <= _MOST_LISTED:
        return " ".join(map(_text, values)) or "empty"
    if values.dtype.kind == "c":
        return f"magnitude {_contents(abs(values))}"
    if values.dtype == bool:
        return f"{values.sum()} of {values.size} true"
    parts = []
    if (finite := values[np.isfinite(values)]).size:
        mean = (finite.astype(np.float64) / finite.size).sum()
        parts.append(f"min {_text(finite.min())}, mean {_text(mean)}, max {_text(finite.max())}")
    counts = {"NaN": np.isnan(values).sum(), "infinite": np.isinf(values).sum()}
    return ", ".join(parts + [f"{count} {kind}" for kind, count in counts.items() if count])


def _text(value: np.generic) -> str:
    return f"{value.item():.5g}" if isinstance(value, np.inexact) else str(value)
