"""Chooses the next token from its logits."""

import math

import numpy as np

from castiron._errors import InputError, RunError

_BLOCK = 256
_HOTTEST = float(np.finfo(np.float32).max)
_REAL = int | float | np.integer | np.floating


class Sampler:
    def __init__(self, temperature: float, top_p: float, seed: int | None) -> None:
        if not (isinstance(temperature, _REAL) and 0 <= temperature < math.inf):
            raise InputError(f"temperature must be a finite number from 0 up, got {temperature!r}")
        if not (isinstance(top_p, _REAL) and 0 < top_p <= 1):
            raise InputError(f"top_p must be above 0 and at most 1, got {top_p!r}")
        if not (seed is None or (isinstance(seed, int | np.integer) and seed >= 0)):
            raise InputError(f"seed must be None or an integer from 0 up, got {seed!r}")
        self._temperature, self._top_p = min(float(temperature), _HOTTEST), float(top_p)
        self._random = np.random.default_rng(seed)

    def __call__(self, logits: np.ndarray) -> int:
        best = int(logits.argmax())  # the first NaN, if there is one
        if not math.isfinite(logits[best]):
            raise RunError(
                f"the model gave the logit {logits[best]}. If its cache is float16, that may "
                "have overflowed: compile it with a float32 cache"
            )
        if self._temperature < np.finfo(np.float32).tiny:
            return best
        with np.errstate(over="ignore"):
            weights = np.exp((logits - logits[best]) / np.float32(self._temperature))
        allowed = self._top_p * weights.sum()
        # Nothing is sorted: a token outside the likeliest share rules out all that are no likelier.
        while (token := self._draw(weights)) != best and self._top_p < 1:
            weights *= weights > weights[token]
            if weights.sum() < allowed:
                break
        return token

    def _draw(self, weights: np.ndarray) -> int:
        """A running total is slow, so it draws a block first."""
        block = self._draw_directly(np.add.reduceat(weights, np.arange(0, len(weights), _BLOCK)))
        return block * _BLOCK + self._draw_directly(weights[block * _BLOCK :][:_BLOCK])

    def _draw_directly(self, weights: np.ndarray) -> int:
        totals = weights.cumsum(dtype=np.float64)
        return int(totals.searchsorted(totals[-1] * self._random.random(), side="right"))
