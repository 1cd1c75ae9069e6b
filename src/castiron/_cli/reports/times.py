"""The time of each step of several calls: measured here, or read from the runner's file."""

import json
import time
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from castiron._format.bundle import Bundle
from castiron._format.records import HEADER
from castiron._runtime.opened import OpenedMethod
from castiron._runtime.program import Program, describe, time_steps
from castiron._support.errors import InputError

_FEWEST_RUNS, _MOST_RUNS = 5, 1000
_NANOSECONDS = range(1 << 53)  # those that a float holds exactly


@dataclass(frozen=True)
class Times:
    threads: int
    nanoseconds: np.ndarray  # [run, step]
    at_largest_sizes: bool  # and so, whether the layers' FLOP counts are those of these calls


def measure(program: Program, inputs: Sequence[np.ndarray], seconds: float) -> Times:
    description = describe(program)
    ports = description.method.inputs

    def run() -> list[float]:
        program.reset()  # a cache would otherwise fill up
        return time_steps(program, inputs)

    run()  # the first call also pays for fresh pages
    runs: list[list[float]] = []
    deadline = time.perf_counter() + seconds
    while len(runs) < _FEWEST_RUNS or (time.perf_counter() < deadline and len(runs) < _MOST_RUNS):
        runs.append(run())
    largest = all(x.shape == port.upper_shape for x, port in zip(inputs, ports, strict=True))
    return Times(description.threads, np.rint(np.array(runs) * 1e9).astype(np.int64), largest)


def file_hash(contents: memoryview) -> str:
    """It covers every byte of a .iron file."""
    return f"{HEADER.unpack_first(contents).header_hash:016x}"


def read_times(path: str, bundle: Bundle, expected_hash: str) -> tuple[OpenedMethod, Times]:
    """What `castiron-run --profile` wrote, and the part of `bundle` that it is about."""
    try:
        with open(path, "rb") as file:
            record = json.load(file)
        name, target, threads, runs = (record[x] for x in ("method", "target", "threads", "runs"))
        found_hash = record["file"]
        counts = [threads, *(count for run in runs for count in run)]
        if not runs or not all(type(x) is int and x in _NANOSECONDS for x in counts):
            raise ValueError
    except (LookupError, TypeError, ValueError, RecursionError):
        raise InputError(
            f"{path}: holds no times of steps; write them with `castiron-run --profile FILE`"
        ) from None

    def other_file(reason: str) -> InputError:
        return InputError(f"{path}: these times come from another .iron file: {reason}")

    method = next((method for method in bundle.methods if method.name == name), None)
    build = next((build for build in bundle.builds if build.target == target), None)
    if method is None or build is None:
        raise other_file(f"this one has no method {name!r} for the target {target!r}")
    opened = OpenedMethod(bundle, build, method)
    steps = len(opened.routine.layers)
    for run in runs:
        if len(run) != steps:
            raise other_file(f"they are for {len(run)} steps, and this one has {steps}")
    if found_hash != expected_hash:
        raise other_file("give the very file that castiron-run ran, or run this one")
    is_static = all(port.is_static for port in method.inputs)
    return opened, Times(threads, np.array(runs, np.int64), is_static)
