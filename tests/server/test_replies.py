import functools
import random

import jsonschema
import numpy as np
import pytest
from llm.small_models import END, TEMPLATE, byte_tokenizer

from castiron import InputError
from castiron._server.replies import instructed
from castiron._server.replies.calls import Call
from castiron._server.replies.grammar import Wanted, write_grammar
from castiron._server.replies.probing import ReplyFormat, find_format
from castiron._server.replies.reading import Thought, read_reply
from castiron._server.replies.values import read_value
from castiron.llm._chat import ChatTemplate
from castiron.llm._schema import Schemas
from server.templates import TEMPLATES

TOOLS = {
    "find": {
        "type": "object",
        "properties": {
            "city": {"type": "string", "description": "Its name."},
            "zip": {"type": "string", "pattern": "^[0-9]{3}$"},
            "unit": {"enum": ["C", "12"]},
            "days": {"type": "integer", "minimum": 1, "maximum": 9},
            "note": {"anyOf": [{"type": "string", "maxLength": 4}, {"type": "null"}]},
            "near": {"type": "array", "items": {"$ref": "#/$defs/place"}, "maxItems": 2},
        },
        "required": ["zip"],
        "$defs": {
            "place": {
                "type": "object",
                "properties": {"is_far": {"type": "boolean"}},
                "required": ["is_far"],
                "additionalProperties": False,
            }
        },
    },
    "find_all": {"type": "object", "properties": {}},
}
FIND = Call(
    "find",
    {
        "city": ' São "Paulo", {it\'s}\n\\ 7\n',
        "zip": "120",
        "unit": "12",
        "days": 3,
        "note": "15",
        "near": [{"is_far": False}],
    },
)
FIND_ALL = Call("find_all", {})
QUESTION = [{"role": "user", "content": "?"}]

each_template = pytest.mark.parametrize("name", TEMPLATES)


def renderer(source):
    template = ChatTemplate(source, {"eos_token": END})
    return lambda messages, tools, begins: template.render(
        messages, {"tools": tools, "add_generation_prompt": begins}
    )


@functools.cache
def model(name):
    render = renderer(TEMPLATES[name])
    prompt = render(QUESTION, None, True)
    return render, find_format(render, [END]), prompt, prompt.endswith("<think>\n")


def written(name, text="", calls=(), thought=""):
    """What a model of that template writes."""
    render, _, prompt, _ = model(name)
    listed = [{"id": f"abcdefgh{i}", "function": x._asdict()} for i, x in enumerate(calls)]
    reply = {"role": "assistant", "content": text, "tool_calls": listed}
    whole = render([*QUESTION, reply | {"reasoning_content": thought}], None, False)
    return whole.removeprefix(prompt).removesuffix(END)


def read(name, pieces):
    _, form, _, is_thinking = model(name)
    parts = list(read_reply(pieces, form, TOOLS, is_thinking))
    return (
        "".join(x.text for x in parts if isinstance(x, Thought)),
        "".join(x for x in parts if isinstance(x, str)),
        [x for x in parts if isinstance(x, Call)],
    )


@each_template
def test_a_reply_is_read_back_however_it_is_cut_into_pieces(name):
    form = model(name)[1]
    thought = "I <should> look." * bool(form.thought_opening)
    text = "" if name == "channels" else "Let me <see>."
    calls = [FIND] if form.calls.separator is None else [FIND, FIND_ALL, FIND]
    for parts in [(text, calls), ("", [FIND_ALL]), ('No {"name": "Bob"} <tool here. \n', [])]:
        whole = written(name, *parts, thought)
        assert read(name, [whole]) == read(name, whole) == (thought, *parts)


def test_what_each_template_shows_is_found():
    forms = {name: model(name)[1] for name in TEMPLATES}
    assert [x for x in forms if forms[x].thought_opening] == ["json in tags", "xml", "channels"]
    assert [x for x in forms if forms[x].calls.separator is None] == ["bare json", "channels"]


@each_template
def test_a_call_that_is_cut_off_or_of_no_tool_stays_text(name):
    whole = written(name, calls=[FIND])
    for text in (whole[: whole.index("Paulo")], whole.replace("find", "finder")):
        _, rest, calls = read(name, text)
        assert not calls and "São" in rest


@pytest.mark.parametrize("name", ["json in tags", "xml"])
def test_a_whole_call_that_is_cut_off_in_its_last_tag_leaves_no_text(name):
    assert read(name, written(name, calls=[FIND]).rstrip()[:-4]) == ("", "", [FIND])


def test_a_reply_that_must_call_has_no_text_beside_its_calls():
    whole = written("a list with ids", calls=[FIND_ALL, FIND])
    form = model("a list with ids")[1]
    assert list(read_reply(whole[:-40], form, TOOLS, False, must_call=True)) == [FIND_ALL]


def test_a_model_may_space_a_call_its_own_way_and_add_to_its_header():
    tight = '<tool_call>{"name":"find","arguments":"{\\"zip\\":\\"1\\"}"}</tool_call>'
    other = '<channel>aside to=fn.find <kind>json<body>{"zip": "1"}'
    assert read("json in tags", tight) == read("channels", other)
    assert read("channels", other) == ("", "", [Call("find", {"zip": "1"})])


def test_text_is_given_as_it_comes():
    pieces = iter(["Hello", " <", "b>", " there"])
    parts = read_reply(pieces, model("json in tags")[1], TOOLS, False)
    assert (next(parts), next(parts), list(pieces)) == ("Hello", " <b>", [" there"])


@pytest.mark.parametrize("source", [TEMPLATE, "{{ raise_exception('no') }}", "nothing"])
def test_a_template_may_show_no_format(source):
    assert find_format(renderer(source), [END]) == ReplyFormat()


def test_calls_told_in_text_are_read_back():
    calls = [{"function": x._asdict()} for x in (FIND, FIND_ALL)]
    results = [{"role": "tool", "content": x} for x in ("one", "two")]
    messages = [*QUESTION, {"role": "assistant", "content": "So.", "tool_calls": calls}, *results]
    question, reply, result = instructed.with_tools_as_text(messages, [{"function": {"name": "f"}}])
    assert '{"name": "f"}' in question["content"] and question["content"].endswith("?")
    parts = read_reply(reply["content"], ReplyFormat(calls=instructed.FORMAT), TOOLS, False)
    assert list(parts) == [*"So.", FIND, FIND_ALL]
    assert result["role"] == "user" and "one" in result["content"] and "two" in result["content"]


@pytest.mark.parametrize("text", ["[" * 100, "[1,", "NaN", "1e999", '"\\ud800"', "]", "{a:b}", ""])
def test_what_json_cannot_say_is_no_value(text):
    with pytest.raises(ValueError):
        read_value(text, 0)


@functools.cache
def vocabulary(has_tags):
    """With or without tokens of its own for the markup."""
    tokenizer = byte_tokenizer()
    tags = "<tool_call> </tool_call> <think> </think> [CALLS] <q> <calls> </arg> <channel> <body>"
    tokenizer.add_tokens(tags.split() * has_tags)
    return tokenizer, Schemas(tokenizer, tokenizer.get_vocab_size())


def matcher_for(name, has_tags, wanted):
    _, form, _, is_thinking = model(name)
    tokenizer, schemas = vocabulary(has_tags)
    grammar = write_grammar(form, wanted, is_thinking, schemas.special_tokens)
    return tokenizer, schemas.matcher(grammar)


def allowed(tokenizer, matcher):
    scores = np.zeros(tokenizer.get_vocab_size())
    matcher.restrict(scores, [tokenizer.token_to_id(END)])
    return np.flatnonzero(scores == 0).tolist()


def accepts(name, has_tags, wanted, text):
    tokenizer, matcher = matcher_for(name, has_tags, wanted)
    for token in tokenizer.encode(text + END).ids:
        if token not in allowed(tokenizer, matcher):
            return False
        if tokenizer.id_to_token(token) != END:
            matcher.is_completed_by(token)
    return True


@each_template
@pytest.mark.parametrize("has_tags", [False, True])
def test_whatever_the_grammar_allows_is_a_call_that_fits_its_schema(name, has_tags):
    choose, seen = random.Random(0), set()
    form = model(name)[1]
    wishes = [form.thought_closing.strip(), "<q>", "</parameter>", "</arg>", '"', "x"]
    for _ in range(6):
        tokenizer, matcher = matcher_for(name, has_tags, Wanted(None, TOOLS, True, True))
        tokens, wish = [], []
        while True:
            wish = wish or tokenizer.encode(choose.choice(wishes) or "y").ids
            options = allowed(tokenizer, matcher)
            token = token if (token := wish.pop(0)) in options else choose.choice(options)
            if tokenizer.id_to_token(token) == END:
                break
            tokens.append(token)
            if matcher.is_completed_by(token):
                break
        _, text, calls = read(name, [tokenizer.decode(tokens, skip_special_tokens=False)])
        assert calls and not text
        for call in calls:
            jsonschema.validate(call.arguments, TOOLS[call.name] | {"additionalProperties": False})
            seen.add(call.name)
    assert "find" in seen


@pytest.mark.parametrize("name", ["json in tags", "bare json", "xml", "channels"])
@pytest.mark.parametrize("has_tags", [False, True])
def test_strict_tools_leave_a_model_free_to_answer_in_text(name, has_tags):
    tools = {"find": {"properties": {"city": {"type": "string"}, "days": {"maximum": 9}}}}
    free, held = (Wanted(x, tools, False, False) for x in (None, {"type": "integer"}))
    text = "" if name == "channels" else "Wait."
    good, bad = ([Call("find", {"city": "Oslo", "days": x})] for x in (3, 30))
    for wanted, reply, is_allowed in [
        (free, ("Hello <there>.",), True),
        (free, (text, good), True),
        (free, ("", [Call("find", {})]), True),
        (free, (text, bad), False),
        (held, ("12",), True),
        (held, ("", good), True),
        (held, ("Hello",), False),
    ]:
        whole = written(name, *reply, thought="Hm.")
        assert accepts(name, has_tags, wanted, whole) == is_allowed, whole


@pytest.mark.parametrize("schema", [{"minProperties": 1}, {"properties": {"a": {"$ref": "#"}}}])
def test_a_schema_that_tags_cannot_be_held_to_is_refused(schema):
    with pytest.raises(InputError, match="cannot be held"):
        matcher_for("xml", False, Wanted(None, {"f": schema}, True, True))
