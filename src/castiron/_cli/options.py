"""Arguments that several commands share."""

import argparse
import os
from collections.abc import Iterable

from castiron._atomic_file import check_writable
from castiron._errors import InputError
from castiron._program import Program, load


def add_program_arguments(parser: argparse.ArgumentParser, inputs_help: str) -> None:
    parser.add_argument("file", metavar="MODEL.iron")
    parser.add_argument("inputs", metavar="INPUT", nargs="*", default=[], help=inputs_help)
    parser.add_argument("--method", metavar="NAME", help="default: the first")
    parser.add_argument(
        "--threads", type=int, metavar="N", help="default: the physical cores that may be used"
    )


def open_program(options: argparse.Namespace) -> Program:
    program = load(options.file, options.threads)
    return program if options.method is None else program.method(options.method)


def check_output(output: str, inputs: Iterable[str]) -> None:
    """Fails before the work is done, if its result could not or should not be written."""
    for source in inputs:
        if os.path.exists(output) and os.path.exists(source) and os.path.samefile(output, source):
            raise InputError(f"{output}: the output would overwrite the input {source}")
    check_writable(output)
