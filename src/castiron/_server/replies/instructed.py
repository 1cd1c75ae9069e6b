"""Tools for a model whose template has no form for them: they are explained in the messages."""

import json
from typing import Any

from castiron._server.replies.calls import CallFormat, JsonArguments
from castiron._server.replies.probing import Message

FORMAT = CallFormat(
    opening='<tool_call>\n{"name": "',
    arguments=JsonArguments('", "arguments": '),
    separator=None,  # a model that is new to tools and must call one would go on calling
    closing="}\n</tool_call>",
)

_INSTRUCTION = """You can use these tools:
{tools}

To use one, write its name and arguments like this:
{example}

"""


def with_tools_as_text(messages: list[Message], tools: list[Message] | None) -> list[Message]:
    plain: list[Message] = []
    for before, message in zip([{}, *messages], messages, strict=False):
        if message["role"] != "tool":
            calls = [_call(each["function"]) for each in message.get("tool_calls", ())]
            text = "\n".join(filter(None, [message["content"], *calls]))
            plain.append(
                {k: v for k, v in message.items() if k != "tool_calls"} | {"content": text}
            )
            continue
        result = f"<tool_response>\n{message['content']}\n</tool_response>"
        if before.get("role") == "tool":  # some templates want the speakers to take turns
            plain[-1]["content"] += f"\n{result}"
        else:
            plain.append({"role": "user", "content": result})
    if tools:  # not in a system message of its own, which some templates refuse
        listed = "\n".join(_json(each["function"]) for each in tools)
        example = _call({"name": "NAME", "arguments": {"KEY": "VALUE"}})
        plain[0]["content"] = (
            _INSTRUCTION.format(tools=listed, example=example) + plain[0]["content"]
        )
    return plain


def _call(function: Message) -> str:
    return f"<tool_call>\n{_json(function)}\n</tool_call>"


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
