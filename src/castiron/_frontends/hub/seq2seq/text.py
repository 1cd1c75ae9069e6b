"""Captures an encoder-decoder for text, as `encode`, `decode`, and `decode_beams` for a batch."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
import transformers
from torch import Tensor
from torch.export import Dim

from castiron._frontends.hub import pretrained
from castiron._frontends.hub.architectures import read_config
from castiron._frontends.hub.seq2seq.agreement import Agreement, seeded_tokens
from castiron._frontends.hub.seq2seq.capturing import capture_step, for_one_token, sharing_state
from castiron._frontends.hub.seq2seq.loading import (
    OTHER_ANSWERS,
    Captured,
    refusal,
    start_token,
    stepping,
)
from castiron._frontends.hub.seq2seq.steps import Branch, Encode, Layout
from castiron.llm._beams import ROWS_PER_TOKEN, Beams
from castiron.llm._settings import why_not_followed

_MOST_BEAMS = 8  # unless the model asks for more


def capture_methods(source: str, context: int | None, cache_type: str) -> Captured:
    config = read_config(source)
    context = pretrained.checked_context(context, config.get_text_config())
    tokenizer = pretrained.load_tokenizer(source)
    model = pretrained.load_weights(source, config, transformers.AutoModelForSeq2SeqLM)
    start, own = start_token(source, model), model.generation_config
    contents = pretrained.take_contents(model, tokenizer, context)
    stated = {name: x for name in Beams._fields if (x := getattr(own, name, None)) is not None}
    contents = replace(contents, settings=contents.settings | stated, decoder_start=start)

    prompt, text = seeded_tokens(model, 7), seeded_tokens(model, 5, seed=1)
    text[0] = start
    rows, beams = ROWS_PER_TOKEN * context, max(_MOST_BEAMS, stated.get("num_beams", 1))
    with stepping(source, config):
        layout = Layout.of(model, prompt, start)
        if {shape[2] for shape in layout.cross} != {len(prompt)}:
            raise refusal(source, config, "its decoder does not attend to each token of a prompt")
        encode, branch = Encode(model, layout, start), Branch(model, layout)
        agreement = Agreement(model, prompt, text, lambda method: _read(method, prompt, text))
        steps = {"encode": encode, "decode": branch, "decode_beams": branch}
        if not agreement.holds_for(steps, layout.zeros(4 * len(text), context, torch.float32)):
            raise refusal(source, config, OTHER_ANSWERS)

    cache = layout.zeros(rows, context, getattr(torch, cache_type))
    length, batch = Dim.DYNAMIC(min=1, max=context), Dim.DYNAMIC(min=1, max=beams)
    places = torch.tensor([[0, 3, 1, 5], [0, 3, 2, 4], [0, 6, 8, 7]])
    sizes = ({0: batch}, {0: batch, 1: Dim.DYNAMIC(min=2, max=context)}, {0: length})
    several = capture_step(branch, (text[1:4], places, prompt), sizes, cache)
    methods = {
        "encode": capture_step(encode, (prompt,), ({0: length},), cache),
        "decode": for_one_token(several, text[1:2], places[:1], prompt),
        "decode_beams": several,
    }
    notes = []
    if problem := why_not_followed({k: v for k, v in contents.settings.items() if k not in stated}):
        notes.append(f"The model's generation config asks for too much: {problem}.")
    return Captured(sharing_state(methods), contents.attachments(), agreement.check, notes)


def _read(
    method: Callable[[str], Any], prompt: Tensor, text: Tensor
) -> Iterator[tuple[int, Tensor]]:
    """Every other token is read beside a beam that is then dropped."""
    yield 0, method("encode")(prompt)
    for at in range(1, len(text)):
        rows = 2 * torch.arange(at + 1).repeat(2, 1)
        rows[0, -1] += 1
        if at % 2:
            yield at, method("decode_beams")(text[at - 1 : at + 1], rows, prompt).chunk(2)[1]
        else:
            yield at, method("decode")(text[at : at + 1], rows[1:], prompt)
