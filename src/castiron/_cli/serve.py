"""Serve language, embedding and speech models through OpenAI's API."""

import argparse
import ipaddress
import os
import re
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from castiron._cli.options import add_threads
from castiron._cli.terminal import printable
from castiron._support.distribution import require
from castiron._support.errors import InputError, LoadError

_KEY_VARIABLE = "CASTIRON_API_KEY"
_PACKAGES = "starlette uvicorn pydantic python_multipart".split()
_INTERRUPTED = 130


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("inputs", metavar="FILE", nargs="+", help="a model is named after its file; or NAME=FILE")
    add("--host", default="127.0.0.1", help="the address to listen on (default: 127.0.0.1)")
    add("--port", type=_integer(0, 65535), default=8000, help="default: 8000; 0 takes a free one")
    add("--api-key", metavar="KEY", help=f"clients must send it (default: ${_KEY_VARIABLE})")
    add(
        "--allow-origin",
        action="append",
        default=[],
        type=_origin,
        metavar="ORIGIN",
        help="take requests from its pages, as in http://localhost:3000, or *; may be repeated",
    )
    add(
        "--allow-host",
        action="append",
        default=[],
        type=_host_name,
        metavar="NAME",
        help="answer to this name too, besides localhost and IP addresses, or *; may be repeated",
    )
    add(
        "--parallel",
        type=_integer(1, 1024),
        default=8,
        metavar="N",
        help="answers that each model works on at once (default: 8)",
    )
    add(
        "--queue",
        type=_integer(0, 65536),
        default=64,
        metavar="N",
        help="further requests that may wait for each model (default: 64)",
    )
    add_threads(parser)


def execute(options: argparse.Namespace) -> None:
    require("Serving", "serve", *_PACKAGES, error=LoadError)
    from castiron._server.app import Server, listen
    from castiron._server.guard import Access
    from castiron._server.models import Served, load_model
    from castiron._server.slots import Slots

    hosts = [options.host.lower(), *options.allow_host]
    access, files = (
        Access(_key(options.api_key), options.allow_origin, hosts),
        _named(options.inputs),
    )
    with listen(options.host, options.port) as listener:
        models = [
            Served(name, load_model(file, options.threads), Slots(options.parallel, options.queue))
            for name, file in files.items()
        ]
        server, (address, port, *_) = Server(models, access), listener.getsockname()
        if access.key is None and not ipaddress.ip_address(address).is_loopback:
            print(
                "castiron: anyone who can reach this machine can use the models. To ask for a key, "
                f"set {_KEY_VARIABLE}",
                file=sys.stderr,
            )
        url = f"http://{f'[{address}]' if ':' in address else address}:{port}/v1"
        print(f"Serving {printable(', '.join(files))} at {url}", flush=True)
        try:
            server.run([listener])
        except KeyboardInterrupt:
            os._exit(_INTERRUPTED)  # Python would wait for a model's step, which can be long


def _named(arguments: Sequence[str]) -> dict[str, str]:
    files: dict[str, str] = {}
    for argument in arguments:
        name, _, file = argument.partition("=")
        if not (name and file) or os.path.exists(argument):
            name, file = Path(argument).stem, argument
        name = name.encode(errors="replace").decode()
        if name in files:
            raise InputError(f"two models have the name {name}. Give one another, as NAME=FILE")
        files[name] = file
    return files


def _key(given: str | None) -> str | None:
    """An empty one is most likely a variable that was not set, so it does not mean none."""
    key = os.environ.get(_KEY_VARIABLE) if given is None else given
    if key is not None and not re.fullmatch("[!-~]+", key):
        source = _KEY_VARIABLE if given is None else "--api-key"
        raise InputError(f"{source} must be one or more ASCII characters, with no spaces")
    return key


def _origin(text: str) -> str:
    """As a browser writes it."""
    origin = re.sub(r"^(http://.*):80$|^(https://.*):443$", r"\1\2", text.lower().removesuffix("/"))
    if not re.fullmatch(r"\*|[a-z][a-z0-9+.-]*://[^/*\s]+", origin):
        raise argparse.ArgumentTypeError(f"needs one such as http://localhost:3000, got {text!r}")
    return origin


def _host_name(text: str) -> str:
    if not re.fullmatch(r"\*|[\w.-]+", text):
        raise argparse.ArgumentTypeError(f"needs a name with no scheme or port, got {text!r}")
    return text.lower().removesuffix(".")


def _integer(least: int, most: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not (text.isdecimal() and least <= int(text) <= most):
            raise argparse.ArgumentTypeError(
                f"needs an integer from {least} to {most}, got {text!r}"
            )
        return int(text)

    return parse
