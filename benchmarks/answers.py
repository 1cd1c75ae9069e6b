"""PyTorch's answers for one input, and the check of an engine's against them."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from castiron._reference.answers import CONDITIONING_FACTOR, TOLERANCE, decibels, error

BROKEN_DECIBELS = 3


@dataclass(frozen=True)
class Answers:
    inputs: list[np.ndarray]
    outputs: list[np.ndarray]
    own_errors: list[float]
    """For each output, eager float32's error against float64."""

    def check(self, got: list[np.ndarray]) -> tuple[bool, float]:
        """Return whether `got` is the same answer, and its largest error."""
        if len(got) != len(self.outputs):
            return False, math.inf
        errors = [error(*pair) for pair in zip(got, self.outputs, strict=True)]
        limits = [max(TOLERANCE, CONDITIONING_FACTOR * own) for own in self.own_errors]
        return all(e <= limit for e, limit in zip(errors, limits, strict=True)), max(errors)

    def decibels(self, got: list[np.ndarray]) -> float:
        """Return the signal-to-noise ratio of the worst output."""
        if [output.shape for output in got] != [output.shape for output in self.outputs]:
            return -math.inf
        return min(map(decibels, got, self.outputs))

    def save(self, folder: Path) -> None:
        np.savez(folder / "inputs.npz", *self.inputs)
        np.savez(folder / "outputs.npz", *self.outputs)
        np.save(folder / "own_errors.npy", self.own_errors)

    @classmethod
    def load(cls, folder: Path) -> Self:
        with np.load(folder / "inputs.npz") as inputs, np.load(folder / "outputs.npz") as outputs:
            own_errors = np.load(folder / "own_errors.npy").tolist()
            return cls(list(inputs.values()), list(outputs.values()), own_errors)


class LowPrecisionAnswers(Answers):
    """For less than float32, where an answer counts unless it is plainly broken."""

    def check(self, got: list[np.ndarray]) -> tuple[bool, float]:
        _, largest = super().check(got)
        return largest < math.inf and all(map(_has_signal, got, self.outputs)), largest


def _has_signal(got: np.ndarray, want: np.ndarray) -> bool:
    """From rank 3 up each channel must have, so that boxes cannot hide scores that are lost."""
    if want.ndim < 3:
        return decibels(got, want) >= BROKEN_DECIBELS
    return min(map(decibels, got.swapaxes(0, 1), want.swapaxes(0, 1))) >= BROKEN_DECIBELS
