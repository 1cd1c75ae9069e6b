"""Measure a .iron file's latency and memory."""

import argparse
import json
import re
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from castiron._cli.inputs import INPUTS_HELP, read_call
from castiron._cli.options import add_program_arguments, duration, made_up_inputs, open_program
from castiron._cli.terminal import say_table
from castiron._runtime.program import Program, describe, run_ports
from castiron._support.units import quantity

_WARM_UP_SHARE = 0.2
_FEWEST_CALLS = 3


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_program_arguments(
        parser, f"{INPUTS_HELP} (default: random floats, and ones, at the largest sizes)"
    )
    parser.add_argument(
        "--seconds", type=duration, default=2.0, metavar="S", help="how long to time (default: 2)"
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def execute(options: argparse.Namespace) -> None:
    resident_before, _ = _resident_bytes()
    start = time.perf_counter()
    program = open_program(options)
    load_ms = (time.perf_counter() - start) * 1e3
    description = describe(program)
    method = description.method
    routine = description.routines[description.methods.index(method)]
    inputs = read_call(options.inputs, program) if options.inputs else made_up_inputs(method)

    first_call_ms = _time_calls(program, inputs, options.seconds * _WARM_UP_SHARE, 1)[0]
    calls_ms = _time_calls(program, inputs, options.seconds, _FEWEST_CALLS)
    _, peak = _resident_bytes()
    report = {
        "method": method.name,
        "target": description.target,
        "device": program.device,
        "gpu": description.gpu_name or None,
        "threads": description.threads,
        "calls": len(calls_ms),
        "median_ms": float(np.median(calls_ms)),
        "min_ms": min(calls_ms),
        "p90_ms": float(np.percentile(calls_ms, 90)),
        "first_call_ms": first_call_ms,
        "load_ms": load_ms,
        "file_bytes": description.file_bytes,
        "arena_bytes": routine.arena_bytes,
        "scratch_bytes": routine.scratch_bytes * description.threads,
        "peak_resident_bytes": peak,
        "added_resident_bytes": peak - resident_before,
    }
    if options.json:
        print(json.dumps(report, indent=2))
    else:
        _say_report(report)


def _time_calls(
    program: Program, inputs: Sequence[np.ndarray], seconds: float, fewest: int
) -> list[float]:
    calls_ms: list[float] = []
    deadline = time.perf_counter() + seconds
    while len(calls_ms) < fewest or time.perf_counter() < deadline:
        program.reset()  # a cache would otherwise fill up
        start = time.perf_counter()
        run_ports(program, inputs)
        calls_ms.append((time.perf_counter() - start) * 1e3)
    return calls_ms


def _resident_bytes() -> tuple[int, int]:
    """Now, and at most. Zero where the system does not say."""
    if sys.platform == "win32":
        from castiron._support.windows import working_set

        return working_set()
    if sys.platform == "darwin":
        import resource

        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        return peak, peak
    status = Path("/proc/self/status")  # `getrusage` would count the parent's peak as ours
    found = dict(re.findall(r"Vm(\w+):\s*(\d+) kB", status.read_text() if status.exists() else ""))
    return int(found.get("RSS", 0)) << 10, int(found.get("HWM", 0)) << 10


def _say_report(report: dict[str, Any]) -> None:
    shown = {
        key: quantity(value, "B") if key.endswith("_bytes") else value
        for key, value in report.items()
    }
    lines = {
        "program": "{method} for {target}, threads: {threads}",
        "latency": "{median_ms:.3f} ms median, {min_ms:.3f} min, {p90_ms:.3f} p90, {calls} calls",
        "start": "{load_ms:.1f} ms to load, {first_call_ms:.1f} ms for the first call",
        "memory": "file {file_bytes}, arena {arena_bytes}, scratch {scratch_bytes}",
        "process": "peak {peak_resident_bytes}, {added_resident_bytes} above its start",
    }
    if report["gpu"]:
        lines["program"] = "{method} for {target}, on {device} ({gpu})"
        lines["latency"] += ", with the copies to and from the GPU"
    say_table([(label, line.format(**shown)) for label, line in lines.items()])
