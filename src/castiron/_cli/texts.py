"""The texts that `embed` and `rank` read."""

import argparse
import sys
from pathlib import Path

from castiron._support.errors import InputError


def add_text_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("inputs", nargs="*", metavar="TEXT", help="default: each line of the standard input")
    add("--lines", metavar="FILE", help="read a text from each line of this UTF-8 file")
    add("--threads", type=int, metavar="N", help="default: the big cores that may be used")


def read_texts(options: argparse.Namespace) -> list[str]:
    """An empty line is a text too, so that results keep the lines' numbers."""
    if options.inputs and options.lines:
        raise InputError("give texts or --lines, not both")
    if options.inputs:
        return list(options.inputs)
    if not options.lines and (not sys.stdin or sys.stdin.isatty()):
        raise InputError("give texts as arguments, with --lines FILE, or through a pipe")
    data = Path(options.lines).read_bytes() if options.lines else sys.stdin.buffer.read()
    try:
        lines = data.decode().removeprefix("\ufeff").split("\n")
    except UnicodeDecodeError as error:
        number = data.count(b"\n", 0, error.start) + 1
        raise InputError(f"line {number} of {options.lines or 'the input'} is not UTF-8") from None
    return [line.removesuffix("\r") for line in (lines if lines[-1] else lines[:-1])]
