"""`/v1/chat/completions`: answers messages, and calls tools."""

import json
import secrets
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import Field
from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import Response

from castiron._server.endpoints.generation import (
    Alternatives,
    Choice,
    Count,
    Delta,
    Envelope,
    Generating,
    Json,
    logprob_of,
)
from castiron._server.endpoints.messages import ChatMessage, Tool, for_template
from castiron._server.errors import ApiError
from castiron._server.models import admit
from castiron._server.parameters import List, Parameters, read_parameters
from castiron._server.replies import instructed
from castiron._server.replies.calls import Call, Schema
from castiron._server.replies.grammar import Wanted, write_grammar
from castiron._server.replies.probing import ReplyFormat
from castiron._server.replies.reading import Thought, read_reply
from castiron._server.writer import Writer
from castiron.llm import Stream, TokenLogprob

_ENVELOPE = Envelope("chatcmpl", "chat.completion", "chat.completion.chunk")


class JsonSchema(Parameters):
    name: str = ""
    description: str = ""
    strict: bool = False  # it always is
    given: dict[str, Any] = Field(default_factory=lambda: {"type": "object"}, alias="schema")


class ResponseFormat(Parameters):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None


class Name(Parameters):
    name: str


class NamedTool(Parameters):
    type: Literal["function"]
    function: Name


class Allowed(Parameters):
    mode: Literal["auto", "required"]
    tools: Annotated[List[NamedTool], Field(min_length=1)]


class AllowedTools(Parameters):
    type: Literal["allowed_tools"]
    allowed_tools: Allowed


class Chatting(Generating):
    messages: Annotated[List[ChatMessage], Field(min_length=1, max_length=4096)]
    max_completion_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: Alternatives = 0
    response_format: ResponseFormat | None = None
    tools: Annotated[List[Tool], Field(max_length=128)] = Field(default_factory=list)
    tool_choice: Literal["none", "auto", "required"] | NamedTool | AllowedTools = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    # These can only be what they are anyway.
    store: Literal[False] = False
    modalities: List[Literal["text"]] | None = None
    service_tier: Literal["auto", "default"] = "auto"
    # Labels, which change no answer
    metadata: dict[str, Any] | None = None
    prompt_cache_key: str | None = None
    safety_identifier: str | None = None


async def chat(request: Request) -> Response:
    given = await read_parameters(request, Chatting)
    if given.top_logprobs and not given.logprobs:
        raise ApiError(400, "top_logprobs needs logprobs to be true", "top_logprobs")
    if limit := given.max_completion_tokens:
        if given.max_tokens not in (None, limit):
            raise ApiError(400, "max_tokens and max_completion_tokens differ", "max_tokens")
        given = given.model_copy(update={"max_tokens": limit})
    name, writer, ticket = admit(request, given.model, Writer)
    if not writer.model.has_chat_template:
        raise ApiError(400, f"{name} has no chat template. Use /v1/completions", "model")
    choices = await run_in_threadpool(_choices, writer, given)
    return await _ENVELOPE.answer(request, name, given, choices, ticket)


def _choices(writer: Writer, given: Chatting) -> list[Choice]:
    wanted = _wanted(given)
    prompt, form = _prompt(writer, given, wanted)
    tokens = writer.encode(prompt, "messages", is_chat=True)
    opening = form.thought_opening.strip()
    is_thinking = bool(opening) and prompt.rstrip().endswith(opening)
    is_strict = any(x.function.strict for x in given.tools if x.function.name in wanted.tools)
    grammar = None
    if wanted.must_call or is_strict or wanted.schema is not None:
        grammar = write_grammar(form, wanted, is_thinking, writer.grammar_tokens)
    has_markup = bool(form.thought_opening or form.text_opening or wanted.tools)

    def read(pieces: Iterable[str]) -> Iterator[Thought | str | Call]:
        for part in read_reply(pieces, form, wanted.tools, is_thinking, wanted.must_call):
            if isinstance(part, Call):
                yield part
                if not wanted.may_call_several:
                    return
            elif isinstance(part, Thought):
                yield Thought(writer.without_special_tokens(part.text))
            else:
                yield writer.without_special_tokens(part) if has_markup else part

    options: Json = {
        "schema": grammar,
        "logprobs": given.top_logprobs if given.logprobs else None,
        "skip_special_tokens": not has_markup,
    }
    streams = (
        writer.model.generate(tokens, **options, **given.settings(i)) for i in range(given.n)
    )
    return [_Reply(stream, read, given.logprobs) for stream in streams]


def _prompt(writer: Writer, given: Chatting, wanted: Wanted) -> tuple[str, ReplyFormat]:
    variables = _variables(writer, given)
    form = writer.reply_format(variables)
    messages = for_template(given.messages, writer.template_has("developer"))
    tools = [x.for_template() for x in given.tools if x.function.name in wanted.tools] or None
    if form.calls is None:
        messages, tools = instructed.with_tools_as_text(messages, tools), None
        form = replace(form, calls=instructed.FORMAT)
    return writer.render(messages, tools, variables), form


def _variables(writer: Writer, given: Chatting) -> Json:
    variables = dict(given.chat_template_kwargs)
    if given.reasoning_effort == "none" and not writer.template_has("reasoning_effort"):
        variables["enable_thinking"] = False
    elif given.reasoning_effort:
        variables["reasoning_effort"] = given.reasoning_effort
    for name, value in variables.items():
        is_read = writer.template_has(name) and name not in ("messages", "tools")
        is_off = name == "enable_thinking" and value is False
        if not (is_read or (is_off and not writer.reply_format({}).thought_opening)):
            param = (
                "chat_template_kwargs" if name in given.chat_template_kwargs else "reasoning_effort"
            )
            raise ApiError(400, f"{param}: the model's chat template has no {name} to set", param)
    return variables


def _wanted(given: Chatting) -> Wanted:
    tools = {each.function.name: _parameters_of(each) for each in given.tools}
    if len(tools) < len(given.tools):
        raise ApiError(400, "two of the tools have one name", "tools")
    match given.tool_choice:
        case NamedTool() as one:
            mode, names = "one", [one.function.name]
        case AllowedTools(allowed_tools=allowed):
            mode, names = allowed.mode, [each.function.name for each in allowed.tools]
        case mode:
            names = [] if mode == "none" else list(tools)
    must_call = mode in ("one", "required")
    if (must_call and not names) or not tools.keys() >= {*names}:
        raise ApiError(400, "tool_choice asks for a tool that is not in tools", "tool_choice")
    several = given.parallel_tool_calls and mode != "one"
    return Wanted(_schema(given.response_format), {x: tools[x] for x in names}, must_call, several)


def _parameters_of(tool: Tool) -> Schema:
    schema = tool.function.parameters
    required = schema.get("required", [])
    if not (
        schema.get("type", "object") == "object"
        and isinstance(schema.get("properties", {}), dict)
        and isinstance(required, list)
        and all(isinstance(key, str) for key in required)
    ):
        message = f"the parameters of {tool.function.name} must be the JSON schema of an object"
        raise ApiError(400, message, "tools")
    return schema


def _schema(given: ResponseFormat | None) -> Schema | None:
    match given:
        case None | ResponseFormat(type="text", json_schema=None):
            return None
        case ResponseFormat(type="json_object", json_schema=None):
            return {"type": "object"}
        case ResponseFormat(type="json_schema", json_schema=JsonSchema() as named):
            return named.given
    message = "response_format has a json_schema if, and only if, that is its type"
    raise ApiError(400, message, "response_format")


class _Reply(Choice):
    def __init__(
        self,
        stream: Stream,
        read: Callable[[Iterable[str]], Iterator[Thought | str | Call]],
        has_logprobs: bool,
    ) -> None:
        super().__init__(stream)
        self._read_reply, self._has_logprobs = read, has_logprobs

    def deltas(self) -> Iterator[Delta]:
        yield self.delta(role="assistant", content="")
        calls = 0
        for part in self._read_reply(self.pieces()):
            if isinstance(part, Call):
                yield self.delta(tool_calls=[{"index": calls, **_call(part)}])
                calls += 1
            elif isinstance(part, Thought):
                yield self.delta(reasoning_content=part.text)
            else:
                yield self.delta(content=part)
        yield self.end("tool_calls" if calls else "stop")

    def chunk(self, delta: Delta) -> Json:
        return {"delta": delta.fields, "logprobs": self._logprobs([delta])}

    def whole(self, deltas: list[Delta]) -> Json:
        def all_of(name: str) -> list[Any]:
            return [delta.fields[name] for delta in deltas if name in delta.fields]

        message: Json = {
            "role": "assistant",
            "content": "".join(all_of("content")),
            "refusal": None,
        }
        if thought := "".join(all_of("reasoning_content")):
            message["reasoning_content"] = thought
        if calls := [{k: v for k, v in x.items() if k != "index"} for (x,) in all_of("tool_calls")]:
            message |= {"content": message["content"] or None, "tool_calls": calls}
        return {"message": message, "logprobs": self._logprobs(deltas)}

    def _logprobs(self, deltas: list[Delta]) -> Json | None:
        tokens = [token for delta in deltas for token in delta.logprobs]
        entries = [_logprob(x) | {"top_logprobs": list(map(_logprob, x.top))} for x in tokens]
        return {"content": entries, "refusal": None} if self._has_logprobs else None


def _call(call: Call) -> Json:
    function = {"name": call.name, "arguments": json.dumps(call.arguments, ensure_ascii=False)}
    return {"id": f"call_{secrets.token_hex(12)}", "type": "function", "function": function}


def _logprob(token: TokenLogprob) -> Json:
    return {"token": token.text, "logprob": logprob_of(token), "bytes": list(token.bytes)}
