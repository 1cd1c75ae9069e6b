"""Compares the Step with transformers' `generate`, which runs the model on a cache of its own.

Verification trusts the Step, so this is what ties a program to the model as it is.
"""

import bisect
import functools
import itertools
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DynamicCache

from castiron._frontends.hub.stepper import Step
from castiron._frontends.torch.advice import summary
from castiron._reference.answers import error

_TOLERANCE = 1e-3  # rounding is far below it, and a lost token far above
_RECURRENT_TOKENS = 48


@torch.no_grad()
def why_not_steppable(model: Any, step: Step, prompt: Tensor) -> str | None:
    """Reads a short prompt in two parts, and then the tokens that `generate` puts after it."""
    try:
        made = _generate(model, prompt, 3)
        tokens = made.sequences[0]
        if any(x.is_attended and x.shape[-2] > len(prompt) for x in step.layout.slots):
            return "it puts tokens of its own into its cache, before those of the text"
        if _remembers(step, prompt):
            return "it keeps state in its modules' own attributes, and not in its cache"
        for cut in (1, len(prompt) - 2):
            cache, got = step.layout.zeros(len(tokens), torch.float32), []
            for start, end in itertools.pairwise((0, cut, *range(len(prompt), len(tokens)))):
                logits, *cache = step(tokens[start:end], start, cache)
                got.append(logits)
            if not all(map(same, got[1:], made.logits)):
                return "its answers change when it reads a text in parts"
        if any(x.is_rewritten for x in step.layout.slots) and not _recurs_alike(step, prompt):
            return "its code for a prompt computes another state than its code for one token"
    except Exception as failure:
        return f"it does not run with a cache of fixed size ({summary(failure)})"
    return None


@torch.no_grad()
def why_unusual(model: Any) -> str | None:
    """What `generate` alone shows of a model that cannot be stepped."""
    prompt, counts = torch.arange(5), list[int]()

    def note(_: object, __: object, inputs: dict[str, Any]) -> None:
        counts.append(inputs["input_ids"].shape[1])

    try:
        with model.register_forward_pre_hook(note, with_kwargs=True):
            cache = _generate(model, prompt, 2).cache
    except Exception as failure:
        return f"transformers itself cannot continue a text with it ({summary(failure)})"
    if counts[-1] > len(prompt):
        return "it takes the whole text again for each token"
    if cache is not None and type(cache) is not DynamicCache:
        return f"it keeps its state in a cache of another kind ({type(cache).__name__})"
    return None


def _recurs_alike(step: Step, prompt: Tensor) -> bool:
    """A program reads a prompt by the code for one token. A small difference takes time to show."""
    tokens = prompt[torch.arange(_RECURRENT_TOKENS) % len(prompt)]
    empty = step.layout.zeros(len(tokens), torch.float32)
    _, *cache = step(tokens[:1], 0, empty)
    return same(step(tokens[1:], 1, cache)[0], step(tokens, 0, empty)[0])


def _remembers(step: Step, prompt: Tensor) -> bool:
    """Whether the same token after the same cache depends on the calls between."""
    _, *cache = step(prompt, 0, step.layout.zeros(len(prompt) + 1, torch.float32))
    return not same(*(step(prompt[:1], len(prompt), cache)[0] for _ in range(2)))


@torch.no_grad()
def longest_agreement(model: Any, step: Step, prompt: Tensor, context: int) -> int:
    """The most tokens, up to `context`, after which both still give the same logits."""
    good = len(prompt)
    while good < context:
        length = min(2 * good, context)
        if not _agree_at(model, step, prompt, length):
            between = range(good + 1, length)
            return good + bisect.bisect(
                between, False, key=lambda n: not _agree_at(model, step, prompt, n)
            )
        good = length
    return context


def _agree_at(model: Any, step: Step, prompt: Tensor, length: int) -> bool:
    for tried in (length, length + 1):
        try:
            return same(*_logits_after_seeded_rows(model, step, prompt, tried))
        except _Rereads:
            continue  # what comes of that shows a token later
        except (IndexError, RuntimeError):
            break  # as past the end of a table of positions
    return False


def seeded_cache(step: Step, length: int, loudness: float = 1) -> list[Tensor]:
    """Values as loud as the length let one row more or less show in the logits."""
    generator = torch.Generator().manual_seed(0)

    @functools.cache
    def seeded(shape: tuple[int, ...], are_values: bool) -> Tensor:
        return torch.randn(shape, generator=generator) * (loudness if are_values else 1)

    return [
        torch.zeros(x.shape, dtype=x.dtype)
        if x.is_rewritten
        else seeded(x.shape_for(length), x.attribute == "values")
        for x in step.layout.slots
    ]


def _logits_after_seeded_rows(
    model: Any, step: Step, prompt: Tensor, length: int
) -> tuple[Tensor, Tensor]:
    """The Step's and the model's. Reading a long text to fill their caches could take hours."""
    own, plain = _generate(model, prompt, 1).cache, seeded_cache(step, length, length)
    step.layout.fill(own, plain, length - 1)
    tokens = prompt[torch.arange(length) % len(prompt)]
    with model.register_forward_pre_hook(_refuse_rereading, with_kwargs=True):
        (want,) = _generate(model, tokens, 1, cache=own).logits
    del own  # the Step makes a cache as large
    return step(tokens[-1:], length - 1, plain)[0], want


class _Rereads(Exception):
    """`generate` has dropped its cache, to read the whole text again."""


def _refuse_rereading(_: object, __: object, inputs: dict[str, Any]) -> None:
    if inputs["input_ids"].shape[1] > 1:
        raise _Rereads


def _generate(model: Any, tokens: Tensor, count: int, **inputs: Any) -> Any:
    return model.generate(
        tokens[None],
        attention_mask=torch.ones_like(tokens)[None],
        max_new_tokens=count,
        output_logits=True,
        return_dict_in_generate=True,
        **inputs,
    )


def same(got: Tensor, want: Tensor) -> bool:
    return error(got.numpy(), want.flatten().numpy()) <= _TOLERANCE
