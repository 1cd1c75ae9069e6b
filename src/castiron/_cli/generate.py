"""Generate text with a compiled language model."""

import argparse
import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from castiron import llm
from castiron._cli.options import add_threads, setting
from castiron._cli.terminal import harmless, printable
from castiron._support.errors import InputError

_FOR_TEMPLATE = ("tools", "enable_thinking", "chat_template_kwargs")
_FLAGS = """max_tokens temperature top_k top_p min_p repetition_penalty presence_penalty
    frequency_penalty seed stop schema tools enable_thinking skip_special_tokens""".split()


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("file", metavar="LLM.iron")
    add("--prompt", metavar="TEXT", help="default: a chat, with a line of input for each turn")
    kind = parser.add_mutually_exclusive_group()
    kind.add_argument("--system", metavar="TEXT", help="the chat's system message")
    kind.add_argument("--raw", action="store_true", help="continue the text, with no chat template")
    add("--max-tokens", type=int, metavar="N", help="default: the model's, or until a stop")
    add("--temperature", type=float, metavar="T", help="0 is greedy; default: the model's")
    add("--top-k", type=int, metavar="K", help="draw from this many likeliest tokens; 0 for all")
    add("--top-p", type=float, metavar="P", help="draw from this likeliest share")
    add("--min-p", type=float, metavar="P", help="draw no token below this share of the likeliest")
    add("--repetition-penalty", type=float, metavar="R", help="above 1, it discourages repeats")
    add("--presence-penalty", type=float, metavar="X", help="lowers each token that it has made")
    add("--frequency-penalty", type=float, metavar="X", help="the same, for each time that it has")
    add(
        "--set",
        action="append",
        default=[],
        type=setting,
        metavar="NAME=VALUE",
        help="any setting of generation_config.json, with its value in JSON; may be repeated",
    )
    add("--seed", type=int, metavar="N", help="to draw the same text again")
    add(
        "--stop", action="append", default=[], metavar="TEXT", help="end before it; may be repeated"
    )
    add("--schema", type=_json, metavar="JSON", help="hold the text to this JSON schema, or file's")
    add("--tools", type=_json, metavar="JSON", help="a list of tools for the chat, or its file")
    add(
        "--thinking",
        action=argparse.BooleanOptionalAction,
        dest="enable_thinking",
        help="the chat template's enable_thinking",
    )
    add(
        "--special-tokens",
        action="store_false",
        dest="skip_special_tokens",
        help="keep them in the text",
    )
    add_threads(parser)


def execute(options: argparse.Namespace) -> None:
    model = llm.load(options.file, options.threads)
    if not isinstance(model, llm.LanguageModel):
        raise InputError(f"{options.file} generates no text: use `castiron embed` or `rank`")
    if options.system is None and (options.raw or not model.has_chat_template):
        if options.prompt is None:
            cause = "with --raw" if options.raw else "without a chat template"
            raise InputError(f"{cause} there is no chat: give a text with --prompt")
        _say_answer(model, options.prompt, options)
        return
    # A wrong flag should not wait for the first turn.
    model.generate([0], **{k: x for k, x in _sampling(options).items() if k not in _FOR_TEMPLATE})
    messages = [] if options.system is None else [{"role": "system", "content": options.system}]
    for turn in _turns() if options.prompt is None else [options.prompt]:
        asked = [*messages, {"role": "user", "content": turn}]
        try:
            answer = _say_answer(model, asked, options)
        except InputError as problem:
            if options.prompt is not None or not sys.stdin.isatty():
                raise
            print(f"castiron: {printable(str(problem))}", file=sys.stderr)  # and the chat goes on
        else:
            messages = [*asked, {"role": "assistant", "content": answer}]


def _turns() -> Iterator[str]:
    while sys.stdin:
        if sys.stdin.isatty():
            print("> ", end="", file=sys.stderr, flush=True)
        if not (line := sys.stdin.buffer.readline()):
            return
        if turn := line.decode(sys.stdin.encoding, "surrogateescape").lstrip("\ufeff").strip():
            yield turn


def _json(given: str) -> Any:
    """The text itself, or the file that it names."""
    try:
        return json.loads(given if given.lstrip()[:1] in ("{", "[") else Path(given).read_bytes())
    except OSError as error:
        raise argparse.ArgumentTypeError(f"cannot read {given!r}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise argparse.ArgumentTypeError(f"it is not valid JSON: {error}") from None


def _sampling(options: argparse.Namespace) -> dict[str, Any]:
    flags = {name: getattr(options, name) for name in _FLAGS}
    return {name: value for name, value in flags.items() if value is not None} | dict(options.set)


def _say_answer(
    model: llm.LanguageModel, prompt: str | llm.Messages, options: argparse.Namespace
) -> str:
    stream = model.generate(prompt, **_sampling(options))
    answer = ""
    for piece in stream:
        answer += piece
        print(harmless(piece), end="", flush=True)
    print(flush=True)
    if stream.reason == "context":
        print(f"castiron: the context of {model.context} tokens is full", file=sys.stderr)
    return answer
