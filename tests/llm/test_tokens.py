"""From logits to tokens, and from tokens to text."""

import numpy as np
import pytest
from tokenizers import Tokenizer, decoders, models
from transformers import PreTrainedTokenizerBase

import castiron
from castiron.llm._processors import Processors
from castiron.llm._sampling import Sampler
from castiron.llm._text import pieces_of, tidied, until
from llm.small_models import TURN, byte_tokenizer

SHARES = np.array([0.05, 0.5, 0, 0.15, 0.3])


@pytest.mark.parametrize(
    ("temperature", "top_p", "weights"),
    [
        (0, 1, [0, 1, 0, 0, 0]),
        (1e-38, 1, [0, 1, 0, 0, 0]),
        (1, 1, SHARES),
        (1e39, 1, [1, 1, 0, 1, 1]),
        (0.5, 1, SHARES**2),
        (1, 0.81, [0, 0.5, 0, 0.15, 0.3]),
        (1, 0.79, [0, 0.5, 0, 0, 0.3]),
        (0.5, 0.6, [0, 1, 0, 0, 0]),
    ],
)
def test_tokens_are_drawn_in_their_shares(temperature, top_p, weights):
    logits, places = np.full(600, -np.inf, np.float32), [0, 255, 256, 300, 599]
    with np.errstate(divide="ignore"):
        logits[places] = np.log(SHARES) + 100
    sample, draws = (
        Sampler({"do_sample": True, "temperature": temperature, "top_p": top_p}, 0),
        2000,
    )
    got = np.bincount([sample(logits) for _ in range(draws)], minlength=600)[places] / draws
    want = np.array(weights) / np.sum(weights)
    assert np.all(np.abs(got - want) <= 4 * np.sqrt(want * (1 - want) / draws))


def test_a_logit_that_is_not_a_number_is_an_error():
    with pytest.raises(castiron.RunError, match="logit nan"):
        Processors({}, 1, 3)([0], np.array([1, np.nan, 2], np.float32))


def test_a_character_comes_whole_with_its_last_byte():
    tokenizer = byte_tokenizer()
    tokens = tokenizer.encode(f"aé{TURN}漢👋").ids
    assert list(pieces_of(tokenizer, [0], tokens)) == ["a", "é", "漢", "👋"]
    assert list(pieces_of(tokenizer, [0], tokens[:-1])) == ["a", "é", "漢", "\ufffd"]


def test_spaces_survive_a_tokenizer_that_strips_the_first():
    words = ["▁one", "▁two", "<0xC3>", "<0xA9>", "<0xE6>", "<0xBC>", "<0xA2>"]
    tokenizer = Tokenizer(models.BPE({word: i for i, word in enumerate(words)}, []))
    tokenizer.add_special_tokens([TURN])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    pieces = pieces_of(tokenizer, [0], [1, 7, 0, 2, 3, 4, 5, 6, 1])
    assert list(pieces) == [" two", " one", "é", "漢", " two"]


@pytest.mark.parametrize(
    ("pieces", "want"),
    [
        (["a", "bE", "N", "Dc", "d"], ["a", "b"]),
        (["aE", "N", "b", "E"], ["a", "ENb", "E"]),
        (["EEN", "D"], ["E"]),
        (["a!bEND"], ["a"]),
    ],
)
def test_the_start_of_a_stop_is_held_back(pieces, want):
    assert list(until(pieces, ["END", "!"])) == want


def test_spaces_are_tidied_alike_however_a_text_is_cut():
    random, parts = np.random.default_rng(0), [" ", " ", "'", ".", ",", "n", "'t", "s", "r", "e"]
    for _ in range(500):
        pieces = random.choice(parts, 12).tolist()
        want = PreTrainedTokenizerBase.clean_up_tokenization(None, "".join(pieces))
        assert "".join(tidied(pieces)) == want
    assert list(tidied(["a", " b", " ", ".", " "])) == ["a", " b", ".", " "]


@pytest.mark.parametrize("count", [1, 50, 1023, 1024])
def test_a_large_vocabulary_keeps_its_top_tokens_and_their_ties(count):
    random = np.random.default_rng(count)
    rounded, rising = random.standard_normal(5000).round(1), np.arange(5000) / 100
    few = np.where(random.random(5000) < 0.004, rounded, -np.inf)
    for scores in map(np.float32, (rounded, rising, few)):
        tokens, _ = Sampler({"do_sample": True, "top_k": count}, 0).candidates(scores)
        wanted = (scores >= np.sort(scores)[-count]) & np.isfinite(scores)
        assert tokens.tolist() == np.flatnonzero(wanted).tolist()
