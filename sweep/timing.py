"""Times one model's saved files, castiron and ONNX Runtime taking turns. It needs no PyTorch."""

import functools
import os
import statistics
import time
from collections.abc import Callable

import castiron
from benchmarks.answers import Answers
from benchmarks.engines import onnxruntime
from benchmarks.machine import pick_cpus
from castiron._runtime.program import run_ports
from sweep.catalogue import Entry
from sweep.profile import write_profile
from sweep.records import IRON, ONNX, PROFILE, Peer, Timing, folder_of

SECONDS = 1.5
MIN_ROUNDS = 3
_TURN_SECONDS = 0.075


def run(entry: Entry) -> None:
    os.sched_setaffinity(0, pick_cpus(1))
    folder = folder_of(entry)
    answers = Answers.load(folder)
    program = castiron.load(folder / IRON, threads=1)
    calls = {"castiron": functools.partial(run_ports, program, answers.inputs)}
    if (peer := Peer.load(entry)) and not peer.failure:
        session = onnxruntime.load(folder / ONNX, threads=1)
        calls["onnxruntime"] = functools.partial(session, *answers.inputs)
    for engine, call in calls.items():
        same, error = answers.check(call())
        if not same:
            raise ValueError(f"{engine} is now wrong by {error:.0e}; check {entry.title} again")
    medians = _race(calls)
    Timing(medians["castiron"], medians.get("onnxruntime")).save(entry)
    write_profile(folder / IRON, answers.inputs, folder / PROFILE)


def _race(calls: dict[str, Callable[..., object]]) -> dict[str, float]:
    times: dict[str, list[float]] = {engine: [] for engine in calls}
    rounds, deadline = 0, time.perf_counter() + SECONDS
    while rounds < MIN_ROUNDS or time.perf_counter() < deadline:
        for engine, call in calls.items():
            times[engine] += _take_turn(call)
        rounds += 1
    return {engine: statistics.median(found) for engine, found in times.items()}


def _take_turn(call: Callable[[], object]) -> list[float]:
    times: list[float] = []
    while sum(times) < _TURN_SECONDS:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    # The first call found the other engine's data in the caches.
    return times[1:] or times
