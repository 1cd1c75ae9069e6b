"""Beam search for an encoder-decoder, which ranks and ends its texts as transformers does."""

import math
import numbers
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from castiron._runtime.batch import Batcher
from castiron._support.errors import InputError, RunError
from castiron.llm._cache import Cache
from castiron.llm._choosing import Choice, Chooser
from castiron.llm._encoder_decoder import EncodedCache
from castiron.llm._sampling import log_sum_exp
from castiron.llm._scheduler import Job
from castiron.llm._settings import Settings

ROWS_PER_TOKEN = 2  # of the context, in the cache. Beams share most of theirs.


class Beams(NamedTuple):
    """The settings of the search, with transformers' names and defaults."""

    num_beams: int = 1
    length_penalty: float = 1.0
    early_stopping: bool | str = False
    renormalize_logits: bool = False
    num_beam_groups: int = 1


def split_settings(
    own: Settings, given: Settings, most: int, has_schema: bool
) -> tuple[Settings, Settings, Beams]:
    """The model's `own` settings and those `given`, each without the search's, and the search's.

    Sampling and a schema follow one text, so they turn the model's own beams off.
    """
    whole: dict[str, Any] = {**own, **given}
    beams = Beams(**{x: whole[x] for x in Beams._fields if whole.get(x) is not None})
    if not (isinstance(beams.num_beams, numbers.Integral) and 1 <= beams.num_beams <= most):
        raise InputError(f"num_beams must be an integer from 1 to {most}, got {beams.num_beams!r}")
    if not (isinstance(beams.length_penalty, numbers.Real) and abs(beams.length_penalty) <= 10):
        raise InputError(f"length_penalty must be from -10 to 10, got {beams.length_penalty!r}")
    if beams.early_stopping not in (True, False, "never"):
        raise InputError(
            f"early_stopping must be true, false or 'never', got {beams.early_stopping!r}"
        )
    samples = given.get("do_sample", given.get("temperature") or own.get("do_sample"))
    if has_schema or (samples and whole.get("temperature") != 0):
        if (given.get("num_beams") or 1) > 1:
            raise InputError("beam search takes no sampling and no schema: give num_beams=1")
        beams = Beams()
    if beams.num_beams > 1 and beams.num_beam_groups != 1:
        raise InputError("castiron has no groups of beams: give num_beam_groups=1")
    rest = [{k: v for k, v in x.items() if k not in Beams._fields} for x in (own, given)]
    return rest[0], rest[1], beams


class _Beam(NamedTuple):
    score: float
    text: list[int]
    rows: list[int]  # of the cache, for each token that the model has read
    choices: Sequence[Choice]


class BeamJob(Job):
    """It has no token to give until the search ends. `is_stopped` tells of a text that must end."""

    def __init__(
        self,
        prompt: list[int],
        text: list[int],
        chooser: Chooser,
        beams: Beams,
        is_stopped: Callable[[list[int]], bool],
        max_time: float,
    ) -> None:
        super().__init__(prompt, text, chooser)
        self._chooser, self._beams, self._is_stopped = chooser, beams, is_stopped
        self._max_time, self._seconds = max_time, 0.0
        self._running, self._finished = [_Beam(0, list(text), [], ())], list[_Beam]()

    def read(self, cache: Cache, batcher: Batcher) -> list[np.ndarray]:
        """One step of the search. If it is interrupted, it can be taken again."""
        assert isinstance(cache, EncodedCache)
        began, used = time.monotonic(), {row for beam in self._running for row in beam.rows}
        free = (row for row in range(len(used) + len(self._running)) if row not in used)
        beams = [beam._replace(rows=[*beam.rows, next(free)]) for beam in self._running]
        if used:
            call = cache.decode_beams([x.text[-1] for x in beams], [x.rows for x in beams])
        else:
            cache.start(self.prompt)
            call, _ = cache.prefill(self.text)
        (logits,) = batcher.run([call])
        self._seconds += time.monotonic() - began
        is_full = len(used) + 2 * self._beams.num_beams > ROWS_PER_TOKEN * self._chooser.context
        running, finished = self._extended(beams, logits.reshape(len(beams), -1), is_full)
        if running and self._may_improve(running[0], finished):
            self._running, self._finished = running, finished
        elif finished:
            self.is_complete = True
            self.ready.extend(finished[0].choices)
        else:
            raise RunError("the settings for generating rule out every token")
        return []

    def _extended(
        self, beams: list[_Beam], logits: np.ndarray, is_full: bool
    ) -> tuple[list[_Beam], list[_Beam]]:
        """The best that go on, and the best that have ended, whose scores allow for length."""
        count, scores = self._beams.num_beams, np.stack(list(map(self._scores, beams, logits)))
        # Enough are left even if each beam has each way to end.
        kept = min(max(2, 1 + len(self._chooser.ends)) * count, scores.size)
        best = np.sort(np.argpartition(scores.ravel(), -kept)[-kept:])
        best = best[np.argsort(-scores.ravel()[best], kind="stable")]
        running, finished = [], list(self._finished)
        for rank, place in enumerate(x for x in best.tolist() if scores.flat[x] > -np.inf):
            parent, token = divmod(place, scores.shape[1])
            beam, score = beams[parent], float(scores.flat[place])
            choice, text = self._chooser.take(beam.text, logits[parent], token), [*beam.text, token]
            if self._is_stopped(text):
                choice = choice._replace(reason="stop")
            elif not choice.reason and (is_full or self._seconds > self._max_time):
                choice = choice._replace(reason="context" if is_full else "max_time")
            longer = _Beam(score, text, beam.rows, (*beam.choices, choice))
            if not choice.reason:
                running.append(longer)
            elif rank < count:
                finished.append(longer._replace(score=self._by_length(score, len(longer.choices))))
        return running[:count], sorted(finished, key=lambda beam: -beam.score)[:count]

    def _scores(self, beam: _Beam, logits: np.ndarray) -> np.ndarray:
        scores = self._chooser.process(beam.text, logits - log_sum_exp(logits))
        if self._beams.renormalize_logits and math.isfinite(total := log_sum_exp(scores)):
            scores -= total
        scores += beam.score
        return scores

    def _may_improve(self, best: _Beam, finished: list[_Beam]) -> bool:
        beams, length = self._beams, len(best.choices)
        if len(finished) < beams.num_beams:
            return True
        if beams.early_stopping != "never" and beams.early_stopping:
            return False
        if beams.early_stopping == "never" and beams.length_penalty > 0:
            length = (self._chooser.process.max_length or self._chooser.context) - len(self.text)
        return self._by_length(best.score, length) > finished[-1].score

    def _by_length(self, score: float, length: int) -> float:
        return score / math.pow(length, self._beams.length_penalty)
