"""Captures a model as two methods: `batch` for short texts of one length, and `single` for any.

One method for both would need an arena for a whole batch of the longest texts.
"""

import os
from dataclasses import replace

import torch
from torch.export import Dim

from castiron._frontends.hub.embedding import pretrained
from castiron._frontends.hub.embedding.agreement import SENTENCES, tokens_of, why_not_alike
from castiron._frontends.hub.embedding.network import Network
from castiron._frontends.torch.model import TorchModel
from castiron._frontends.torch.size_coverage import capture_model
from castiron._ir.sizes import Size, Symbol, symbols
from castiron._passes.specialise_sizes import specialise_sizes
from castiron.llm._embedding.contents import BATCH, SINGLE
from castiron.llm._embedding.tokens import TextTokenizer

_MOST_TEXTS = 16
_LONGEST_IN_BATCH = 64  # a longer text has enough rows for a GEMM by itself


def capture_methods(
    source: str | os.PathLike[str], is_cross_encoder: bool, context: int | None
) -> tuple[dict[str, TorchModel], dict[str, bytes], list[str]]:
    """The methods, the attachments that running them needs, and notes for the user."""
    source, notes = os.fsdecode(source), []
    model = pretrained.load(source, is_cross_encoder)
    contents = pretrained.contents_of(model, context)
    tokenizer, network = TextTokenizer(contents), Network(model, is_cross_encoder)
    if reason := why_not_alike(model, network, tokenizer, contents):
        raise pretrained.unsupported(source, reason)
    if not contents.truncates:
        notes.append(
            f"The model reads more than {contents.max_tokens} tokens, and the program will refuse "
            "a text that has more. Give a context to choose a length at which texts are cut."
        )

    items = [SENTENCES, SENTENCES[::-1]] if is_cross_encoder else SENTENCES
    rows = tokens_of(tokenizer, items, "")
    shown = min(_LONGEST_IN_BATCH - 1, contents.max_tokens - 1, *(len(row.ids) for row in rows))
    example = (
        torch.tensor([row.ids[:shown] for row in rows]),
        torch.tensor([row.types[:shown] for row in rows]),
        torch.zeros(len(rows), dtype=torch.int64),
    )
    texts, tokens = (
        Dim("texts", min=1, max=_MOST_TEXTS),
        Dim("tokens", min=1, max=contents.max_tokens),
    )
    sizes = ({0: texts, 1: tokens}, {0: texts, 1: tokens}, {0: texts})
    traced = capture_model(network, example, None, sizes, None)
    (count,), (length,) = map(symbols, traced.graph.inputs[0].shape)

    def method(sizes: dict[Symbol, Size], rows: int) -> TorchModel:
        source = replace(traced.source, example=(tuple(x[:rows] for x in example), {}))
        return replace(traced, graph=specialise_sizes(traced.graph, sizes), source=source)

    short = Symbol(length.name, length.lower, min(length.upper, _LONGEST_IN_BATCH))
    methods = {BATCH: method({length: short}, len(rows)), SINGLE: method({count: 1}, 1)}
    return methods, contents.attachments(), notes
