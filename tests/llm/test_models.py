"""Several architectures go through the one compiler, and generate what transformers does."""

import shlex
from importlib import metadata

import numpy as np
import pytest
import torch
import transformers
from checking import assert_same

import castiron
from castiron._cli import main
from castiron._runtime.program import describe, poison
from llm.small_models import CONTEXT, SETTINGS, greedy, save_model, save_tokenizer


def logits(model, tokens):
    with torch.no_grad():
        return model(torch.as_tensor(tokens)[None]).logits[0]


@pytest.mark.parametrize("kind", SETTINGS)
def test_greedy_output_is_that_of_transformers(compiled, kind):
    made = compiled(kind)
    model = castiron.llm.load(made.file)
    for prompt in ("Once upon a time", "?"):
        want = greedy(made.model, made.tokenizer.encode(prompt), 64)
        stream = model.generate(prompt, max_tokens=64)
        assert "".join(stream) == made.tokenizer.decode(want, skip_special_tokens=True)
        assert stream.tokens == want
        assert prompt == "?" or (len(want) == 64 and len(set(want)) > 16), "too easy a text"


@pytest.mark.parametrize("kind", SETTINGS)
def test_both_methods_are_right_from_the_first_position_to_the_last(compiled, kind):
    made = compiled(kind)
    program, tokens = made.program.clone(), torch.randint(256, (CONTEXT,))
    want = logits(made.model, tokens)
    calls = [("prefill", 0, 1), ("decode", 0, 1), ("decode", 1, 2), ("prefill", 2, 514)]
    calls += [("prefill", 514, CONTEXT), ("decode", CONTEXT - 1, CONTEXT), ("decode", 300, 301)]
    for method, start, end in calls:
        poison(program)
        assert_same(program.method(method)(tokens[start:end], start), want[end - 1])
    with pytest.raises(castiron.InputError, match=f"at most the context of {CONTEXT}"):
        program(tokens[:2], CONTEXT - 1)
    with pytest.raises(castiron.InputError, match="position"):
        program.method("decode")(tokens[:1], CONTEXT)


def test_only_a_window_that_can_bind_keeps_its_mask(compiled):
    def masks(kind):
        routines = describe(compiled(kind).program).routines
        return [sum("where" in layer.operators for layer in each.layers) for each in routines]

    assert masks("llama") == masks("gpt2") == [0, 0]
    assert masks("gemma3_text") == [1, 0]


def test_decoding_copies_no_cache_and_makes_the_rotary_tables_once(llama):
    described = describe(llama.program)
    assert [method.name for method in described.methods] == ["prefill", "decode"]
    config = llama.model.config
    one_layers_keys = 4 * config.num_key_value_heads * CONTEXT * config.head_dim
    assert described.routines[1].arena_bytes < one_layers_keys / 4
    for routine in described.routines:
        assert sum("cos" in layer.operators for layer in routine.layers) == 1


def test_a_float16_cache_of_one_chunk_from_the_command_line(tmp_path):
    model, file = save_model(tmp_path, "llama", num_hidden_layers=1), str(tmp_path / "llm.iron")
    model.bfloat16().save_pretrained(tmp_path)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
    save_tokenizer(tmp_path)
    assert (
        main(["compile", str(tmp_path), "--context", "40", "--cache", "float16", "-o", file]) == 0
    )
    program, tokens = castiron.load(file), np.arange(40)
    want = logits(model, tokens)[-1].numpy()
    for got in (program(tokens, 0), program.method("decode")(tokens[-1:], 39)):
        # Rounding to 11 bits shows, and is all that does.
        assert 1e-5 < np.abs(got - want).max() / np.abs(want).max() < 1e-2


def test_positions_that_are_learned_with_an_offset(tmp_path):
    """OPT's."""
    model = save_model(tmp_path, "opt", num_hidden_layers=1, ffn_dim=48, word_embed_proj_dim=32)
    tokenizer = save_tokenizer(tmp_path)
    stream = castiron.llm.LanguageModel(castiron.compile(tmp_path, context=40)).generate("?")
    assert list(stream) and stream.tokens == greedy(model, tokenizer.encode("?"), 40)


def refusal(source, **options):
    with pytest.raises(castiron.CompileError) as caught:
        castiron.compile(source, **options)
    return str(caught.value)


def test_what_is_missing_is_named(tmp_path):
    assert "without config.json" in refusal(tmp_path)
    assert "Cannot find or read the model hf:not/a/name" in (said := refusal("hf:not/a/name"))
    assert "'not/a/name'" in said  # the Hub's client was reached, and quotes it
    for kind in ("llama", "gpt2"):
        save_model(tmp_path, kind)
        assert "has no tokenizer" in refusal(tmp_path)
    save_tokenizer(tmp_path)
    weights = tmp_path / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    assert "Cannot read the weights" in refusal(tmp_path)
    save_model(tmp_path, "llama", tie_word_embeddings=False).model.save_pretrained(tmp_path)
    assert "its weights lack lm_head.weight" in refusal(tmp_path)


@pytest.mark.parametrize("installed", [None, "4.57.1", "5.9.0.dev0"])
def test_the_pip_command_gives_all_that_a_language_model_needs(tmp_path, monkeypatch, installed):
    def version(name, real=metadata.version):
        if name == "transformers" and not installed:
            raise metadata.PackageNotFoundError(name)
        return installed if name == "transformers" else real(name)

    monkeypatch.setattr(metadata, "version", version)
    problem, _, command = refusal(tmp_path).partition("Run: pip install ")
    assert (installed or "needs transformers") in problem
    stated = {line.partition(";")[0].strip() for line in metadata.requires("castiron-compiler")}
    names = ("jinja2", "llguidance", "tokenizers", "transformers")
    wanted = {each for each in stated if each.startswith(names)}
    assert set(shlex.split(command)) == wanted and len(wanted) == len(names)


def test_other_kinds_of_model_are_refused(tmp_path):
    transformers.T5Config(architectures=["T5ForQuestionAnswering"]).save_pretrained(tmp_path)
    assert "a t5 model: it is not a decoder" in refusal(tmp_path)
    save_tokenizer(tmp_path)
    for kind, settings in {"bert": {"intermediate_size": 8}, "rwkv": {}}.items():
        save_model(tmp_path, kind, **settings)
        assert f"a {kind} model" in refusal(tmp_path)


def test_wrong_options_are_refused(llama):
    for context in (0, 1025, 64.0):
        assert "at most the model's 1024" in refusal(llama.folder, context=context)
    assert "cache must be float16 or float32" in refusal(llama.folder, cache="int8")
    assert "takes no args" in refusal(llama.folder, outputs=["0"])
    assert "are for a language model" in refusal(torch.nn.ReLU().eval(), context=64)
