import contextlib
import json
import os
import re
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import numpy as np
import openai
import pydantic
import pytest
from server.serving import ask, client_of, refusal, send, serving, wait_until
from server.templates import TEMPLATES

import castiron.llm
from castiron._cli import main
from castiron._server.writer import Writer
from castiron.llm import LanguageModel
from llm.small_models import CONTEXT, END, changed

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # what the client says of completions

HELLO = [{"role": "user", "content": "Hello"}]
ENDLESS = {"prompt": "a", "max_tokens": CONTEXT, "logit_bias": {"70": 100}}
SCHEMA = {
    "type": "object",
    "properties": {"city": {"type": "string", "maxLength": 5}, "unit": {"enum": ["C", "F"]}},
    "required": ["city", "unit"],
    "additionalProperties": False,
}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "parameters": SCHEMA}},
    {"type": "function", "function": {"name": "time"}},
]
CHAIN = {i: {"$ref": f"#/$defs/{i + 1}"} for i in range(5000)} | {5000: {}}
WEATHER = {"type": "function", "function": {"name": "weather"}}


@pytest.fixture(scope="module")
def served(compiled):
    program = compiled("llama").program
    programs = {
        "plain": program,
        "base": changed(program, chat_template=None),
        "thinker": changed(program, chat_template=TEMPLATES["json in tags"]),
        "python": changed(program, chat_template=TEMPLATES["python"]),
    }
    with serving({name: Writer(LanguageModel(x)) for name, x in programs.items()}) as server:
        server.model = LanguageModel(program)
        yield server


def chat(served, model="plain", messages=HELLO, **options):
    """The whole answer, which a stream must add up to."""
    completions = served.client.chat.completions
    options = {"model": model, "messages": messages, **options}
    whole, chunks = completions.create(**options), list(completions.create(**options, stream=True))
    type(whole).model_validate(whole.to_dict())
    for choice in whole.choices:
        own = [x for chunk in chunks for x in chunk.choices if x.index == choice.index]
        assert own[0].delta.role == "assistant"
        assert [x.finish_reason for x in own] == [None] * (len(own) - 1) + [choice.finish_reason]
        for field in ("content", "reasoning_content"):
            text = "".join(getattr(x.delta, field, None) or "" for x in own)
            assert text == (getattr(choice.message, field, None) or "")
        calls = [call for x in own for call in x.delta.tool_calls or []]
        assert [(x.index, x.function.to_dict()) for x in calls] == [
            (i, x.function.to_dict()) for i, x in enumerate(choice.message.tool_calls or [])
        ]
        if choice.logprobs:
            streamed = [entry.bytes for x in own for entry in x.logprobs.content]
            assert streamed == [entry.bytes for entry in choice.logprobs.content]
    return whole


@pytest.fixture
def script(served, monkeypatch):
    """Has each model write a text. It gives a list of the prompts that they read."""

    def write(text):
        prompts, generate = [], LanguageModel.generate

        def sampler(*_):
            tokens = iter(served.model.encode(text + END))
            return lambda scores: token if scores[token := next(tokens)] > -np.inf else 1 / 0

        def noting(model, prompt, **options):
            prompts.append(model.decode(model.encode(prompt), skip_special_tokens=False))
            return generate(model, prompt, **options)

        monkeypatch.setattr(castiron.llm, "Sampler", sampler)
        monkeypatch.setattr(LanguageModel, "generate", noting)
        return prompts

    return write


def test_models_are_listed_and_told_apart(served):
    assert [x.id for x in served.client.models.list()] == ["plain", "base", "thinker", "python"]
    assert served.client.models.retrieve("base").id == "base"
    with pytest.raises(openai.NotFoundError, match="plain, base"):
        chat(served, "absent")
    with pytest.raises(openai.BadRequestError, match="no chat template"):
        chat(served, "base")
    with pytest.raises(openai.BadRequestError, match="is a language model"):
        served.client.embeddings.create(model="plain", input="a")
    assert "names no model" in refusal(ask(served.port, "/v1/completions", {"prompt": "a"}))[1]


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"temperature": 1.5, "top_p": 0.9, "seed": 3},
        {"presence_penalty": 2, "frequency_penalty": -1, "logit_bias": {"70": 4}},
    ],
)
def test_a_chat_has_the_models_own_answer(served, settings):
    stream = served.model.generate(HELLO, max_tokens=20, **settings)
    parts = [{"role": "user", "content": [{"type": "text", "text": "Hello"}]}]
    answer = chat(served, messages=parts, max_completion_tokens=20, **settings)
    assert answer.choices[0].message.content == "".join(stream)
    assert answer.choices[0].finish_reason == {"stop": "stop"}.get(stream.reason, "length")
    counts = len(stream.prompt_tokens), len(stream.tokens)
    assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == counts
    assert answer.usage.total_tokens == sum(counts)


def test_more_choices_than_slots_each_have_a_seed(served):
    answer = chat(served, n=6, seed=-2, top_p=0.99, max_tokens=8)
    seeds = [2**64 - 2, 2**64 - 1, 0, 1, 2, 3]
    options = {"max_tokens": 8, "temperature": 1, "top_p": 0.99}
    texts = ["".join(served.model.generate(HELLO, seed=x, **options)) for x in seeds]
    assert [x.message.content for x in answer.choices] == texts
    assert answer.usage.prompt_tokens == len(served.model.encode(HELLO))


def test_clients_at_once_get_the_texts_that_they_would_have_alone(served):
    def complete(prompt):
        return served.client.completions.create(model="base", prompt=prompt).choices[0].text

    prompts = [f"{number} " * number for number in range(1, 11)]
    with ThreadPoolExecutor(len(prompts)) as pool:
        texts = list(pool.map(complete, prompts))
    assert texts == ["".join(served.model.generate(x, max_tokens=16)) for x in prompts]


def test_logprobs_are_those_of_the_text_that_is_shown(served, script):
    script("Olé! The end")
    (choice,) = chat(served, stop=" The", logprobs=True, top_logprobs=3).choices
    assert (choice.message.content, choice.finish_reason) == ("Olé!", "stop")
    entries = choice.logprobs.content
    assert bytes(byte for x in entries for byte in x.bytes).decode() == "Olé!"
    "".join(stream := served.model.generate(HELLO, logprobs=3))
    for entry, own in zip(entries, stream.logprobs, strict=False):
        assert [x.logprob for x in (entry, *entry.top_logprobs)] == pytest.approx(
            [x.logprob for x in (own, *own.top)], abs=1e-3
        )
    made = served.client.completions.create(model="base", prompt="Say", logprobs=1)
    found = made.choices[0].logprobs
    assert found.tokens[:5] == ["O", "l", "bytes:\\xc3", "bytes:\\xa9", "!"]
    assert found.text_offset[:5] == [3, 4, 5, 6, 6]
    assert [top[x] for x, top in zip(found.tokens, found.top_logprobs, strict=True)] == (
        found.token_logprobs
    )


def test_completions_take_several_prompts_of_text_or_ids(served):
    create, ids = served.client.completions.create, served.model.encode("one")
    texts = [x + "".join(served.model.generate(x, max_tokens=5)) for x in ("one", "two")]
    options = {"model": "base", "max_tokens": 5, "echo": True}
    made = create(prompt=["one", "two"], n=2, **options)
    assert [x.text for x in made.choices] == [texts[0], texts[0], texts[1], texts[1]]
    assert made.usage.prompt_tokens == 6
    assert create(prompt=[ids], **options).choices[0].text == texts[0]
    *chunks, last = create(
        prompt=ids, stream=True, stream_options={"include_usage": True}, **options
    )
    assert "".join(x.choices[0].text for x in chunks) == texts[0]
    assert (last.choices, last.usage.prompt_tokens) == ([], 3)


@pytest.mark.parametrize("model", ["plain", "thinker"])
def test_an_answer_is_held_to_its_schema(served, model):
    class Weather(pydantic.BaseModel):
        is_wet: bool
        city: str = pydantic.Field(max_length=6)

    options = {"model": model, "messages": HELLO, "temperature": 1, "seed": 1}
    options["reasoning_effort"] = "none"
    options["logit_bias"] = {str(served.model.encode("{")[0]): 50}
    answer = served.client.chat.completions.parse(response_format=Weather, **options)
    assert isinstance(answer.choices[0].message.parsed, Weather)
    options["logit_bias"] = {str(served.model.encode("}")[0]): 99} | options["logit_bias"]
    answer = chat(served, response_format={"type": "json_object"}, **options)
    assert json.loads(answer.choices[0].message.content) == {}


@pytest.mark.parametrize("model", ["plain", "thinker", "python"])
def test_a_forced_call_fits_its_schema(served, model):
    options = {"tools": TOOLS, "temperature": 1, "seed": 0, "n": 3, "reasoning_effort": "none"}
    options["logit_bias"] = {str(served.model.encode(x)[0]): 9 for x in "o_"}
    allowed = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [WEATHER]}}
    for tool_choice in (WEATHER, allowed, "required"):
        answer = chat(served, model, tool_choice=tool_choice, parallel_tool_calls=False, **options)
        for choice in answer.choices:
            assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
            (call,) = choice.message.tool_calls
            is_time = call.function.name == "time" and tool_choice == "required"
            arguments = json.loads(call.function.arguments)
            jsonschema.validate(arguments, {"const": {}} if is_time else SCHEMA)


@pytest.mark.parametrize("strict", [False, True])
def test_a_chat_goes_on_after_its_calls(served, script, strict):
    call = (
        '<tool_call>\n{"name": "weather", "arguments": {"city": "Åre", "unit": "C"}}\n</tool_call>'
    )
    prompts = script(reply := f"<think>\nHm.\n</think>\n\nWait.{call}\n{call}")
    tools = [TOOLS[0] | {"function": TOOLS[0]["function"] | {"strict": strict}}]
    (choice,) = chat(served, "thinker", tools=tools).choices
    message = choice.message
    assert (message.reasoning_content, message.content) == ("Hm.", "Wait.")
    assert choice.finish_reason == "tool_calls" and len({x.id for x in message.tool_calls}) == 2
    result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "Snow"}
    answer = chat(served, "thinker", [*HELLO, message, result], tools=tools, tool_choice="none")
    assert f"{reply}{END}<|turn|>tool:Snow" in prompts[-1]
    assert "tools:weather" in prompts[0] and "tools:" not in prompts[-1]
    assert answer.choices[0].message.tool_calls is None


def test_a_model_without_tools_in_its_template_is_told_of_them(served, script):
    prompts = script('<tool_call>{"name": "time", "arguments": {}}</tool_call><|turn|>' * 2)
    (choice,) = chat(served, tools=TOOLS[1:], parallel_tool_calls=False).choices
    (call,) = choice.message.tool_calls
    assert (call.function.name, choice.message.content) == ("time", None)
    result = {"role": "tool", "tool_call_id": call.id, "content": "Noon"}
    chat(served, messages=[*HELLO, choice.message, result], max_tokens=1)
    assert '"name": "time"' in prompts[0] and "Noon" in prompts[-1]


def with_schema(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"messages": [{"role": "user", "content": "a" * CONTEXT}]}, f"holds {CONTEXT}"),
        ({"messages": [{"role": "user", "content": "a" * 4_000_000}]}, "too many tokens"),
        ({"messages": [{"role": "user"}]}, "has no content"),
        ({"messages": [{"role": "tool", "content": "", "tool_call_id": "a"}]}, "earlier tool call"),
        ({"logit_bias": {"999": 1}}, "999"),
        ({"logit_bias": {"1": "up"}}, "from -100 to 100"),
        ({"repetition_penalty": 1e-300}, "repetition_penalty"),
        ({"max_tokens": 1, "max_completion_tokens": 2}, "differ"),
        ({"reasoning_effort": "high"}, "has no reasoning_effort"),
        ({"chat_template_kwargs": {"messages": []}}, "has no messages"),
        ({"tool_choice": "required"}, "not in tools"),
        ({"tools": TOOLS[1:], "tool_choice": WEATHER}, "not in tools"),
        ({"tools": TOOLS * 2}, "one name"),
        ({"response_format": {"type": "json_schema"}}, "json_schema"),
        (with_schema({"$ref": "#/$defs/0", "$defs": CHAIN}), "have a $ref within"),
        (with_schema({"enum": list(range(200_000))}), "too large"),
        (with_schema({"type": "colour"}), "cannot hold"),
        (with_schema({"type": "array", "uniqueItems": True}), "uniqueItems"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
@pytest.mark.parametrize("stream", [False, True])
def test_what_cannot_be_honoured_is_refused(served, fields, words, stream):
    body = {"model": "plain", "messages": HELLO, "stream": stream} | fields
    status, message = refusal(ask(served.port, "/v1/chat/completions", body))
    assert status == 400 and words in message


@pytest.mark.parametrize(
    "fields",
    [
        {"best_of": 2},
        {"suffix": "a"},
        {"echo": True, "logprobs": 0},
        {"prompt": []},
        {"prompt": [[]]},
        {"prompt": [999]},
        {"prompt": ["a"] * 129},
    ],
)
def test_completions_refuse_too(served, fields):
    body = {"model": "base", "prompt": "a"} | fields
    assert refusal(ask(served.port, "/v1/completions", body))[0] == 400


def test_a_schema_that_allows_no_text_is_the_requests_fault(served):
    with pytest.raises(openai.BadRequestError, match="cannot be held"):
        chat(served, **with_schema({"$ref": "#"}))


def test_a_schema_cannot_have_a_file_or_url_read(served, tmp_path):
    (file := tmp_path / "schema.json").write_text('{"const": 1}')
    with socket.create_server(("127.0.0.1", 0)) as other:
        for target in (str(file), file.as_uri(), f"http://127.0.0.1:{other.getsockname()[1]}/a"):
            with pytest.raises(openai.BadRequestError):
                chat(served, **with_schema({"$ref": target}))
        other.setblocking(False)
        with pytest.raises(BlockingIOError):
            other.accept()


@pytest.fixture
def slow(llama, monkeypatch):
    """One slot, and one place in the queue. `steps` has the number of the stream at each token."""
    steps, numbers = [], iter(range(100))

    def sampler(*_):
        number = next(numbers)
        return lambda scores: time.sleep(0.05) or steps.append(number) or 70

    monkeypatch.setattr(castiron.llm, "Sampler", sampler)
    with serving({"slow": Writer(LanguageModel(llama.program))}, parallel=1, queue=1) as server:
        server.steps = steps
        yield server


@pytest.mark.parametrize("stream", [False, True])
def test_a_full_queue_gets_429_and_a_client_that_leaves_frees_its_place(slow, stream, caplog):
    slots, endless = slow.slots["slow"], ENDLESS | {"stream": stream}
    with contextlib.closing(send(slow.port, "/v1/completions", endless)):
        wait_until(lambda: slow.steps)
        with contextlib.closing(send(slow.port, "/v1/completions", endless)):
            wait_until(lambda: slots.admitted == 2)
            with pytest.raises(openai.RateLimitError) as refused:
                slow.client.completions.create(model="slow", prompt="a", stream=stream)
            assert refused.value.response.headers["Retry-After"]
        wait_until(lambda: slots.admitted == 1)
    assert slow.client.completions.create(model="slow", prompt="a", max_tokens=1).choices[0].text
    assert len(set(slow.steps)) == 2 and len(slow.steps) < CONTEXT - 1
    wait_until(lambda: slots.admitted == 0)
    assert not caplog.records


def test_stopping_ends_the_open_requests(slow):
    stream = slow.client.completions.create(model="slow", stream=True, **ENDLESS)
    with contextlib.closing(send(slow.port, "/v1/completions", ENDLESS)) as waiting:
        wait_until(lambda: slow.slots["slow"].admitted == 2)
        slow.server.should_exit = True
        with pytest.raises(openai.APIError, match="stopping"):
            list(stream)
        assert waiting.getresponse().status == 503


def test_a_fault_is_answered_and_logged_without_the_prompt(served, monkeypatch, caplog):
    prompt = "".join(["sec", "ret"])
    monkeypatch.setattr(castiron.llm, "Sampler", lambda *_: lambda scores: {}[prompt])
    with pytest.raises(openai.InternalServerError):
        served.client.completions.create(model="base", prompt=prompt)
    with pytest.raises(openai.APIError, match="KeyError"):
        list(served.client.completions.create(model="base", prompt=prompt, stream=True))
    assert "KeyError" in caplog.text and prompt not in caplog.text


def test_the_command_serves_without_torch_until_it_is_interrupted(llama):
    code = "import sys; sys.modules['torch'] = None; from castiron._cli import main; exit(main())"
    with subprocess.Popen(
        [sys.executable, "-c", code, "serve", llama.file, "--port", "0", f"org/b={llama.file}"],
        env=os.environ | {"CASTIRON_API_KEY": "key"},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        try:
            line = process.stdout.readline()
            port = int(re.fullmatch(r"Serving llm, org/b at http://127.0.0.1:(\d+)/v1\n", line)[1])
            assert ask(port, "/v1/models").status == 401
            with client_of(port, "key") as client:
                assert client.models.retrieve("org/b").id == "org/b"
                with client.completions.create(model="llm", n=128, stream=True, **ENDLESS):
                    process.send_signal(signal.SIGINT)
                    assert process.communicate() == ("", "")
            assert process.returncode == 130
        finally:
            process.kill()


def test_the_command_says_why_it_cannot_start(llama, capsys, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for arguments, words in [
            (["--port", str(taken.getsockname()[1])], "Give another --port"),
            (["--port", "0", llama.file], "two models have the name llm"),
            (["--port", "0", "absent.iron"], "absent.iron"),
            (["--port", "0", "--api-key", ""], "--api-key must be"),
        ]:
            assert main(["serve", llama.file, *arguments]) == 1
            assert words in capsys.readouterr().err
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    assert main(["serve", llama.file]) == 1
    assert "Serving needs uvicorn" in capsys.readouterr().err
