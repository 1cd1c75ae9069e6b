"""Token ids, OpenAI's penalties, log-probabilities, tools and schemas."""

import collections
import copy
import json

import numpy as np
import pytest
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers

from castiron._cli import main
from castiron._frontends.hub import pretrained
from castiron.llm import LanguageModel, _schema
from castiron.llm._text import bytes_of
from llm.small_models import (
    CONTEXT,
    TURN,
    byte_tokenizer,
    changed,
    greedy,
    save_model,
    save_tokenizer,
)

PROMPT = "Once upon a time"
TOOLS = [{"type": "function", "function": {"name": "wiegen", "description": "Größe <in> kg"}}]
SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 6},
        "kind": {"enum": ["Eisen", "Zinn ✓"]},
        "sizes": {"type": "array", "items": {"enum": [1, 12]}, "minItems": 1, "maxItems": 3},
    },
    "required": ["name", "kind", "sizes"],
    "additionalProperties": False,
}


@pytest.fixture
def model(llama):
    return LanguageModel(llama.program)


def finished(stream):
    stream.text = "".join(stream)
    return stream


@pytest.mark.parametrize("kind", [list, tuple, np.array, torch.tensor])
def test_token_ids_are_a_prompt(llama, model, kind):
    ids = [257, 3, 200, 256, 40]
    stream = finished(model.generate(kind(ids), max_tokens=6))
    assert (stream.prompt_tokens, stream.tokens) == (ids, greedy(llama.model, ids, 6))
    assert model.decode(model.encode("Grüß" + TURN), skip_special_tokens=False) == "Grüß" + TURN


@pytest.mark.parametrize(("once", "each"), [(3.0, 0), (0, 1.5), (-4, 0.75)])
@torch.no_grad()
def test_penalties_and_biases_follow_openais_formula(llama, model, once, each):
    text, made, biases = llama.tokenizer.encode(PROMPT), [], {7: 6.0, "90": 5, 256: -100}
    for _ in range(40):
        scores = llama.model(torch.tensor([text + made])).logits[0, -1]
        for token, bias in biases.items():
            scores[int(token)] += bias
        for token, count in collections.Counter(made).items():
            scores[token] -= once + each * count
        made.append(int(scores.argmax()))
    plain = {"max_tokens": 40, "logit_bias": biases}
    stream = model.generate(PROMPT, presence_penalty=once, frequency_penalty=each, **plain)
    assert finished(stream).tokens == made != finished(model.generate(PROMPT, **plain)).tokens


@torch.no_grad()
def test_log_probabilities_are_the_models_own(llama, model):
    options = {"temperature": 3, "seed": 0, "logit_bias": {7: 9}, "max_tokens": 20}
    stream = finished(model.generate(PROMPT, logprobs=3, **options))
    logits = llama.model(torch.tensor([stream.prompt_tokens + stream.tokens[:-1]])).logits
    rows = logits[0, len(PROMPT) - 1 :].log_softmax(-1)
    for entry, token, row in zip(stream.logprobs, stream.tokens, rows, strict=True):
        assert [x.token for x in (entry, *entry.top)] == [token, *row.topk(3).indices.tolist()]
        for each in (entry, *entry.top):
            assert each.logprob == pytest.approx(row[each.token].item(), abs=1e-3)
    assert finished(model.generate(PROMPT, **options)).logprobs == []
    for count, given in ((0, 0), (999, 258)):
        (entry,) = finished(model.generate(PROMPT, max_tokens=1, logprobs=count)).logprobs
        assert len(entry.top) == given


def test_the_bytes_of_tokens_make_up_their_text():
    text, tokenizer = " Grüß\n👋\u00ad" + TURN, byte_tokenizer()
    assert b"".join(bytes_of(tokenizer, x) for x in tokenizer.encode(text).ids) == text.encode()
    pieces = Tokenizer(models.BPE({"▁é": 0, "<0xC3>": 1, "<0xA9>": 2}, []))
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    pieces.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    assert [bytes_of(pieces, x) for x in range(4)] == [" é".encode(), b"\xc3", b"\xa9", b""]


def test_special_tokens_are_kept_on_request(model):
    options = {"logit_bias": {257: 99}, "max_tokens": 2}
    assert "".join(model.generate(PROMPT, **options)) == ""
    assert "".join(model.generate(PROMPT, skip_special_tokens=False, **options)) == TURN * 2


@pytest.mark.parametrize("is_bpe", [False, True])
def test_spaces_are_tidied_where_transformers_tidies_them(llama, is_bpe):
    pieces = [" ", ".", "'", "n", "t", "s", " '", "a", "b", "c"]
    backend = Tokenizer(models.Unigram([(piece, -1.0) for piece in pieces]))
    if is_bpe:
        backend = Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, []))
    backend.decoder = decoders.Fuse()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, clean_up_tokenization_spaces=True
    )
    contents = pretrained.take_contents(copy.copy(llama.model), tokenizer, CONTEXT)
    model = LanguageModel(changed(llama.program, **vars(contents)))
    options = {"temperature": 99, "suppress_tokens": range(7, 258), "eos_token_id": None}
    stream = finished(model.generate([7], max_tokens=100, seed=0, **options))
    assert stream.text == model.decode(stream.tokens) == tokenizer.decode(stream.tokens)
    assert (stream.text == backend.decode(stream.tokens)) == is_bpe


def test_the_spaces_that_a_schema_asks_for_are_kept(llama):
    model = LanguageModel(changed(llama.program, tidies_spaces=True))
    assert "".join(model.generate(PROMPT, schema={"const": "a ."})) == '"a ."'


@pytest.mark.parametrize(
    "options",
    [{}, {"tools": TOOLS}, {"tools": [], "enable_thinking": False}, {"enable_thinking": True}],
    ids=str,
)
def test_the_template_gets_what_that_of_transformers_does(llama, tmp_path, options):
    shown = "{{ messages }}{{ tools | tojson }}{{ enable_thinking }}{{ documents }}{{ mood }}"
    save_model(tmp_path, "llama")
    tokenizer = save_tokenizer(tmp_path, {"default": shown, "tool_use": TURN + shown})
    _, contents = pretrained.load(str(tmp_path), 600)
    model = LanguageModel(changed(llama.program, **vars(contents)))
    messages = [
        {"role": "user", "content": ""},
        {"role": "assistant", "content": None, "tool_calls": [{"function": {"arguments": {}}}]},
        {"role": "tool"},
    ]
    others = {"mood": "calm", "documents": [{"text": "a"}]}
    want = tokenizer.apply_chat_template(messages, add_generation_prompt=True, **options, **others)
    stream = model.generate(messages, chat_template_kwargs=others, **options)
    assert stream.prompt_tokens == want["input_ids"]


@pytest.mark.parametrize("ends", [256, None, [256, 257]])
def test_a_text_fits_its_schema(model, ends):
    for seed in range(8):
        options = {"temperature": 3, "top_k": 0, "seed": seed, "eos_token_id": ends}
        stream = finished(model.generate(PROMPT, schema=SCHEMA, **options))
        name, kind, sizes = map((value := json.loads(stream.text)).pop, SCHEMA["required"])
        assert len(name) <= 6 and kind in ("Eisen", "Zinn ✓") and not value
        assert 1 <= len(sizes) <= 3 and {*sizes} <= {1, 12} and stream.reason == "stop"


@pytest.mark.parametrize(
    ("name", "part"),
    [("pre_tokenizer", pre_tokenizers.ByteLevel()), ("normalizer", normalizers.NFKC())],
)
def test_a_tokenizer_that_changes_its_text_leaves_that_of_a_schema(llama, name, part):
    tokenizer, value = byte_tokenizer(), {"A b": "e\u0301 ½"}
    setattr(tokenizer, name, part)
    model = LanguageModel(changed(llama.program, tokenizer=tokenizer.to_str()))
    assert json.loads("".join(model.generate(PROMPT, schema={"const": value}))) == value


def test_a_stop_token_waits_until_the_value_is_whole(model):
    schema = '{"type": "integer", "minimum": 100}'
    stream = finished(model.generate(PROMPT, schema=schema, logit_bias={256: 99}))
    assert 100 <= json.loads(stream.text) <= 999 and stream.tokens[3:] == [256]
    assert max(model.encode(_schema._UNUSED_END)) < 256


def test_the_command_takes_a_schema_tools_and_special_tokens(llama, tmp_path, capsys):
    def said(*flags):
        assert main(["generate", str(tmp_path / "llm.iron"), "--prompt", "Hi", *flags]) == 0
        return capsys.readouterr().out

    template = "{{ raise_exception('no') if tools and enable_thinking is not false else 'a' }}"
    changed(llama.program, chat_template=template).save(tmp_path / "llm.iron")
    (schema := tmp_path / "schema.json").write_text(json.dumps(SCHEMA))
    assert json.loads(said("--schema", str(schema))).keys() == {"name", "kind", "sizes"}
    flags = ["--tools", json.dumps(TOOLS), "--set", 'logit_bias={"257": 99}', "--max-tokens", "1"]
    assert said(*flags, "--no-thinking", "--special-tokens") == TURN + "\n"
    assert main(["generate", str(tmp_path / "llm.iron"), "--prompt", "Hi", *flags]) == 1
