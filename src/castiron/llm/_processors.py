"""Penalises, bans and forces tokens, as transformers' logits processors do and in their order."""

import math
from collections.abc import Sequence

import numpy as np

from castiron._support.errors import InputError, RunError
from castiron.llm._settings import Settings, listed

_FORCED = ("forced_bos_token_id", "forced_eos_token_id")


class Processors:
    """For the text after one prompt. `max_length` counts the prompt too.

    An encoder-decoder's prompt is the decoder's start, and its `source` is what the encoder read.
    """

    def __init__(
        self, settings: Settings, prompt_length: int, vocabulary: int, source: Sequence[int] = ()
    ) -> None:
        get = self._get = settings.get
        self._start, self._source = prompt_length, list(source)
        self.max_length: int | None = self._length(get("max_new_tokens"), get("max_length"))
        if self.max_length is not None and self.max_length <= prompt_length:
            raise InputError(
                f"the prompt has {prompt_length} tokens, which leaves none of the max_length of "
                f"{self.max_length}. Give max_tokens, which overrides it"
            )
        self._min_length = self._length(get("min_new_tokens"), get("min_length")) or 0

        def known(name: str) -> list[int]:
            return [token for token in listed(get(name)) if 0 <= token < vocabulary]

        self._ends = known("eos_token_id")
        self._suppressed, self._not_first = known("suppress_tokens"), known("begin_suppress_tokens")
        self._biases = {tuple(word): bias for word, bias in get("sequence_bias", ())}
        self._logit_bias = {int(token): bias for token, bias in get("logit_bias", {}).items()}
        self._bad_words = {
            tuple(word): -np.inf
            for word in get("bad_words_ids", ())
            if len(word) > 1 or word[0] not in self._ends
        }
        named = {name: [listed(get(name))] for name in _FORCED}
        named |= {"sequence_bias": [*self._biases], "bad_words_ids": [*self._bad_words]}
        named["logit_bias"] = [[*self._logit_bias]]
        for name, words in named.items():
            if wrong := [token for word in words for token in word if not 0 <= token < vocabulary]:
                raise InputError(f"{name} has the token {wrong[0]}, and the model has {vocabulary}")

    def __call__(self, tokens: list[int], logits: np.ndarray) -> np.ndarray:
        """`tokens` are the prompt and what has followed it."""
        return self.in_place(tokens, logits.copy())

    @np.errstate(over="ignore", invalid="ignore")
    def in_place(self, tokens: list[int], scores: np.ndarray) -> np.ndarray:
        get, length = self._get, len(tokens)
        if not (math.isfinite(largest := scores.max()) or get("remove_invalid_values")):
            raise RunError(
                f"the model gave the logit {largest}. If its cache is float16, that may "
                "have overflowed: compile it with a float32 cache"
            )
        _add_biases(scores, self._biases, tokens)
        if self._logit_bias:
            scores[[*self._logit_bias]] += np.array([*self._logit_bias.values()], np.float32)
        if (reward := get("encoder_repetition_penalty", 1)) != 1:
            _penalise(scores, self._source or tokens[: self._start], 1 / reward)
        if (penalty := get("repetition_penalty", 1)) != 1:
            _penalise(scores, tokens, penalty)
        once, each_time = get("presence_penalty", 0), get("frequency_penalty", 0)
        if once or each_time:  # as in OpenAI's API, the prompt does not count
            made, counts = np.unique(np.array(tokens[self._start :], int), return_counts=True)
            scores[made] -= float(once) + float(each_time) * counts
        if size := get("no_repeat_ngram_size"):
            scores[_repeats(tokens, tokens, size)] = -np.inf
        if size := get("encoder_no_repeat_ngram_size"):
            scores[_repeats(self._source or tokens[: self._start], tokens, size)] = -np.inf
        _add_biases(scores, self._bad_words, tokens)
        if length < self._min_length:
            scores[self._ends] = -np.inf
        first, last = (list(listed(get(name))) for name in _FORCED)
        for forced, is_due in ((first, length == 1), (last, length + 1 == self.max_length)):
            if forced and is_due:
                scores[:], scores[forced] = -np.inf, 0
        if get("remove_invalid_values"):
            np.nan_to_num(scores, copy=False)
        if decay := get("exponential_decay_length_penalty"):
            self._favour_ends(scores, length - self._start - decay[0], decay[1])
        if self._suppressed:
            scores[self._suppressed] = -np.inf
        if length == self._start + (self._start == 1 and bool(first)):
            scores[self._not_first] = -np.inf
        return scores

    def _length(self, new: int | None, whole: int | None) -> int | None:
        return whole if new is None else self._start + new

    def _favour_ends(self, scores: np.ndarray, overdue: int, factor: float) -> None:
        if overdue > 0:
            ends = [end for end in self._ends if np.isfinite(scores[end])]
            scores[ends] += np.abs(scores[ends]) * np.float32(np.float64(factor) ** overdue - 1)


def _add_biases(
    scores: np.ndarray, biases: dict[tuple[int, ...], float], tokens: list[int]
) -> None:
    for (*before, last), bias in biases.items():
        if not before or tokens[-len(before) :] == before:
            scores[last] += bias


def _penalise(scores: np.ndarray, tokens: Sequence[int], penalty: float) -> None:
    places, factor = np.array(tokens), np.float32(penalty)
    seen = scores[places]
    scores[places] = np.where(seen < 0, seen * factor, seen / factor)


def _repeats(source: list[int], tokens: list[int], size: int) -> np.ndarray:
    """The tokens that, after `tokens`, would complete one of the n-grams in `source`."""
    if len(source) < size:
        return np.empty(0, int)
    ngrams = np.lib.stride_tricks.sliding_window_view(np.array(source), size)
    begun = (ngrams[:, :-1] == tokens[len(tokens) + 1 - size :]).all(axis=1)
    return np.asarray(ngrams[begun, -1])
