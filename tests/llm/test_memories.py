"""Windows, convolutions and recurrent states stay right across chunks, turns and prompts."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from checking import assert_same

import castiron
from castiron._frontends.hub.lengths import why_not_steppable
from castiron._frontends.hub.stepper import Step
from castiron._runtime.program import describe, poison
from llm.small_models import greedy
from sweep.causal.check import check
from sweep.causal.seeded import save_model

TOKENS = torch.randint(256, (600,), generator=torch.Generator().manual_seed(0))


def logits(model, tokens):
    with torch.no_grad():
        return model(tokens[None]).logits[0]


@pytest.fixture(scope="module")
def mamba(tmp_path_factory):
    """Its own code for many tokens would ignore the state that it is given."""
    model = save_model(folder := tmp_path_factory.mktemp("mamba"), "mamba")
    return SimpleNamespace(model=model, program=castiron.compile(folder, context=len(TOKENS)))


def test_a_recurrent_state_goes_on_or_starts_again(mamba):
    program, want = mamba.program.clone(), logits(mamba.model, TOKENS)
    calls = [("prefill", 0, 3), ("prefill", 3, 515), ("decode", 515, 516), ("prefill", 516, 517)]
    calls += [("decode", 0, 1), ("prefill", 1, 9), ("prefill", 0, 7)]
    for method, start, end in calls:
        poison(program)
        assert_same(program.method(method)(TOKENS[start:end], start), want[end - 1])
    with pytest.raises(castiron.InputError, match="recurrent state cannot go back"):
        program(TOKENS[6:9], 6)
    assert_same(program(TOKENS[7:9], 7), want[8])


def test_a_prompt_that_departs_from_the_state_is_read_again(mamba):
    model, first = castiron.llm.LanguageModel(mamba.program), TOKENS[:20].tolist()

    def answer(prompt, cached):
        stream = model.generate(prompt, max_tokens=8)
        assert list(stream) and stream.tokens == greedy(mamba.model, prompt, 8)
        assert stream.cached_tokens == cached
        return stream.tokens

    answer([*first, *answer(first, 0), 1, 2, 3], 27)
    answer([*first, 4, 5], 0)


def test_only_the_recurrences_are_in_loops(mamba):
    prefill, decode = (x.layers for x in describe(mamba.program).routines)
    edges = [place for place, layer in enumerate(prefill) if layer.operators == ("loop",)]
    starts = [place for place in edges if prefill[place].kernel == "bind a size"]
    ends = [place for place in edges if prefill[place].kernel == "jump"]
    looped = [layer for a, b in zip(starts, ends, strict=True) for layer in prefill[a:b]]
    assert looped and not any("linear" in layer.operators for layer in looped)
    assert not any(layer.operators == ("loop",) for layer in decode)


def test_a_window_goes_back_only_as_far_as_it_has_kept(compiled):
    made = compiled("gemma3_text")
    program, want = made.program.clone(), logits(made.model, TOKENS)
    program(TOKENS[:512], 0)
    assert_same(program(TOKENS[2:514], 2), want[513])
    assert_same(program(TOKENS[514:], 514), want[-1])
    with pytest.raises(castiron.InputError, match="sliding window has dropped"):
        program(TOKENS[87:89], 87)
    assert_same(program.method("decode")(TOKENS[88:89], 88), want[88])
    assert_same(program(TOKENS[:5], 0), want[4])


@pytest.mark.parametrize("kind", ["gpt_oss", "lfm2", "qwen3_5_text", "falcon_h1", "qwen4_text"])
def test_each_kind_of_layer_is_held_in_tensors_of_fixed_size(tmp_path, kind):
    model = save_model(tmp_path, kind)
    step, want = Step(model, TOKENS[:5]), logits(model, TOKENS[:90])
    assert why_not_steppable(model, step, TOKENS[:5]) is None
    step.layout = step.layout.with_rings(context=4096, chunk=30)
    cache = step.layout.zeros(4096, torch.float32)
    assert kind != "gpt_oss" or [x.shape[2] for x in cache] == [53, 53, 4097, 4097]
    for start in range(0, 90, 30):
        with torch.no_grad():
            got, *cache = step(TOKENS[start : start + 30], start, cache)
        assert np.allclose(got, want[start + 29], atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["qwen3_moe", "gpt_oss", "lfm2", "qwen3_5_text", "deepseek_v32"])
def test_the_sweep_passes(kind):
    found = check(kind)
    assert (found.outcome, found.cause) == ("passes", "") and found.distinct_tokens >= 8
