"""Compares the Step with transformers' `generate`, which runs the model on a cache of its own.

Verification trusts the Step, so this is what ties a program to the model as it is.
"""

import bisect
import contextlib
from typing import Any

import torch
from torch import Tensor

from castiron._frontends.hub.stepper import Step, Stepper
from castiron._frontends.torch.advice import summary
from castiron._reference.answers import error

_TOLERANCE = 1e-3  # rounding is far below it, and a lost token far above


@torch.no_grad()
def why_not_steppable(model: Any, step: Step, prompt: Tensor) -> str | None:
    """Reads a short prompt in two parts, and then the tokens that `generate` puts after it."""
    try:
        made = _generate(model, prompt, 3)
        tokens, cut = made.sequences[0], len(prompt) - 2
        stepper = Stepper(step, len(tokens), torch.float32)
        stepper(prompt[:cut], 0)
        got = [stepper(prompt[cut:], cut)]
        got += (stepper(tokens[at : at + 1], at) for at in range(len(prompt), len(tokens) - 1))
    except Exception as failure:
        return f"it does not run with a plain cache ({summary(failure)})"
    if not stepper.cache or not all(map(_same, got, made.logits)):
        return "its answers change when it reads a text in parts"
    return None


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
        with contextlib.suppress(_Rereads):  # what comes of that shows a token later
            return _same(*_logits_after_seeded_rows(model, step, prompt, tried))
    return False


def _logits_after_seeded_rows(
    model: Any, step: Step, prompt: Tensor, length: int
) -> tuple[Tensor, Tensor]:
    """The Step's and the model's. Reading a long text to fill their caches could take hours."""
    own = _generate(model, prompt[:1], 1).cache
    shapes, generator = step.cache_shapes(length), torch.Generator().manual_seed(0)
    keys = {x: torch.randn(x, generator=generator) for x in dict.fromkeys(shapes[::2])}
    # Values this large let one row more or less show in the logits.
    values = {x: length * torch.randn(x, generator=generator) for x in dict.fromkeys(shapes[1::2])}
    plain = [(values if at % 2 else keys)[shape] for at, shape in enumerate(shapes)]
    for layer, *seeded in zip(own.layers, plain[::2], plain[1::2], strict=False):
        layer.reset()
        layer.update(*(each[:, :, :-1] for each in seeded))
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


def _same(got: Tensor, want: Tensor) -> bool:
    return error(got.numpy(), want[0].numpy()) <= _TOLERANCE
