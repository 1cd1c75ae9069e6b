"""generation_config.json is followed as in transformers, and arguments override it."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers

import castiron
from castiron._cli import main
from castiron._format.reader import read_bundle
from castiron._frontends.hub import pretrained
from castiron._runtime.program import from_bundle
from castiron.llm import LanguageModel, _settings
from castiron.llm._processors import Processors
from castiron.llm._sampling import Sampler
from llm.small_models import changed, greedy, save_model, save_tokenizer

PROMPT = "Once upon a time, once upon a hill"


@pytest.fixture
def configured(llama, tmp_path):
    """Both models, each read from a folder with these settings. The code is compiled only once."""

    def make(**settings):
        shutil.copytree(llama.folder, tmp_path, dirs_exist_ok=True)
        (tmp_path / "generation_config.json").write_text(json.dumps(settings))
        _, contents = pretrained.load(str(tmp_path), 600)
        changed(llama.program, **vars(contents)).save(tmp_path / "llm.iron")
        theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
        return castiron.llm.load(tmp_path / "llm.iron"), theirs

    return make


def tokens_of(model, prompt=PROMPT, **arguments):
    stream = model.generate(prompt, **arguments)
    list(stream)
    return stream.tokens


def theirs_of(llama, model, prompt=PROMPT, **arguments):
    given = torch.tensor([llama.tokenizer.encode(prompt)])
    made = model.generate(given, tokenizer=llama.tokenizer, **arguments)
    return made[0, given.shape[1] :].tolist()


# From the tokens `t` that come with no settings. Each must change them.
GREEDY = {
    "repetition": lambda t: {"repetition_penalty": 1.8},
    "prompt reward": lambda t: {"encoder_repetition_penalty": 3.0},
    "unigrams": lambda t: {"no_repeat_ngram_size": 1},
    "prompt unigrams": lambda t: {"encoder_no_repeat_ngram_size": 1},
    "bigrams": lambda t: {"no_repeat_ngram_size": 2, "sequence_bias": [[[t[0]], 50.0]]},
    "suppressed": lambda t: {"suppress_tokens": [t[3], t[7], 9999]},
    "not first": lambda t: {"begin_suppress_tokens": [t[0], t[1]]},
    "bad words": lambda t: {"bad_words_ids": [t[4:7], [t[9]], [t[0], t[2]]]},
    "a bad end": lambda t: {"bad_words_ids": [[t[5]]], "eos_token_id": t[5]},
    "biases": lambda t: {"sequence_bias": [[t[2:4], -30.0], [[7], 4.0], [[t[8], 9], 40.0]]},
    "ends": lambda t: {"eos_token_id": [t[9], t[5]]},
    "min_new_tokens": lambda t: {"eos_token_id": [t[2], t[5]], "min_new_tokens": 3},
    "min_length": lambda t: {"eos_token_id": [t[2], t[5]], "min_length": len(PROMPT) + 2},
    "both minimums": lambda t: {"eos_token_id": t[5], "min_length": 99, "min_new_tokens": 1},
    "max_length": lambda t: {"max_length": len(PROMPT) + 6, "max_new_tokens": None},
    "both maximums": lambda t: {"max_length": 3, "max_new_tokens": 6},
    "forced end": lambda t: {"forced_eos_token_id": [9, 5]},
    "decay": lambda t: {"exponential_decay_length_penalty": [4, 1.5], "eos_token_id": 256},
    "max_time": lambda t: {"max_time": 1e-9},
    "one to draw": lambda t: {"do_sample": True, "top_k": 1, "repetition_penalty": 2.0},
    "idle": lambda t: {"top_k": -1, "temperature": 9.0, "custom": 1, "max_new_tokens": 9},
}


@pytest.mark.parametrize("name", GREEDY)
def test_a_setting_gives_the_tokens_of_transformers(llama, configured, name):
    plain = greedy(llama.model, llama.tokenizer.encode(PROMPT), 30)
    ours, theirs = configured(**{"max_new_tokens": 30} | GREEDY[name](plain))
    assert tokens_of(ours) == theirs_of(llama, theirs) != plain


def test_a_forced_first_token_delays_those_suppressed_at_the_start(llama, configured):
    second = greedy(llama.model, [*llama.tokenizer.encode("?"), 5], 1)
    ours, theirs = configured(forced_bos_token_id=5, begin_suppress_tokens=second, max_new_tokens=4)
    assert tokens_of(ours, "?") == theirs_of(llama, theirs, "?")
    assert tokens_of(ours) == theirs_of(llama, theirs)


@pytest.mark.parametrize("stops", ["ab", ["zz", "la"], "hill", "cé", "b<|turn|>"])
def test_the_models_stop_strings_are_part_of_the_text(llama, configured, stops):
    script = llama.tokenizer.encode("labcéb<|turn|>d")
    biases = [[script[: n + 1], 99.0 * n] for n in range(1, len(script))]
    ours, theirs = configured(stop_strings=stops, sequence_bias=biases, max_new_tokens=8)
    stream = ours.generate(PROMPT)
    text = "".join(stream)
    want = {"ab": 2, "hill": 8, "cé": 5, "b<|turn|>": 7}.get(str(stops), 1)
    assert stream.tokens == script[1 : 1 + want]
    assert text == llama.tokenizer.decode(stream.tokens, skip_special_tokens=True)
    assert stream.tokens == theirs_of(llama, theirs)


SAMPLED = [
    {},
    {"top_k": 0, "temperature": 0.6},
    {"top_k": 999, "top_p": 0.8, "temperature": 2.0},
    {"top_k": 7, "top_p": 0.7, "repetition_penalty": 1.3},
    {"top_p": 1e-9},
    {"min_p": 0.1, "temperature": 1.5},
    {"typical_p": 0.4, "top_k": 0},
    {"top_h": 0.6, "temperature": 3.0},
    {"epsilon_cutoff": 0.02},
    {"epsilon_cutoff": 0.99},
    {"eta_cutoff": 0.05, "top_k": 0},
    {"top_h": 0.9, "top_k": 40, "top_p": 0.95, "min_p": 0.01, "typical_p": 0.8, "eta_cutoff": 0.1},
    {"no_repeat_ngram_size": 3, "encoder_no_repeat_ngram_size": 2, "top_k": 0},
    {"remove_invalid_values": True, "renormalize_logits": True, "bad_words_ids": [[3]]},
]


@pytest.mark.parametrize("settings", SAMPLED, ids=str)
def test_tokens_have_the_probabilities_of_transformers(llama, configured, settings):
    ours, theirs = configured(do_sample=True, **settings)
    given = llama.tokenizer.encode(PROMPT + ", o")
    options = {"output_scores": True, "output_logits": True, "return_dict_in_generate": True}
    torch.manual_seed(0)
    made = theirs.generate(torch.tensor([given]), max_new_tokens=12, **options)
    chosen = _settings.resolve(ours._contents.settings, {})
    process, sample = Processors(chosen, len(given), 258), Sampler(chosen, None)
    for step, (logits, scores) in enumerate(zip(made.logits, made.scores, strict=True)):
        so_far = made.sequences[0, : len(given) + step].tolist()
        tokens, shares = sample.candidates(process(so_far, logits[0].numpy()))
        want = scores[0].softmax(0).numpy()
        assert sorted(tokens[shares > 0]) == want.nonzero()[0].tolist()
        np.testing.assert_allclose(shares, want[tokens], rtol=1e-4)


def test_arguments_override_the_file(llama, configured, tmp_path, capsys):
    own = {"do_sample": True, "temperature": 5.0, "repetition_penalty": 1.8, "max_new_tokens": 30}
    ours, theirs = configured(**own)
    want = theirs_of(llama, theirs, do_sample=False)
    assert tokens_of(ours, seed=1) == tokens_of(ours, seed=1) != want
    for arguments in ({"temperature": 0}, {"do_sample": False}, {"top_k": 1}):
        assert tokens_of(ours, **arguments) == want
    assert tokens_of(ours, do_sample=False, temperature=3, max_tokens=9) == want[:9]
    plain = greedy(llama.model, llama.tokenizer.encode(PROMPT), 40)
    for off in (1, None):
        assert tokens_of(ours, temperature=0, repetition_penalty=off, max_tokens=40) == plain
    assert tokens_of(ours, temperature=0, sequence_bias={(7,): 99}, eos_token_id=7) == [7]

    def said(*flags):
        assert (
            main(["generate", str(tmp_path / "llm.iron"), "--raw", "--prompt", PROMPT, *flags]) == 0
        )
        return capsys.readouterr().out

    penalised = said("--temperature", "0")
    assert said("--top-k", "1") == said("--min-p", "1") == penalised != said("--seed", "1")
    assert said("--set", "do_sample=false") == penalised
    assert said("--top-k", "1", "--repetition-penalty", "1") != penalised


@pytest.mark.parametrize(
    ("name", "value", "off"),
    [
        ("num_beams", 4, 1),
        ("penalty_alpha", 0.6, 0),
        ("guidance_scale", 1.5, 1),
        ("token_healing", True, False),
        ("dola_layers", "high", None),
        ("force_words_ids", [[1]], None),
        ("watermarking_config", {"bias": 2.0}, None),
        ("cache_implementation", "quantized", None),
    ],
)
def test_a_setting_that_is_not_followed_must_be_turned_off(llama, configured, name, value, off):
    ours, _ = configured(**{name: value}, max_new_tokens=5)
    with pytest.raises(castiron.InputError, match=f"with {name}=.*--set {name}={off} "):
        ours.generate(PROMPT)
    assert tokens_of(ours, **{name: off}) == greedy(llama.model, llama.tokenizer.encode(PROMPT), 5)


def test_a_compile_keeps_the_settings_and_names_what_it_cannot_follow(tmp_path, caplog):
    model = save_model(tmp_path, "gpt2", num_hidden_layers=1)
    model.generation_config.update(num_beams=3, repetition_penalty=1.5, forced_bos_token_id=3)
    model.save_pretrained(tmp_path)
    tokenizer = save_tokenizer(tmp_path)
    ours = LanguageModel(castiron.compile(tmp_path, context=24))
    assert "cannot generate with num_beams=3" in caplog.text
    model.generation_config.num_beams = 1
    assert tokens_of(ours, "?", num_beams=1) == greedy(model, tokenizer.encode("?"), 24)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"top_kk": 1}, "no setting 'top_kk'"),
        ({"top_k": -1}, "top_k must be"),
        ({"num_beams": 2}, "cannot generate with num_beams=2"),
        ({"repetition_penalty": "1"}, "repetition_penalty must be"),
        ({"bad_words_ids": [1]}, "a list of lists"),
        ({"sequence_bias": [[[258], 1.0]]}, "the token 258, and the model has 258"),
        ({"max_length": len(PROMPT)}, "leaves none of the max_length"),
    ],
)
def test_bad_settings_are_refused_before_any_work(llama, arguments, message):
    with pytest.raises(castiron.InputError, match=message):
        LanguageModel(llama.program).generate(PROMPT, **arguments)


def test_settings_that_leave_no_token_are_an_error(llama):
    with pytest.raises(castiron.RunError, match="rule out every token"):
        tokens_of(LanguageModel(llama.program), suppress_tokens=range(258))


def test_a_file_without_settings_is_greedy_and_samples_from_all_tokens(llama):
    bundle = read_bundle(llama.program._loaded.file)
    stored = json.loads(bundle.attachments["generation.json"])
    del stored["settings"]
    attachments = {**bundle.attachments, "generation.json": json.dumps(stored).encode()}
    old = LanguageModel(from_bundle(replace(bundle, attachments=attachments)))
    new, hot = LanguageModel(llama.program), {"temperature": 9, "seed": 0, "max_tokens": 9}
    assert tokens_of(old, max_tokens=9) == greedy(llama.model, llama.tokenizer.encode(PROMPT), 9)
    assert tokens_of(old, **hot) == tokens_of(new, top_k=0, **hot) != tokens_of(new, **hot)
