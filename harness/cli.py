"""The options, progress messages and output that the commands share."""

import argparse
import json
import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path

from harness.process import ChildError


def add_output_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON instead of Markdown")
    parser.add_argument("--save", type=_new_file, metavar="FILE", help="also write the JSON here")


def publish(options: argparse.Namespace, markdown: Iterable[object], record: object) -> None:
    """Print the blocks of `markdown`, or else `record`, which may hold dataclasses, as JSON."""
    as_json = json.dumps(record, indent=2, default=asdict)
    print(as_json if options.json else "\n\n".join(map(str, markdown)), flush=True)
    if options.save:
        options.save.write_text(f"{as_json}\n")


def progress(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


@contextmanager
def exit_on_child_error() -> Iterator[None]:
    """End the command with the child's own output, in place of this process's traceback."""
    try:
        yield
    except ChildError as error:
        sys.exit("\n".join([*getattr(error, "__notes__", ()), str(error)]))


def _new_file(text: str) -> Path:
    """Refuse now what would fail after the long run."""
    path = Path(text)
    if path.is_dir() or not os.access(path.parent, os.W_OK):
        raise argparse.ArgumentTypeError(f"cannot write {text}")
    return path
