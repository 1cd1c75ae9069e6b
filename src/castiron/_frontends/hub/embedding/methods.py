"""Captures a model as two methods: `batch` for short texts of one length, and `single` for any.

One method for both would need an arena for a whole batch of the longest texts.
"""

import contextlib
import os
from dataclasses import replace

import torch
from torch import Tensor
from torch.export import Dim

from castiron._frontends.hub.embedding import pretrained
from castiron._frontends.hub.embedding.agreement import SENTENCES, tokens_of, why_not_alike
from castiron._frontends.hub.embedding.network import Network
from castiron._frontends.torch.capture import capture
from castiron._frontends.torch.model import TorchModel
from castiron._frontends.torch.size_coverage import capture_model
from castiron._frontends.torch.sources import open_source
from castiron._ir.sizes import Size, Symbol, symbols
from castiron._passes.specialise_sizes import specialise_sizes
from castiron._support.errors import CompileError
from castiron.llm._embedding.contents import BATCH, SINGLE, EmbeddingContents
from castiron.llm._embedding.models import tokenizer_for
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
    tokenizer, network = tokenizer_for(contents), Network(model, is_cross_encoder)
    if reason := why_not_alike(model, network, tokenizer, contents):
        raise pretrained.unsupported(source, reason)
    if not contents.truncates:
        notes.append(
            f"The model reads more than {contents.max_tokens} tokens, and the program will refuse "
            "a text that has more. Give a context to choose a length at which texts are cut."
        )

    example = _example(tokenizer, contents)
    traced = _capture(network, example, contents.max_tokens)
    (count,), (length,) = map(symbols, traced.graph.inputs[0].shape)

    def method(sizes: dict[Symbol, Size], rows: slice) -> TorchModel:
        source = replace(traced.source, example=(tuple(x[rows] for x in example), {}))
        return replace(traced, graph=specialise_sizes(traced.graph, sizes), source=source)

    short = Symbol(length.name, length.lower, min(length.upper, _LONGEST_IN_BATCH))
    methods = {BATCH: method({length: short}, slice(None)), SINGLE: method({count: 1}, slice(1))}
    return methods, contents.attachments(), notes


def _example(tokenizer: TextTokenizer, contents: EmbeddingContents) -> tuple[Tensor, ...]:
    """Real text, since the cost of quantising is measured on it."""
    items = [SENTENCES, SENTENCES[::-1]] if contents.is_cross_encoder else SENTENCES
    ids, types, unpooled = zip(*tokens_of(tokenizer, items, ""), strict=True)
    length = min(_LONGEST_IN_BATCH, *map(len, ids))
    cut = (torch.tensor([row[:length] for row in rows]) for rows in (ids, types))
    return *cut, torch.tensor(unpooled)


def _capture(network: Network, example: tuple[Tensor, ...], limit: int) -> TorchModel:
    """One export serves most models. Covering every size would add several, for the sizes of 1.

    Verification tries those sizes.
    """
    texts, tokens = Dim("texts", min=1, max=_MOST_TEXTS), Dim("tokens", min=1, max=limit)
    sizes = ({0: texts, 1: tokens}, {0: texts, 1: tokens}, {0: texts})
    with contextlib.suppress(CompileError):
        (traced,) = capture([open_source(network, example, None, sizes)], None)
        if not traced.graph.guards:
            return traced
    return capture_model(network, example, None, sizes, None)
