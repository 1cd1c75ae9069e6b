"""One typical call in the Trace Event Format, which Perfetto and chrome://tracing open."""

import itertools
import json
from collections.abc import Iterator
from typing import Any

from castiron._cli.reports.report import Report, enclosing

_TRACK = {"pid": 1, "tid": 1}


def trace(report: Report) -> bytes:
    names = {
        "process_name": f"castiron, {report['target']}",
        "thread_name": f"threads: {report['threads']}",
    }
    labels = ({"ph": "M", "name": k, "args": {"name": v}, **_TRACK} for k, v in names.items())
    events = [*labels, *_slices(report)]
    return json.dumps({"traceEvents": events, "displayTimeUnit": "ns"}).encode()


def _slices(report: Report) -> Iterator[dict[str, Any]]:
    """Layers nest in their modules. Begin and end events spare the reader sums that could round."""
    now = 0.0  # in microseconds
    entered: list[str] = []

    def begin(name: str, category: str, **args: object) -> dict[str, Any]:
        return {
            "ph": "B",
            "name": name,
            "cat": category,
            "ts": round(now, 3),
            "args": args,
            **_TRACK,
        }

    def ends(count: int) -> Iterator[dict[str, Any]]:
        return itertools.repeat({"ph": "E", "ts": round(now, 3), **_TRACK}, count)

    yield begin(report["method"], "method")
    for layer in report["layers"]:
        modules = list(enclosing(layer["module"]))
        shared = sum(a == b for a, b in zip(entered, modules, strict=False))
        yield from ends(len(entered) - shared)
        yield from (begin(module, "module") for module in modules[shared:])
        entered = modules
        facts = {key: layer[key] for key in ("step", "kernel", "source", "gflops") if layer[key]}
        yield begin(" + ".join(layer["operators"]) or layer["kernel"], "layer", **facts)
        now += layer["ms"] * 1e3
        yield from ends(1)
    yield from ends(len(entered) + 1)
