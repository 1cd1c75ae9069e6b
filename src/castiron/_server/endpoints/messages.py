"""OpenAI's messages and tools, and the forms in which chat templates expect them."""

from typing import Annotated, Any, Literal

from pydantic import Field

from castiron._server.errors import ApiError
from castiron._server.parameters import List, Parameters, parse_json
from castiron._server.replies.markup import CALL_ID
from castiron._server.replies.probing import Message


class Function(Parameters):
    name: Annotated[str, Field(pattern=r"^[a-zA-Z0-9_.-]{1,128}$")]
    description: str = ""
    parameters: dict[str, Any] = Field(default_factory=lambda: {"type": "object", "properties": {}})
    strict: bool = False


class Tool(Parameters):
    type: Literal["function"]
    function: Function

    def for_template(self) -> Message:
        return self.model_dump(exclude={"function": {"strict"}})


class TextPart(Parameters):
    type: Literal["text"]
    text: str


class CalledFunction(Parameters):
    name: str
    arguments: str
    parsed_arguments: Any = None  # the `openai` client adds it to an answer


class ToolCall(Parameters):
    id: str
    type: Literal["function"] = "function"
    function: CalledFunction
    index: int | None = None  # from a streamed answer


class ChatMessage(Parameters):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | List[TextPart] | None = None
    name: str | None = None
    reasoning_content: str | None = None
    tool_calls: List[ToolCall] = Field(default_factory=list)
    tool_call_id: str | None = None
    # Clients send an answer back with these.
    annotations: Any = None
    parsed: Any = None


def for_template(messages: list[ChatMessage], has_developer_role: bool) -> list[Message]:
    """Calls are numbered afresh, and a result gets the name of its call."""
    converted, calls, count = list[Message](), dict[str | None, Message](), 0
    for place, message in enumerate(messages):
        where = f"messages[{place}]"
        fields = message.model_dump(
            include={"role", "name", "reasoning_content"}, exclude_none=True
        )
        fields["content"] = _text_of(message, where)
        if message.role == "developer" and not has_developer_role:
            fields["role"] = "system"
        for call in message.tool_calls:
            function = {"name": call.function.name, "arguments": _arguments_of(call, where)}
            calls[call.id] = {"id": CALL_ID.format(count), "type": "function", "function": function}
            fields.setdefault("tool_calls", []).append(calls[call.id])
            count += 1
        if message.role == "tool":
            if not (called := calls.get(message.tool_call_id)):
                param = f"{where}.tool_call_id"
                raise ApiError(400, f"{param} must be the id of an earlier tool call", param)
            fields |= {"tool_call_id": called["id"], "name": called["function"]["name"]}
        converted.append(fields)
    return converted


def _text_of(message: ChatMessage, where: str) -> str:
    if message.role != "assistant":
        if message.content is None:
            raise ApiError(400, f"{where} has no content", f"{where}.content")
        if message.tool_calls:
            raise ApiError(400, f"{where}: only the assistant calls tools", f"{where}.tool_calls")
    if isinstance(message.content, list):
        return "\n".join(part.text for part in message.content)
    return message.content or ""


def _arguments_of(call: ToolCall, where: str) -> dict[str, Any]:
    text, what = call.function.arguments or "{}", f"the text of a call's arguments in {where}"
    if not isinstance(arguments := parse_json(text.encode(), what), dict):
        raise ApiError(400, f"{what} must be a JSON object", f"{where}.tool_calls")
    return arguments
