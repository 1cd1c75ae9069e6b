"""Times one model's saved files, castiron and ONNX Runtime taking turns. It needs no PyTorch."""

import functools
import os

from benchmarks.answers import Answers
from benchmarks.engines import onnxruntime
from benchmarks.engines.castiron import load_flat
from harness.machine import pick_cpus
from harness.timing import medians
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
    calls = {"castiron": functools.partial(load_flat(folder / IRON, threads=1), *answers.inputs)}
    if (peer := Peer.load(entry)) and not peer.failure:
        session = onnxruntime.load(folder / ONNX, threads=1)
        calls["onnxruntime"] = functools.partial(session, *answers.inputs)
    for engine, call in calls.items():
        same, error = answers.check(call())
        if not same:
            raise ValueError(f"{engine} is now wrong by {error:.0e}; check {entry.title} again")
    ours, *theirs = medians(list(calls.values()), _TURN_SECONDS, MIN_ROUNDS, SECONDS)
    Timing(ours, theirs[0] if theirs else None).save(entry)
    write_profile(folder / IRON, answers.inputs, folder / PROFILE)
