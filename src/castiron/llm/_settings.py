"""The settings of generation_config.json: which are followed, and the values that they take."""

import math
import re
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from castiron._support.errors import InputError

Settings = Mapping[str, Any]  # by the names of transformers or OpenAI; one that is absent is off

_Rule = tuple[Callable[[Any], object], str]


def _is_integer(x: Any) -> bool:
    return isinstance(x, int | np.integer)


def _is_real(x: Any) -> bool:
    if _is_integer(x):
        return abs(int(x)) <= sys.float_info.max
    return isinstance(x, float | np.floating) and not math.isnan(x)


def _list_of(is_item: Callable[[Any], object]) -> Callable[[Any], bool]:
    return lambda x: isinstance(x, list | tuple | range) and all(map(is_item, x))


def _one_or_list_of(is_item: Callable[[Any], object]) -> Callable[[Any], object]:
    return lambda x: is_item(x) or _list_of(is_item)(x)


def _pair_of(first: Callable[[Any], object], second: Callable[[Any], object]) -> Any:
    return lambda x: isinstance(x, list | tuple) and len(x) == 2 and first(x[0]) and second(x[1])


def _is_word(x: Any) -> bool:
    return _list_of(_is_integer)(x) and len(x) > 0


def _is_biases(x: Any) -> bool:
    """In JSON, keys can only be text."""
    return isinstance(x, Mapping) and all(
        (_is_integer(key) or (isinstance(key, str) and re.fullmatch("[0-9]{1,18}", key)))
        and _is_real(bias)
        for key, bias in x.items()
    )


_SWITCH: _Rule = (lambda x: isinstance(x, bool | np.bool_), "true or false")
_COUNT: _Rule = (lambda x: _is_integer(x) and x >= 0, "an integer from 0 up")
_LENGTH: _Rule = (lambda x: _is_integer(x) and x > 0, "an integer from 1 up")
_POSITIVE: _Rule = (lambda x: _is_real(x) and 0 < x < math.inf, "a finite number above 0")
_FINITE: _Rule = (lambda x: _is_real(x) and abs(x) < math.inf, "a finite number")
_MASS: _Rule = (lambda x: _is_real(x) and 0 < x <= 1, "above 0 and at most 1")
_CUTOFF: _Rule = (lambda x: _is_real(x) and 0 <= x <= 1, "from 0 to 1")
_TOKENS: _Rule = (_one_or_list_of(_is_integer), "a token id, or a list of them")
_TEXTS: _Rule = (
    _one_or_list_of(lambda x: isinstance(x, str) and x),
    "text or a list of texts, none of them empty",
)

_SAMPLING: dict[str, _Rule] = {
    "temperature": (lambda x: _is_real(x) and 0 <= x < math.inf, "a finite number from 0 up"),
    "top_h": _MASS,
    "top_k": _COUNT,
    "top_p": _MASS,
    "min_p": _CUTOFF,
    "typical_p": _MASS,
    "epsilon_cutoff": _CUTOFF,
    "eta_cutoff": _CUTOFF,
}
_FOLLOWED: dict[str, _Rule] = _SAMPLING | {
    "do_sample": _SWITCH,
    "sequence_bias": (_list_of(_pair_of(_is_word, _is_real)), "a list of [token ids, bias]"),
    "encoder_repetition_penalty": _POSITIVE,
    "repetition_penalty": _POSITIVE,
    "presence_penalty": _FINITE,
    "frequency_penalty": _FINITE,
    "logit_bias": (_is_biases, "a dict from token ids to numbers"),
    "no_repeat_ngram_size": _COUNT,
    "encoder_no_repeat_ngram_size": _COUNT,
    "bad_words_ids": (_list_of(_is_word), "a list of lists of token ids"),
    "min_length": _COUNT,
    "min_new_tokens": _COUNT,
    "forced_bos_token_id": _TOKENS,
    "forced_eos_token_id": _TOKENS,
    "remove_invalid_values": _SWITCH,
    "exponential_decay_length_penalty": (_pair_of(_is_integer, _POSITIVE[0]), "[start, factor]"),
    "suppress_tokens": _TOKENS,
    "begin_suppress_tokens": _TOKENS,
    "eos_token_id": _TOKENS,
    "stop_strings": _TEXTS,
    "max_length": _LENGTH,
    "max_new_tokens": _LENGTH,
    "max_time": _POSITIVE,
}
# What is not followed, with the value that turns it off. So does None.
_OFF = {
    "num_beams": 1,
    "num_return_sequences": 1,
    "guidance_scale": 1,
    "penalty_alpha": 0,
    "token_healing": False,
}
NAMES = frozenset(_FOLLOWED)


def resolve(own: Settings, given: Settings, offered: Iterable[str] = NAMES) -> Settings:
    """The model's `own` settings, overridden by those `given`. A message names the `offered`."""
    for name in given:
        if name not in {*_FOLLOWED, *_OFF, *own}:
            known = ", ".join(sorted(offered))
            raise InputError(f"there is no setting {name!r}. The settings are {known}")
    if isinstance(biases := given.get("sequence_bias"), Mapping):
        given = {**given, "sequence_bias": list(biases.items())}
    _check(given, "")
    implied = {"do_sample": True} if given.get("temperature") else {}
    settings = {k: v for k, v in {**own, **implied, **given}.items() if v is not None}
    if not settings.get("do_sample") or settings.get("temperature") == 0:
        settings = {k: v for k, v in settings.items() if k not in {*_SAMPLING, "do_sample"}}
    _check(settings, "the model's ")
    if problem := why_not_followed(settings):
        raise InputError(problem)
    return settings


def why_not_followed(settings: Settings) -> str | None:
    off = {
        name: _OFF.get(name)
        for name, value in settings.items()
        if name not in _FOLLOWED and value != _OFF.get(name)
        if not (name == "penalty_alpha" and settings.get("do_sample"))  # it is for greedy search
    }
    if not off:
        return None
    asked = ", ".join(f"{name}={settings[name]!r}" for name in off)
    arguments = ", ".join(f"{name}={value}" for name, value in off.items())
    flags = " ".join(f"--set {name}={value}" for name, value in off.items())
    return (
        f"castiron cannot generate with {asked}. To go without, which can give other text than "
        f"transformers, pass {arguments} to generate, or {flags} to the command"
    )


def listed(value: Any) -> Sequence[Any]:
    """A setting that may be absent, one item, or a list."""
    return () if value is None else value if isinstance(value, list | tuple | range) else [value]


def check_count(name: str, count: object) -> None:
    if not (count is None or _LENGTH[0](count)):
        raise InputError(f"{name} must be None or an integer from 1 up, got {count!r}")


def _check(settings: Settings, whose: str) -> None:
    for name, (holds, wanted) in _FOLLOWED.items():
        if (value := settings.get(name)) is not None and not holds(value):
            raise InputError(f"{whose}{name} must be {wanted}, got {value!r}")
