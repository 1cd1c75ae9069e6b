"""Runs AMX's real instructions on any x86 CPU, in a runner that has emulator.c."""

import functools
import os
import re
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from runtime.native import RUNTIME, SOURCES, finished, gcc
from stages import runnable

from castiron._backends.cpu import targets

(AMX,) = targets.resolve("x86_64-v4+vnni+bf16+amx")
_EXTENSION = AMX.extensions[-1]
_HERE = Path(__file__).parent


class Counts(NamedTuple):
    requests: int  # for the system's permission
    configurations: int
    products: int


def with_real_tiles(target):
    """Its other instructions are this CPU's."""
    host = runnable(target)
    features = dict.fromkeys([*host.features, *_EXTENSION.cpuinfo.split()])
    return replace(host, features=tuple(features), flags=(*host.flags, _EXTENSION.flag))


def with_twins(target):
    native = targets.native()
    return target.emulated_on(native.extended(x for x in native.extensions if x != _EXTENSION))


@functools.cache
def _built():
    folder = tempfile.TemporaryDirectory(prefix="castiron-test-")
    gcc("-O2", "-c", _HERE / "emulator.c", cwd=folder.name)
    sources = [*SOURCES, *RUNTIME.glob("runner/*.c"), "emulator.o"]
    options = ["-include", _HERE / "pretended.h", "-Wl,--wrap=syscall", "-lm"]
    gcc("-O0", *sources, *options, "-o", "runner", cwd=folder.name)
    return folder


def emulator_object():
    return Path(_built().name, "emulator.o")


def run(*arguments, pretend="", program=None, cwd=None):
    """The finished runner, or `program`, and what the emulator counted."""
    command = program or Path(_built().name, "runner"), *arguments
    done = finished(*command, cwd=cwd, env={**os.environ, "PRETEND": pretend})
    counts = re.search(r"(\d+) requests, (\d+) configurations, (\d+) products", done.stdout)
    assert counts, done.stderr
    return done, Counts(*map(int, counts.groups()))
