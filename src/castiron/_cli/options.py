"""Arguments that several commands share."""

import argparse
import json
import math
import os
import stat
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from castiron._format.bundle import Bundle, Method, Port
from castiron._format.reader import read_bundle
from castiron._format.sections import allocate
from castiron._runtime.instance import check_file
from castiron._runtime.program import Program, load
from castiron._support.atomic_file import check_writable
from castiron._support.dtypes import FLOATS, DType
from castiron._support.errors import InputError, LoadError


@dataclass(frozen=True)
class CheckedFile:
    contents: memoryview
    bundle: Bundle
    runs_as: str | None  # the target whose code this machine would run
    why_not: str  # why there is none, or why code for a GPU was passed over


_PYTHON_WORDS = {"None": None, "True": True, "False": False}


def add_program_arguments(
    parser: argparse.ArgumentParser, inputs_help: str, file: str = "MODEL.iron"
) -> None:
    parser.add_argument("file", metavar=file)
    parser.add_argument("inputs", metavar="INPUT", nargs="*", default=[], help=inputs_help)
    parser.add_argument("--method", metavar="NAME", help="default: the first")
    add_threads(parser)
    parser.add_argument(
        "--device", type=int, metavar="N", help="the GPU to use (default: the first, or the CPU)"
    )


def add_threads(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--threads", type=int, metavar="N", help="default: the big cores that may be used"
    )


def open_program(options: argparse.Namespace) -> Program:
    program = load(options.file, options.threads, device=options.device)
    return program if options.method is None else program.method(options.method)


def read_file(path: str) -> CheckedFile:
    """Runs none of it, so the file may be for any machine."""
    try:
        contents = _read(path)
        chosen, why_not = check_file(contents)
        bundle = read_bundle(contents)
    except LoadError as error:
        raise LoadError(f"{path}: {error}") from None
    runs_as = None if chosen is None else bundle.builds[chosen].target
    return CheckedFile(contents, bundle, runs_as, why_not)


def _read(path: str) -> memoryview:
    facts = os.stat(path)
    if not stat.S_ISREG(facts.st_mode):
        raise LoadError("cannot read the file: it is not a regular file")
    file = allocate(facts.st_size)
    with open(path, "rb") as source:
        return file[: source.readinto(file)]


def duration(text: str) -> float:
    try:
        if 0 <= float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"needs a number of seconds, got {text!r}")


def made_up_inputs(method: Method) -> list[np.ndarray]:
    return [_made_up(port, seed) for seed, port in enumerate(method.inputs)]


def _made_up(port: Port, seed: int) -> np.ndarray:
    """One is a safe index, divisor and mask, where a random integer may not be."""
    if port.dtype not in FLOATS:
        return np.ones(port.upper_shape, port.dtype.numpy)
    values = np.random.default_rng(seed).random(port.upper_shape, np.float32)
    if port.dtype is DType.bfloat16:
        return np.asarray(values.view(np.uint32) >> 16, np.uint16)
    return np.asarray(values, port.dtype.numpy)


def check_output(output: str, inputs: Iterable[str]) -> None:
    """Fails before the work is done, if its result could not or should not be written."""
    for source in inputs:
        if os.path.exists(output) and os.path.exists(source) and os.path.samefile(output, source):
            raise InputError(f"{output}: the output would overwrite the input {source}")
    check_writable(output)


def setting(text: str) -> tuple[str, Any]:
    name, _, value = text.partition("=")
    if name in ("self", "prompt", "audio"):
        raise argparse.ArgumentTypeError(f"there is no setting {name!r}")
    try:
        return name, _PYTHON_WORDS[value] if value in _PYTHON_WORDS else json.loads(value)
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not a name, = and a value in JSON") from None
