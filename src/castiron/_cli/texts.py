"""The texts that `embed` and `rank` read."""

import argparse
import codecs
import sys
from pathlib import Path

from castiron._cli.options import add_threads
from castiron._support.errors import InputError


def add_text_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("inputs", nargs="*", metavar="TEXT", help="default: each line of the standard input")
    add("--lines", metavar="FILE", help="read a text from each line of this UTF-8 file")
    add_threads(parser)


def read_texts(options: argparse.Namespace) -> list[str]:
    """An empty line is a text too, so that results keep the lines' numbers."""
    if options.inputs and options.lines:
        raise InputError("give texts or --lines, not both")
    if options.inputs:
        return list(options.inputs)
    if not options.lines and (not sys.stdin or sys.stdin.isatty()):
        raise InputError("give texts as arguments, with --lines FILE, or through a pipe")
    data = Path(options.lines).read_bytes() if options.lines else sys.stdin.buffer.read()
    texts, name = [], options.lines or "the input"
    for number, line in enumerate(data.removeprefix(codecs.BOM_UTF8).splitlines(), 1):
        try:
            texts.append(line.decode())
        except UnicodeDecodeError:
            raise InputError(f"line {number} of {name} is not UTF-8") from None
    return texts
