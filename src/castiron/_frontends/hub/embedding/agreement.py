"""Compares the tokenizer and the Network with sentence-transformers' `encode` or `predict`.

Verification trusts the Network, so this is what ties a program to the model as it is.
"""

from collections.abc import Sequence
from typing import Any

import torch

from castiron._frontends.hub.embedding.network import Network
from castiron._frontends.hub.embedding.pretrained import answer
from castiron._frontends.torch.advice import summary
from castiron._reference.answers import error
from castiron.llm._embedding.contents import EmbeddingContents
from castiron.llm._embedding.tokens import TextTokenizer, Tokens

SENTENCES = (
    "The harbour lights came on one by one as the last ferry left for the islands.",
    "How long should fresh pasta be boiled, and does it need salt in the water?",
)
_ODD_TEXT = "  ÉTÉ à Zürich:\t12,5 °C\n東京 ﬁ 🙂 "
_PROMPT = "Find this: "
_TOLERANCE = 1e-3  # rounding is far below it, and a lost token far above


def tokens_of(tokenizer: TextTokenizer, items: Sequence[Any], prompt: str) -> list[Tokens]:
    return (tokenizer.texts if isinstance(items[0], str) else tokenizer.pairs)(items, prompt)


@torch.no_grad()
def why_not_alike(
    model: Any, network: Network, tokenizer: TextTokenizer, contents: EmbeddingContents
) -> str | None:
    short, special = SENTENCES[0], "".join(model.tokenizer.all_special_tokens[:3])
    long = " ".join(SENTENCES * (contents.max_tokens // 16 + 1))
    items: list[Any] = [short, _ODD_TEXT, f"a {special} b", *[long] * contents.truncates]
    if contents.is_cross_encoder:
        items = [*((short, x) for x in items), (items[-1], short), (items[-1], items[-1] + short)]
    for prompt in ("", contents.default_prompt or _PROMPT):
        ours = tokens_of(tokenizer, items, prompt)
        try:
            theirs = [model.preprocess([item], prompt=prompt) for item in items]
            want = answer(model, items[0], prompt)
        except Exception as failure:
            return f"it fails in sentence-transformers ({summary(failure)})"
        if not all(map(_same_tokens, ours, theirs)):
            return "it makes its tokens in a way that castiron cannot repeat"
        try:
            got = network(*(torch.tensor([x]) for x in ours[0]))[0, : contents.dimensions]
        except Exception as failure:
            return f"its modules need more than a text's tokens ({summary(failure)})"
        if got.shape != want.shape or not error(got.numpy(), want) <= _TOLERANCE:
            given = "tokens alone, after a prompt" if prompt else "tokens alone"
            return f"its modules give other answers from a text's {given}"
    return None


def _same_tokens(ours: Tokens, theirs: Any) -> bool:
    is_text = theirs["attention_mask"][0].bool() if "attention_mask" in theirs else slice(None)
    mine = {"input_ids": ours.ids, "token_type_ids": ours.types}
    return all(theirs[name][0][is_text].tolist() == mine[name] for name in mine if name in theirs)
