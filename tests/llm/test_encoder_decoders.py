import functools
from types import SimpleNamespace

import pytest
import torch
import transformers

import castiron
from castiron._cli import main
from castiron._ir.quantised import GROUP
from castiron._quantise.rounding import by_group
from llm.small_models import byte_tokenizer, save_tokenizer

CONTEXT = 160  # past the distance at which T5's positions stop differing
_TOKENS = {"vocab_size": 258, "eos_token_id": 256, "pad_token_id": 257}
_T5 = {"d_model": 32, "d_kv": 8, "d_ff": 48, "num_heads": 2, "num_layers": 1}
_T5 |= {"decoder_start_token_id": 257, "initializer_factor": 2.0}
_BART = {"d_model": 32, "init_std": 0.4, "bos_token_id": 0, "decoder_start_token_id": 256}
_BART |= {"encoder_layers": 1, "encoder_attention_heads": 2, "encoder_ffn_dim": 48}
_BART |= {"decoder_layers": 2, "decoder_attention_heads": 4, "decoder_ffn_dim": 48}
_BART |= {"max_position_embeddings": CONTEXT, "forced_eos_token_id": 256}
# As bart-large-cnn's, but with a likely end, so that beams end at different lengths.
_SUMMARIES = {"num_beams": 4, "length_penalty": 2.0, "early_stopping": True, "min_length": 5}
_SUMMARIES |= {"no_repeat_ngram_size": 3, "forced_bos_token_id": 0, "max_length": 24}
_SUMMARIES |= {"sequence_bias": [[[256], 3.0]]}
PROMPTS = ["a", "Cast iron is hard.", "It rusts, and it breaks. " * 6 + "0123456789"]


@pytest.fixture(scope="module")
def compiled(tmp_path_factory):
    @functools.cache
    def make(kind, **options):
        folder, is_t5 = tmp_path_factory.mktemp(kind), "t5" in kind
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(kind, **_TOKENS, **_T5 if is_t5 else _BART)
        if kind == "m2m_100":  # its positions count on from the padding token
            config.pad_token_id = 1
        model = transformers.AutoModelForSeq2SeqLM.from_config(config).eval()
        model.generation_config.update(**_SUMMARIES if kind == "bart" else {"max_length": 24})
        model.save_pretrained(folder)
        save_tokenizer(folder, None)
        castiron.compile(folder, context=CONTEXT, **options).save(file := str(folder / "a.iron"))
        return SimpleNamespace(model=model, file=file, ours=castiron.llm.load(file, threads=1))

    return make


def check(made, prompt, **settings):
    stream = made.ours.generate(prompt, **settings)
    text = "".join(stream)
    want = made.model.generate(torch.tensor([stream.prompt_tokens]), **settings)[0, 1:].tolist()
    assert stream.tokens == want
    assert text == byte_tokenizer().decode(want)
    return stream


@pytest.mark.parametrize("prompt", PROMPTS, ids=len)
@pytest.mark.parametrize("kind", ["bart", pytest.param("t5", marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"num_beams": 1, "min_new_tokens": CONTEXT - 1, "max_new_tokens": CONTEXT - 1},
        {"num_beams": 1, "encoder_repetition_penalty": 3.0, "encoder_no_repeat_ngram_size": 2},
        {"num_beams": 2, "early_stopping": False, "length_penalty": 0.5},
        {"num_beams": 8, "early_stopping": "never", "renormalize_logits": True},
    ],
)
def test_the_text_is_that_of_transformers(compiled, kind, prompt, settings):
    check(compiled(kind), prompt, **settings)


def test_streams_that_run_together_give_what_they_would_alone(compiled):
    ours = compiled("bart").ours
    calls = [(prompt, {"num_beams": beams}) for prompt in PROMPTS for beams in (1, 3)]
    alone = ["".join(ours.generate(prompt, **settings)) for prompt, settings in calls]
    streams = [ours.generate(prompt, **settings) for prompt, settings in calls]
    firsts = [next(stream) for stream in streams]
    assert [x + "".join(stream) for x, stream in zip(firsts, streams, strict=True)] == alone


def test_sampling_turns_the_models_beams_off(compiled):
    ours = compiled("bart").ours
    texts = ["".join(ours.generate("Iron", temperature=2.0, seed=seed)) for seed in (0, 0, 1)]
    assert texts[0] == texts[1] != texts[2]


def test_a_search_says_why_it_ended(compiled):
    generate = functools.partial(compiled("bart").ours.generate, "Iron", forced_eos_token_id=None)
    for reason, limit in (("max_tokens", {"max_tokens": 3}), ("max_time", {"max_time": 1e-9})):
        stream = generate(logprobs=0, **limit)
        list(stream)
        assert (stream.reason, len(stream.logprobs)) == (reason, len(stream.tokens))
    list(stream := generate(num_beams=8, max_length=None, min_new_tokens=999))
    assert stream.reason == "context"


@pytest.mark.parametrize(
    ("prompt", "settings", "message"),
    [
        ("a" * (CONTEXT + 1), {}, "the context holds 160"),
        ("a", {"num_beams": 9}, "from 1 to 8"),
        ("a", {"num_beams": 2, "temperature": 1.0}, "no sampling"),
        ("a", {"length_penalty": "long"}, "length_penalty must be"),
        ("a", {"num_beam_groups": 2}, "no groups"),
    ],
)
def test_bad_calls_are_refused(compiled, prompt, settings, message):
    with pytest.raises(castiron.InputError, match=message):
        compiled("bart").ours.generate(prompt, **settings)


def test_the_command(compiled, capsys):
    made, letters = compiled("bart"), f"suppress_tokens={list(range(94, 256))}"
    assert main(["generate", made.file, "--prompt", "Iron", "--set", letters]) == 0
    want = "".join(made.ours.generate("Iron", suppress_tokens=range(94, 256)))
    assert capsys.readouterr().out == f"{want}\n"


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["mt5", "umt5", "mbart", "marian", "pegasus", "m2m_100"])
def test_other_architectures(compiled, kind):
    for prompt in PROMPTS:
        check(compiled(kind), prompt)
        check(compiled(kind), prompt, num_beams=3)


@pytest.mark.slow
def test_a_quantised_model_starts_as_one_with_rounded_weights_does(compiled):
    made = compiled("bart", quantize="w8")
    for weight in (x.data for x in made.model.parameters() if x.ndim == 2):
        whole, scales = by_group(weight, 8)
        weight.copy_(whole * scales.float().repeat_interleave(GROUP, 1)[:, : weight.shape[1]])
    for prompt in PROMPTS:
        check(made, prompt, max_new_tokens=3, min_length=0)
