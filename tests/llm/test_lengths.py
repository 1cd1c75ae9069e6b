"""Where a model changes with the length of its text, the context ends."""

import pytest
import torch
from transformers.models.llama.modeling_llama import LlamaAttention

import castiron
from castiron._frontends.hub.lengths import longest_agreement, why_not_steppable
from castiron._frontends.hub.stepper import Step
from llm.small_models import greedy, save_model, save_tokenizer

SMALL = {"intermediate_size": 48, "num_key_value_heads": 2, "head_dim": 8, "eos_token_id": None}
FAINT = {"initializer_range": 0.02}


def longrope(original, factor=4.0):
    factors = {"short_factor": [1.0] * 4, "long_factor": [factor] * 4, "factor": 4.0}
    length = {"original_max_position_embeddings": original}
    return length | {"rope_parameters": {"rope_type": "longrope", **factors, **length}}


def dynamic(original):
    parameters = {"rope_type": "dynamic", "factor": 4.0}
    return {"max_position_embeddings": original, "rope_parameters": parameters}


@pytest.mark.parametrize(
    ("kind", "settings", "context", "want"),
    [
        ("phi3", longrope(19), 64, 19),
        ("phi3", longrope(32), 32, 32),
        ("phi3", longrope(32), 33, 32),
        ("phi3", longrope(4096, 1.1) | FAINT, 8192, 4096),
        ("phi3", {"original_max_position_embeddings": 19}, 20, 20),  # it rereads, to no effect
        ("phi3", {"sliding_window": 12}, 64, 64),
        ("llama", longrope(21), 64, 21),
        ("llama", dynamic(24), 24, 24),
        ("llama", {"rope_parameters": {"rope_type": "yarn", "factor": 4.0}}, 1024, 1024),
        ("llama", {"sliding_window": 12}, 64, 12),
        ("llama", {"sliding_window": 2047} | FAINT, 2048, 2047),
        ("llama", {"attention_chunk_size": 17}, 64, 17),
        ("gemma", {"sliding_window": 9}, 64, 9),
        ("moshi", {"sliding_window": 12, "ffn_dim": 48}, 64, 12),
        ("mistral", {"sliding_window": 3}, 64, 64),
        ("gemma2", {"sliding_window": 12}, 4096, 4096),
        ("roberta", {"is_decoder": True, "pad_token_id": 1}, 64, 64),
    ],
)
def test_the_longest_text_with_the_models_own_answers(tmp_path, kind, settings, context, want):
    model, prompt = save_model(tmp_path, kind, **SMALL | settings), torch.arange(5) + 9
    step = Step(model, prompt)
    assert why_not_steppable(model, step, prompt) is None
    assert longest_agreement(model, step, prompt, context) == want


@pytest.mark.parametrize(
    ("kind", "settings", "is_capped"),
    [
        ("phi3", longrope(24), True),
        ("llama", {"sliding_window": 24}, True),
        ("llama", dynamic(24), False),
    ],
)
def test_the_text_is_right_to_the_end_of_the_context(tmp_path, caplog, kind, settings, is_capped):
    model = save_model(tmp_path, kind, num_hidden_layers=1, **SMALL | settings)
    tokenizer = save_tokenizer(tmp_path)
    ours = castiron.llm.LanguageModel(castiron.compile(tmp_path))
    assert ours.context == 24
    assert ("The context is 24 tokens, not 1024" in caplog.text) == is_capped
    stream = ours.generate("Once")
    assert list(stream) and stream.tokens == greedy(model, tokenizer.encode("Once"), 21)
    with pytest.raises(castiron.CompileError, match=r"at most (the model's )?24"):
        castiron.compile(tmp_path, context=25)


def test_code_that_only_a_long_text_runs_ends_the_context(tmp_path, monkeypatch):
    def forward(self, *args, cache, attend=LlamaAttention.forward, **kwargs):
        y, weights = attend(self, *args, cache=cache, **kwargs)
        return -y if cache.get_seq_length() > 20 else y, weights

    monkeypatch.setattr(LlamaAttention, "forward", forward)
    save_model(tmp_path, "llama", num_hidden_layers=1)
    save_tokenizer(tmp_path)
    with pytest.raises(castiron.CompileError, match="past 20 tokens, its code takes another path"):
        castiron.compile(tmp_path, context=64)


@pytest.mark.parametrize("window", [4, 7])
def test_a_window_too_short_for_any_context_is_refused(tmp_path, window):
    save_model(tmp_path, "llama", sliding_window=window)
    save_tokenizer(tmp_path)
    with pytest.raises(castiron.CompileError, match="Cannot generate text"):
        castiron.compile(tmp_path)
