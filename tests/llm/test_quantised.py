"""Quantised language models, with their two methods, for several targets."""

import pytest
import torch

import castiron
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
