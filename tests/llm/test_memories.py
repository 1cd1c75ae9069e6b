"""Windows, convolutions and recurrent states stay right across chunks, turns and prompts."""

import functools
import itertools
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from checking import assert_same
from server.serving import serving

import castiron
from castiron._frontends.hub.lengths import why_not_steppable
from castiron._frontends.hub.stepper import Step
from castiron._runtime.program import describe, poison
from castiron._server.writer import Writer
from castiron.llm import LanguageModel
from llm.small_models import greedy, save_tokenizer
from sweep.causal.check import check
from sweep.causal.seeded import save_model

TOKENS = torch.randint(256, (600,), generator=torch.Generator().manual_seed(0))


def logits(model, tokens):
    with torch.no_grad():
        return model(tokens[None]).logits[0]


@pytest.fixture(scope="module")
def seeded(tmp_path_factory):
    @functools.cache
    def make(kind, quantize=None):
        # With louder weights, PyTorch's own Mamba is 1e-4 from its float64 self.
        model = save_model(folder := tmp_path_factory.mktemp(kind), kind, scale=0.2)
        save_tokenizer(folder)
        program = castiron.compile(folder, context=len(TOKENS), quantize=quantize)
        return SimpleNamespace(model=model, program=program)

    return make


@pytest.fixture
def mamba(seeded):
    """Its own code for many tokens would ignore the state that it is given."""
    return seeded("mamba")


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
    model, first = LanguageModel(mamba.program), TOKENS[:20].tolist()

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


# The first has a recurrent state, and the second has experts and a ring.
MEMORIES = [("mamba",), ("gpt_oss",)]
MEMORIES += [pytest.param((x, "w4"), marks=pytest.mark.slow) for x in ("gpt_oss", "qwen3_next")]


@pytest.mark.parametrize("made", MEMORIES, ids="-".join)
def test_streams_in_a_batch_have_the_bits_of_each_alone(seeded, made):
    def opened(model, start, end):
        return model.generate(TOKENS[start:end].tolist(), max_tokens=12, logprobs=2)

    program, parts = seeded(*made).program, [(0, 522), (0, 1), (0, 30), (7, 30), (40, 590)]
    alone = [opened(LanguageModel(program), *part) for part in parts]
    assert all(map(list, alone)) and len({x for stream in alone for x in stream.tokens}) > 20
    model = LanguageModel(program.clone(threads=2))
    for order in (1, -1):  # the second time, the caches hold other texts
        streams = [opened(model, *part) for part in parts[::order]]
        list(itertools.zip_longest(*streams))
        assert [x.logprobs for x in streams] == [x.logprobs for x in alone[::order]]


@pytest.mark.parametrize("made", MEMORIES, ids="-".join)
def test_served_chats_that_go_on_or_go_back_have_the_text_of_each_alone(seeded, made):
    def chat(*texts):
        roles = itertools.cycle(("user", "assistant"))
        return [{"role": role, "content": x} for role, x in zip(roles, texts, strict=False)]

    def ask(messages):
        create = server.client.chat.completions.create
        answer = create(model="m", messages=messages, logprobs=True, **options)
        (choice,), cached = answer.choices, answer.usage.prompt_tokens_details.cached_tokens
        return (choice.message.content, [x.logprob for x in choice.logprobs.content]), cached

    def alone(messages):
        stream = LanguageModel(program).generate(messages, logprobs=0, **options)
        return "".join(stream), pytest.approx([x.logprob for x in stream.logprobs], abs=1e-4)

    program, long = seeded(*made).program, "Tell me of cast iron. " * 24
    # Only printable ASCII, so that an answer is read back as the same tokens.
    options = {"max_tokens": 8, "logit_bias": dict.fromkeys(range(94), 50)}
    first, has_state = chat(long), made[0] != "gpt_oss"
    # A next turn, an edit near the end, and one before what a ring has kept.
    chats = [first, chat(long, alone(first)[0], "More"), chat(f"{long}?"), chat("Tell us")]
    want = tuple(map(alone, chats))
    with serving({"m": Writer(LanguageModel(program))}) as server:
        answers, cached = zip(*map(ask, chats), strict=True)
        assert answers == want and all(want.count(x) == 1 for x in answers)
        assert [count > len(long) for count in cached] == [False, True, not has_state, False]
        assert cached[-1] == 0
        with ThreadPoolExecutor(len(chats)) as pool:
            assert tuple(answer for answer, _ in pool.map(ask, chats)) == want


def test_no_token_gets_a_copy_of_its_experts(seeded):
    made = seeded("gpt_oss")
    config, (prefill, _) = made.model.config, describe(made.program).routines
    one_matrix = 4 * config.hidden_size * config.intermediate_size
    assert prefill.arena_bytes < 512 * one_matrix


@pytest.mark.parametrize(
    "kind", ["gpt_oss", "lfm2", "qwen3_5_text", "falcon_h1", "qwen4_text", "mllama"]
)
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


@pytest.mark.parametrize(
    ("kind", "cause"),
    [
        ("minimax", "a cache of another kind .MiniMaxCache"),
        ("xlm", "the whole text again for each token"),
        ("gemma4_assistant", "transformers itself cannot continue a text with it"),
        ("zamba2", "code for a prompt computes another state"),  # only that clamps its time step
        ("recurrent_gemma", "state in its modules' own attributes"),
    ],
)
def test_another_kind_of_memory_is_refused_with_its_cause(tmp_path, kind, cause):
    save_model(tmp_path, kind)
    with pytest.raises(castiron.CompileError, match=cause):
        castiron.compile(tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(
    "kind", ["qwen3_moe", "gpt_oss", "lfm2", "qwen3_5_text", "deepseek_v32", "minimax_m3_vl_text"]
)
def test_the_sweep_passes(kind):
    found = check(kind)
    assert (found.outcome, found.cause) == ("passes", "") and found.distinct_tokens >= 8
