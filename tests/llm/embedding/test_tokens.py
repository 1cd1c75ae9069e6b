"""The tokens are sentence-transformers', for any length of text. Nothing is compiled."""

import itertools

import pytest
import transformers
from sentence_transformers import CrossEncoder

import castiron
from castiron._frontends.hub.embedding.agreement import tokens_of, why_not_alike
from castiron._frontends.hub.embedding.network import Network
from castiron._frontends.hub.embedding.pretrained import contents_of
from castiron.llm._embedding.models import tokenizer_for
from llm.embedding.small_models import (
    cross_encoder,
    embedder,
    plain_bytes,
    save_network,
    word_pieces,
)
from llm.small_models import TEMPLATE

# Around the limit and half of it, past the first guess, and with few tokens for their length.
TEXTS = [
    *(" ".join(itertools.islice(itertools.cycle("abcdefg"), n)) for n in (0, 1, 38, 39, 40, 41)),
    *(" ".join(itertools.islice(itertools.cycle("hijkl"), n)) for n in (78, 79, 80, 81, 82, 1000)),
    " " * 9000 + "of the " * 50 + " " * 9000,
    "to <pad> it </s> <|end|>",
]
PAIR_TEMPLATE = "{% for m in messages %}<{{ m.role }}>{{ m.content | trim }}{% endfor %}\nGood?"


def assert_same_tokens(model, items):
    contents = contents_of(model, None)
    tokenizer = tokenizer_for(contents)
    for prompt in ("", "by "):
        for item, ours in zip(items, tokens_of(tokenizer, items, prompt), strict=True):
            theirs = model.preprocess([item], prompt=prompt)
            assert ours.ids == theirs["input_ids"][0].tolist()
            assert (
                "token_type_ids" not in theirs or ours.types == theirs["token_type_ids"][0].tolist()
            )
    network = Network(model, contents.is_cross_encoder)
    assert why_not_alike(model, network, tokenizer, contents) is None


@pytest.mark.parametrize(
    "tokenizer",
    [
        word_pieces(),
        word_pieces(truncation_side="left", split_special_tokens=True),
        plain_bytes(),
        plain_bytes(chat_template=TEMPLATE),
    ],
)
def test_texts(tokenizer, tmp_path):
    assert_same_tokens(embedder(save_network(tmp_path, "bert", tokenizer)), TEXTS)


@pytest.mark.parametrize(
    "tokenizer",
    [word_pieces(model_max_length=80), word_pieces(False, truncation_side="left"), word_pieces()],
)
def test_pairs(tokenizer, tmp_path):
    pairs = list(itertools.product(TEXTS, repeat=2))
    assert_same_tokens(cross_encoder(tmp_path, "bert", tokenizer), pairs)


def test_pairs_in_a_chat_template(tmp_path):
    tokenizer = plain_bytes(chat_template=PAIR_TEMPLATE)
    tokenizer.add_tokens(["yes", "no"])
    loader = transformers.AutoModelForCausalLM
    model = CrossEncoder(save_network(tmp_path, "qwen3", tokenizer, loader, vocab_size=260))
    assert_same_tokens(model, list(itertools.product(TEXTS[::3], repeat=2)))


def test_only_the_start_of_a_huge_text_is_read(tmp_path):
    tokenizer = tokenizer_for(contents_of(cross_encoder(tmp_path, "bert", word_pieces()), None))
    inner, read = tokenizer._tokenizer, []

    class Counting:
        def encode_batch_fast(self, texts, **options):
            read.extend(map(len, texts))
            return inner.encode_batch_fast(texts, **options)

    tokenizer._tokenizer, huge = Counting(), "of the " * 1_000_000
    assert [len(x.ids) for x in tokenizer.pairs([("a", huge), (huge, huge)], "")] == [81, 81]
    assert sum(read) < len(huge) / 20


def test_the_limit(tmp_path):
    unlimited = word_pieces(model_max_length=10**30)
    roberta = embedder(save_network(tmp_path / "roberta", "roberta", unlimited))
    assert contents_of(roberta, None).max_tokens == 126  # of 128 positions
    with pytest.raises(castiron.CompileError, match="at most the model's 126"):
        contents_of(roberta, 127)

    t5 = embedder(save_network(tmp_path / "t5", "t5", unlimited, max_position_embeddings=-1))
    with pytest.raises(castiron.InputError, match="more than the 8192 tokens"):
        tokenizer_for(contents_of(t5, None)).texts(["a " * 8191], "")
    (cut,) = tokenizer_for(contents_of(t5, 20)).texts(["a " * 8191], "")
    assert len(cut.ids) == 20
