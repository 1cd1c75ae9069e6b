"""The `castiron` command. Each subcommand is a module with `add_arguments` and `execute`."""

import argparse
import importlib
import io
import os
import pkgutil
import sys
from collections.abc import Sequence
from importlib import metadata
from typing import NoReturn

from castiron._cli.terminal import printable
from castiron._support.distribution import version
from castiron._support.errors import Error

_MODULES = {
    found.name: importlib.import_module(f"{__name__}.{found.name}")
    for found in pkgutil.iter_modules(__path__)
}
_COMMANDS = {name: module for name, module in _MODULES.items() if hasattr(module, "execute")}

# What a shell reports for a process that SIGINT or SIGPIPE ended.
_INTERRUPTED, _BROKEN_PIPE = 130, 141

# Importing Ultralytics to read a checkpoint should not reach the network, install or print.
_ULTRALYTICS_SETTINGS = {"YOLO_OFFLINE": "1", "YOLO_AUTOINSTALL": "0", "YOLO_VERBOSE": "0"}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {printable(message)} (see `{self.prog} --help`)\n")


def main(argv: Sequence[str] | None = None) -> int:
    sys.stdout = sys.stdout or open(os.devnull, "w")  # noqa: SIM115 (it was closed)
    if os.name == "nt" and "PYTHONIOENCODING" not in os.environ:
        _use_utf8()
    options = _parse(argv)
    for name, value in _ULTRALYTICS_SETTINGS.items():
        os.environ.setdefault(name, value)
    try:
        _COMMANDS[options.command].execute(options)
        sys.stdout.flush()
    except KeyboardInterrupt:
        return _INTERRUPTED
    except BrokenPipeError:
        # Python flushes once more as it exits, and would complain.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _BROKEN_PIPE
    except (Error, OSError, MemoryError) as error:
        lines = map(printable, _explain(error).split("\n"))
        print("castiron: " + "\n".join(lines), file=sys.stderr)
        return 1
    return 0


def _use_utf8() -> None:
    """Windows would give pipes and files a code page that lacks most of the world's letters."""
    for stream in (sys.stdin, sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper) and stream.encoding != "utf-8":
            stream.reconfigure(encoding="utf-8", errors=stream.errors)


def _parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = _Parser(prog="castiron", description="Compile PyTorch models, and run the result.")
    parser.add_argument("--version", action="version", version=f"castiron {_version()}")
    subparsers = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, command in _COMMANDS.items():
        summary = command.__doc__
        command.add_arguments(subparsers.add_parser(name, help=summary, description=summary))
    options, rest = parser.parse_known_args(argv)
    if rest and ("inputs" not in options or any(each.startswith("-") for each in rest)):
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    if rest:  # argparse leaves the input files that follow a flag
        options.inputs = options.inputs + rest
    return options


def _version() -> str:
    try:
        return version()
    except metadata.PackageNotFoundError:
        return "(not installed)"


def _explain(error: Exception) -> str:
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}"
    if isinstance(error, MemoryError):
        return f"out of memory. {error}".strip()
    return str(error)
