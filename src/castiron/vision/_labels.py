"""The names of a model's classes, and how a classifier's scores become probabilities."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from castiron._format.methods import Method
from castiron.vision._attached import Attached


@dataclass(frozen=True)
class Labels(Attached):
    NAME = "labels.json"

    names: tuple[str, ...]
    output: str | None = None  # the one that is [batch, classes], if the model is a classifier
    activation: str | None = "softmax"  # or "sigmoid", or None if it holds probabilities already

    def top(
        self, method: Method, outputs: Sequence[np.ndarray], count: int
    ) -> list[list[tuple[str, float]]]:
        """For each image of the batch, its likeliest classes and their probabilities."""
        place = [port.name for port in method.outputs].index(self.output or "")
        return [
            [(self.names[i], float(row[i])) for i in np.argsort(-row, kind="stable")[:count]]
            for row in self._probabilities(outputs[place].astype(np.float64))
        ]

    def _probabilities(self, scores: np.ndarray) -> np.ndarray:
        if self.activation == "softmax":
            scores = np.exp(scores - np.logaddexp.reduce(scores, axis=1, keepdims=True))
        elif self.activation == "sigmoid":
            scores = np.exp(-np.logaddexp(0, -scores))
        return scores
