"""Streams, stops, chats and the `generate` command."""

import io
import subprocess
import sys

import pytest
import torch

import castiron
from castiron._cli import main
from castiron._runtime.program import Program
from llm.small_models import CONTEXT, END, TURN, changed, greedy

PROMPT = "Once upon a time"


@pytest.fixture
def model(llama):
    return castiron.llm.LanguageModel(llama.program)


@pytest.fixture
def reads(monkeypatch):
    """The position and count of tokens of each call."""
    seen, call = [], Program.__call__

    def noting(self, tokens, position):
        seen.append((position, len(tokens)))
        return call(self, tokens, position)

    monkeypatch.setattr(Program, "__call__", noting)
    return seen


def finished(stream):
    stream.text = "".join(stream)
    return stream


def test_a_chat_reads_only_what_is_new(llama, model, reads):
    messages, before = [], []
    for turn in ("Grüß dich 👋", "And then?"):
        messages.append({"role": "user", "content": turn})
        prompt = llama.tokenizer.apply_chat_template(messages, add_generation_prompt=True)
        prompt = list(prompt["input_ids"])
        reads.clear()
        stream = finished(model.generate(messages, max_tokens=8))
        assert stream.tokens == greedy(llama.model, prompt, 8)
        position, count = reads[0]
        assert position >= len(before) and position + count == len(prompt)
        messages.append({"role": "assistant", "content": stream.text})
        before = prompt


def test_the_context_is_used_to_its_end_and_no_further(llama, model, reads):
    prompt = (PROMPT * 40)[: CONTEXT - 2]
    stream = finished(model.generate(prompt))
    assert reads == [(0, 512), (512, CONTEXT - 514), (CONTEXT - 2, 1), (CONTEXT - 1, 1)]
    assert stream.tokens == greedy(llama.model, llama.tokenizer.encode(prompt), 3)
    assert stream.reason == "context"
    with pytest.raises(castiron.InputError, match="has 601 tokens, and the context holds 600"):
        model.generate(prompt + "abc")


def test_it_ends_before_a_stop(llama, model):
    whole = finished(model.generate(PROMPT, max_tokens=40))
    assert whole.reason == "max_tokens"
    text = whole.text[10:13]
    stream = finished(model.generate(PROMPT, stop=text))
    assert (stream.text, stream.reason) == (whole.text.partition(text)[0], "stop")
    token = whole.tokens[10]
    model = castiron.llm.LanguageModel(changed(llama.program, stop_tokens=[token]))
    stream = finished(model.generate(PROMPT))
    assert (stream.tokens, stream.reason) == (whole.tokens[: whole.tokens.index(token) + 1], "stop")
    assert stream.text == llama.tokenizer.decode(stream.tokens[:-1], skip_special_tokens=True)


def test_special_tokens_stop_it_by_name(llama, model):
    def last_tokens(**options):
        streams = (
            model.generate("a", temperature=50, top_k=0, seed=n, **options) for n in range(8)
        )
        return {each.tokens[-1] for each in map(finished, streams) if each.reason == "stop"}

    end, turn = llama.tokenizer.convert_tokens_to_ids([END, TURN])
    assert last_tokens() == {end}
    assert last_tokens(stop=[TURN]) == {end, turn}


def test_a_broken_stream_does_not_claim_to_have_stopped(model, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    stream = model.generate(PROMPT)
    next(stream)
    monkeypatch.setattr(Program, "__call__", interrupt)
    with pytest.raises(KeyboardInterrupt):
        list(stream)
    assert list(stream) == [] and stream.reason is None


def test_a_seed_repeats_a_text(model):
    def drawn(seed):
        return finished(model.generate(PROMPT, max_tokens=20, temperature=1, seed=seed)).tokens

    assert drawn(1) == drawn(1) != drawn(2)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"prompt": ""}, "prompt is empty"),
        ({"prompt": "a\udcff"}, "not valid UTF-8 at character 1"),
        ({"prompt": [{"role": "user", "content": "\udcff"}]}, "message 1 is not .* character 0"),
        ({"prompt": b"bytes"}, "must be text, or a list of dicts"),
        ({"prompt": [{"content": "a"}]}, "with a 'role'"),
        ({"prompt": [{"role": "tool", "content": "a"}]}, "it knows no tools"),
        ({"prompt": []}, "prompt is empty"),
        ({"prompt": [1, 258]}, "from 0 to 257, got 258"),
        ({"prompt": [1, "a"]}, "from 0 to 257, got 'a'"),
        ({"prompt": torch.ones(1, 2, dtype=torch.int64)}, "a flat list of token ids"),
        ({"tools": []}, "tools is for the chat template"),
        ({"prompt": [{"role": "user"}], "tools": [len]}, "get_json_schema"),
        ({"chat_template_kwargs": {"continue_final_message": True}}, "no continue_final_message"),
        ({"chat_template_kwargs": {"sanitize_control_tokens": True}}, "no sanitize_control_tokens"),
        ({"logit_bias": {258: 1}}, "logit_bias has the token 258"),
        ({"logit_bias": {"a": 1}}, "logit_bias must be"),
        ({"presence_penalty": 10**400}, "presence_penalty must be"),
        ({"logprobs": True}, "how many alternatives"),
        ({"schema": "{"}, "must be a JSON schema"),
        ({"schema": {"type": "metal"}}, "cannot hold a text to this schema"),
        ({"schema": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"max_tokens": 0}, "max_tokens must be"),
        ({"temperature": float("nan")}, "temperature must be"),
        ({"top_p": 0}, "top_p must be"),
        ({"seed": -1}, "seed must be"),
        ({"stop": [""]}, "stop must be"),
    ],
)
def test_bad_arguments_are_refused_before_any_work(model, arguments, message):
    with pytest.raises(castiron.InputError, match=message):
        model.generate(**{"prompt": PROMPT} | arguments)


@pytest.mark.parametrize(
    ("template", "message"),
    [(None, "no chat template"), ("{% if %}", "not valid"), ("{{ messages.pop() }}", "unsafe")],
)
def test_a_template_that_is_missing_broken_or_changes_the_messages(llama, template, message):
    model = castiron.llm.LanguageModel(changed(llama.program, chat_template=template))
    with pytest.raises(castiron.InputError, match=message):
        model.generate([{"role": "user", "content": "a"}])


def test_the_command_needs_no_torch(llama, model):
    code = """import sys
sys.modules["torch"] = sys.modules["transformers"] = None
from castiron._cli import main
sys.exit(main())"""
    flags = ["--prompt", "Hi", "--system", "Be brief", "--max-tokens", "40"]
    done = subprocess.run(
        [sys.executable, "-X", "utf8", "-c", code, "generate", llama.file, *flags],
        capture_output=True,
    )
    assert (done.returncode, done.stderr) == (0, b"")
    messages = [{"role": "system", "content": "Be brief"}, {"role": "user", "content": "Hi"}]
    want = finished(model.generate(messages, max_tokens=40)).text
    controls = [*range(9), *range(11, 32), *range(127, 160)]
    escaped = want.translate({code: ascii(chr(code))[1:-1] for code in controls})
    assert done.stdout.decode() == escaped + "\n" != want + "\n"


def test_the_command_chats_line_by_line(llama, reads, monkeypatch, capsys):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"One\r\n\nTwo"), "utf-8"))
    assert main(["generate", llama.file, "--max-tokens", "1"]) == 0
    first = len("user:One\nassistant:") + 3  # and three special tokens
    assert reads[0] == (0, first) and reads[1][0] == first and len(reads) == 2


@pytest.mark.parametrize("is_terminal", [False, True])
def test_only_a_terminal_chats_on_after_too_long_a_line(
    llama, reads, monkeypatch, capsys, is_terminal
):
    lines = io.TextIOWrapper(io.BytesIO(b"a" * CONTEXT + b"\nOne\n"), "utf-8")
    lines.isatty = lambda: is_terminal
    monkeypatch.setattr(sys, "stdin", lines)
    assert main(["generate", llama.file, "--max-tokens", "1"]) == (not is_terminal)
    assert "the context holds 600" in capsys.readouterr().err
    assert reads == [(0, len("user:One\nassistant:") + 3)] * is_terminal


def test_the_command_explains_what_it_cannot_do(llama, tmp_path, capsys, monkeypatch):
    def said(status, *arguments):
        assert main(["generate", *arguments]) == status
        return capsys.readouterr().err

    assert "context of 600 tokens is full" in said(0, llama.file, "--raw", "--prompt", "a" * 600)
    assert "with --raw there is no chat" in said(1, llama.file, "--raw")
    monkeypatch.setattr(sys, "stdin", None)  # it is closed
    assert said(0, llama.file) == ""
    assert "temperature must be" in said(1, llama.file, "--temperature", "-1")
    castiron.compile(torch.nn.ReLU().eval(), (torch.ones(2),)).save(other := tmp_path / "a.iron")
    assert "a.iron: this is not a language model" in said(1, str(other), "--prompt", "a")
