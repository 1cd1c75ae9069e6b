"""Captures a language model as two methods: `prefill` for many tokens, and `decode` for one."""

import os
from dataclasses import replace
from typing import Any

import torch
from torch.export import Dim

from castiron._answers import error
from castiron._capture import Captured, capture
from castiron._capture.exporting import summary
from castiron._capture.sources import open_source
from castiron._errors import CompileError
from castiron._graph.sizes import symbols
from castiron._passes.fix_sizes import fix_sizes
from castiron.llm import _pretrained
from castiron.llm._contents import CACHE_TYPES
from castiron.llm._stepper import Stepper

_LONGEST_CHUNK = 512  # the arena grows with it
_CACHE_TOLERANCE = 1e-3  # rounding is far below it, and a lost context far above


def capture_methods(
    source: str | os.PathLike[str], context: int | None, cache: str
) -> tuple[dict[str, Captured], dict[str, bytes]]:
    """The methods, and the attachments that generating needs."""
    if cache not in CACHE_TYPES:
        raise CompileError(f"cache must be {' or '.join(CACHE_TYPES)}; got {cache!r}.")
    source = os.fsdecode(source)
    model, contents = _pretrained.load(source, context)
    context, chunk = contents.context, min(contents.context, _LONGEST_CHUNK)
    vocabulary = model.get_input_embeddings().num_embeddings
    tokens = torch.randint(vocabulary, (5,), generator=torch.Generator().manual_seed(0))
    if reason := _why_not_steppable(model, tokens):
        raise _pretrained.unsupported(source, model.config, reason)

    stepper = Stepper(model, context, getattr(torch, cache))
    sizes = ({0: Dim.DYNAMIC(min=1, max=chunk)}, Dim.DYNAMIC(min=0, max=context - 1))
    (traced,) = capture([open_source(stepper, (tokens, 2), None, sizes)], None)
    (count,) = symbols(traced.graph.inputs[0].shape[0])

    def method(example: tuple[Any, ...], **changes: Any) -> Captured:
        return replace(traced, source=replace(traced.source, example=(example, {})), **changes)

    methods = {
        # Verification also tries the longest chunk at this position.
        "prefill": method((tokens, min(2, context - chunk))),
        "decode": method((tokens[:1], 3), graph=fix_sizes(traced.graph, {count: 1})),
    }
    return methods, contents.attachments()


@torch.no_grad()
def _why_not_steppable(model: Any, tokens: torch.Tensor) -> str | None:
    """Verification trusts the Stepper, so this compares that with the model as it is."""
    try:
        stepper = Stepper(model, len(tokens), torch.float32)
        stepper(tokens[:-2], 0)
        got = stepper(tokens[-2:], len(tokens) - 2)
        want = model(tokens[None], use_cache=False).logits[0, -1]
    except Exception as failure:
        return f"it does not run with a plain cache ({summary(failure)})"
    if not stepper.cache or not error(got.numpy(), want.numpy()) <= _CACHE_TOLERANCE:
        return "its answers change when it reads a text in parts"
    return None
