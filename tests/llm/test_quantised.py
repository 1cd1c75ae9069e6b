"""Quantised language models, with their two methods, for several targets."""

import pytest
import torch

import castiron
from castiron._frontends.hub.own_text import own_texts
from castiron._quantise import gptq, rounding
from castiron._reference.answers import decibels
from castiron._runtime.program import describe
from llm.small_models import save_model, save_tokenizer


@pytest.mark.slow
def test_targets_that_pack_alike_share_the_weights_of_both_methods(tmp_path):
    settings = {"num_hidden_layers": 1, "initializer_range": 0.1, "hidden_size": 64}
    model, tokens = save_model(tmp_path, "llama", **settings), torch.arange(20)
    save_tokenizer(tmp_path)
    targets = ["x86_64-v3+vnni", "x86_64-v3"]
    program = castiron.compile(tmp_path, context=20, quantize="w4", target=targets)
    first, second = describe(program).bundle.builds
    assert [first.target, second.target] == targets and first.weights is second.weights
    assert first.weights.size < 1.25 * model.num_parameters()  # a second packing gives over 1.4
    with torch.no_grad():
        want = model(tokens[None]).logits[0].numpy()
    assert decibels(program(tokens[:19], 0).numpy(), want[18]) > 12
    assert decibels(program.method("decode")(tokens[19:], 19).numpy(), want[19]) > 12


def test_a_model_writes_the_same_texts_each_time_and_leaves_the_seed_alone(tmp_path):
    model = save_model(tmp_path, "llama", num_hidden_layers=1)
    model.generation_config.eos_token_id = None  # as after `take_contents`
    before = torch.get_rng_state()
    texts = own_texts(model, 12)
    assert torch.equal(before, torch.get_rng_state())
    assert texts.shape == (11, 12) and torch.equal(texts, own_texts(model, 12))
    with torch.no_grad():
        chances = model(texts).logits[:, :-1].softmax(-1)
    drawn = chances.gather(2, texts[:, 1:, None])
    assert drawn.mean() > 10 / 258 and (drawn[..., 0] < chances.amax(2)).any()


class Enough(Exception):
    pass


@pytest.mark.parametrize("kind", ["gpt2", pytest.param("llama", marks=pytest.mark.slow)])
def test_w4_fits_each_layer_once_to_all_tokens_for_both_methods(kind, tmp_path, monkeypatch):
    save_model(tmp_path, kind, num_hidden_layers=1)
    save_tokenizer(tmp_path)
    seen, plain_bits, fit, plain = [], set(), gptq.by_group, rounding.by_group

    def stop(*_):
        raise Enough

    monkeypatch.setattr(gptq, "by_group", lambda *xs: seen.append(xs[1:]) or fit(*xs))
    monkeypatch.setattr(
        rounding, "by_group", lambda w, bits: plain_bits.add(bits) or plain(w, bits)
    )
    monkeypatch.setattr("castiron._driver.pipeline._compiled", stop)
    with pytest.raises(Enough):
        castiron.compile(tmp_path, context=32, quantize="w4")
    assert [len(exact) for exact, _ in seen] == [128] * (4 if kind == "gpt2" else 7)
    assert torch.equal(*seen[0]) and 10 < decibels(*(x.numpy() for x in seen[-1])) < 40
    assert plain_bits == {8}  # the embedding's
