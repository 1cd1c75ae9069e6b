"""Chooses the next token from its scores, among those that transformers would draw from."""

import math
from collections.abc import Callable

import numpy as np

from castiron._support.errors import InputError, RunError
from castiron.llm._settings import Settings

_BLOCK = 256
_COLUMNS = 1024
_FLOAT32 = np.finfo(np.float32)
_TOP_H_TOKENS = 100  # as in transformers


class Sampler:
    def __init__(self, settings: Settings, seed: int | None) -> None:
        if not (seed is None or (isinstance(seed, int | np.integer) and seed >= 0)):
            raise InputError(f"seed must be None or an integer from 0 up, got {seed!r}")
        temperature = settings.get("temperature", 1) if settings.get("do_sample") else 0
        self._temperature = np.float32(min(float(temperature), float(_FLOAT32.max)))
        self._filters = [
            (keeps, settings[name])
            for name, (keeps, off) in _FILTERS.items()
            if name in settings and settings[name] not in off
        ]
        # It can shorten the list at once, unless top_h must first see all of it.
        self._top_k = None if "top_h" in settings else settings.get("top_k") or None
        self._random = np.random.default_rng(seed)

    def __call__(self, scores: np.ndarray) -> int:
        best = int(scores.argmax())  # the first NaN, if there is one
        if math.isnan(scores[best]):
            raise RunError(f"the settings for generating give token {best} the score nan")
        if scores[best] == -math.inf:
            raise RunError("the settings for generating rule out every token")
        if self._temperature < _FLOAT32.tiny or scores[best] == math.inf:
            return best
        tokens, weights = self.candidates(scores)
        if len(weights) <= _BLOCK:
            return int(tokens[self._draw(weights)])
        # A running total is slow, so it draws a block first.
        block = self._draw(np.add.reduceat(weights, np.arange(0, len(weights), _BLOCK)))
        return int(tokens[block * _BLOCK + self._draw(weights[block * _BLOCK :][:_BLOCK])])

    def candidates(self, scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The tokens that may be drawn, and their probabilities."""
        tokens = _shortlist(scores, self._top_k)
        with np.errstate(over="ignore"):
            scaled = scores[tokens]
            scaled = (scaled - scaled.max()) / self._temperature
        if scaled.min() == -np.inf:
            tokens, scaled = tokens[scaled > -np.inf], scaled[scaled > -np.inf]
        for keeps, value in self._filters:
            kept = keeps(scaled, value)
            tokens, scaled = tokens[kept], scaled[kept]
        return tokens, _softmax(scaled)

    def _draw(self, weights: np.ndarray) -> int:
        totals = weights.cumsum(dtype=np.float64)
        return int(totals.searchsorted(totals[-1] * self._random.random(), side="right"))


def _shortlist(scores: np.ndarray, count: int | None) -> np.ndarray:
    """The places of the `count` highest scores and a few more, far faster than a partition."""
    if count is None or not count < _COLUMNS <= len(scores):
        return np.arange(len(scores))
    tops = scores[: len(scores) // _COLUMNS * _COLUMNS].reshape(-1, _COLUMNS).max(axis=0)
    tops.partition(-count)
    return np.flatnonzero(scores >= tops[-count])


def log_sum_exp(scores: np.ndarray) -> float:
    if not np.isfinite(top := scores.max()):
        return float(top)
    shifted = scores - top
    return float(top + np.log(np.exp(shifted, out=shifted).sum()))


def _softmax(scores: np.ndarray) -> np.ndarray:
    weights: np.ndarray = np.exp(scores - scores.max())
    weights /= weights.sum()
    return weights


def _surprisals(scores: np.ndarray) -> np.ndarray:
    """Minus the logarithm of each probability, which stays finite where that rounds to zero."""
    return np.asarray(scores.max() - scores - np.log(_softmax(scores).max()))


def _entropy_terms(scores: np.ndarray) -> np.ndarray:
    return np.asarray(_softmax(scores) * _surprisals(scores))


def _largest(scores: np.ndarray, count: int) -> np.ndarray:
    return np.argpartition(scores, -min(count, len(scores)))[-count:]


def _top_h(scores: np.ndarray, share: float) -> np.ndarray:
    best = _largest(scores, _TOP_H_TOKENS)
    best = best[np.argsort(-scores[best])]
    totals = _entropy_terms(scores[best]).cumsum()
    return best[: max(1, np.count_nonzero(totals <= share * totals[-1]))]


def _top_k(scores: np.ndarray, count: int) -> np.ndarray:
    place = max(len(scores) - count, 0)
    return np.flatnonzero(scores >= np.partition(scores, place)[place])


def _top_p(scores: np.ndarray, mass: float) -> np.ndarray:
    totals = _softmax(np.sort(scores)).cumsum(dtype=np.float64)
    return _largest(scores, max(1, int(np.count_nonzero(totals > 1 - mass))))


def _min_p(scores: np.ndarray, ratio: float) -> np.ndarray:
    return np.flatnonzero(np.exp(scores - scores.max()) >= ratio)


def _typical(scores: np.ndarray, mass: float) -> np.ndarray:
    distances = np.abs(_surprisals(scores) - _entropy_terms(scores).sum())
    order = np.argsort(distances)
    last = _softmax(scores)[order].cumsum(dtype=np.float64)[:-1].searchsorted(mass)
    return np.flatnonzero(distances <= distances[order[last]])


def _epsilon(scores: np.ndarray, cutoff: float) -> np.ndarray:
    shares = _softmax(scores)
    return np.flatnonzero(shares >= min(cutoff, shares.max()))


def _eta(scores: np.ndarray, cutoff: float) -> np.ndarray:
    entropy = _entropy_terms(scores).sum()
    return _epsilon(scores, min(cutoff, math.sqrt(cutoff) * math.exp(-entropy)))


# In transformers' order: what gives the places of the scores to keep, and the values that mean off.
_FILTERS: dict[str, tuple[Callable[..., np.ndarray], tuple[int, ...]]] = {
    "top_h": (_top_h, ()),
    "top_k": (_top_k, (0,)),
    "top_p": (_top_p, (1,)),
    "min_p": (_min_p, (0,)),
    "typical_p": (_typical, (1,)),
    "epsilon_cutoff": (_epsilon, (0, 1)),
    "eta_cutoff": (_eta, (0, 1)),
}
