"""Tells the user what quantisation gained and what it cost."""

import math
from collections.abc import Iterable, Iterator, Mapping

from castiron._ir.dynamic import all_nodes
from castiron._ir.graph import Graph, Origin
from castiron._ir.quantised import LowPrecision
from castiron._quantise.noise import SUFFERS_BELOW, in_words
from castiron._quantise.prepared import Prepared
from castiron._quantise.quantise import Report
from castiron._quantise.recipe import PRECISIONS
from castiron._support.units import quantity

_LAYERS_SHOWN = 5


def describe_cost(scheme: str, methods: Mapping[str, Prepared], file_bytes: int) -> str:
    """An empty `scheme` stands for the user's own quantisation."""
    reports = {name: method.report for name, method in methods.items() if method.report}
    exact = (method.exact for method in methods.values())
    reference = "float32" if scheme else "its own scales, simulated in float32"
    lines = [
        f"{scheme or 'Quantised model'}: the file takes {quantity(file_bytes, 'B')}; the weights "
        f"would take {quantity(_float_bytes(exact), 'B')} in float32.",
        f"Signal-to-noise against {reference} (6 dB is one bit):",
    ]
    for name, report in reports.items():
        method = f"{name}: " if len(reports) > 1 else ""
        lines += (f"  {method}{x!r}: {y.text}" for x, y in report.outputs.items())
    ops = (node.op for method in methods.values() for node in method.graph.nodes)
    if any(isinstance(op, LowPrecision) and op.sums_in_halves for op in ops):
        lines.append("Code for +fp16fml also rounds inputs and sums, which costs about 7 dB more.")
    fullest = max(reports.values(), key=lambda report: len(report.noise))
    lines += _layers(fullest, f"in {scheme}" if scheme in PRECISIONS else "quantised")
    is_exact = all(x.decibels == math.inf for x in fullest.outputs.values() if x.share == 1)
    if scheme and not fullest.noise and is_exact:
        lines.append("No layer gains by it, so all stay as they are.")
    return "\n".join(lines)


def _layers(report: Report, state: str) -> Iterator[str]:
    def worst(layers: Iterable[tuple[float, Origin]]) -> Iterator[str]:
        for decibels, origin in sorted(layers, key=lambda layer: layer[0])[:_LAYERS_SHOWN]:
            yield f"  {str(origin) or 'forward'}: {in_words(decibels)}"

    if report.noise:
        yield (
            f"{len(report.noise)} of {report.layers} layers are {state}. These lose most by "
            "their own rounding, and keep_float can spare them:"
        )
        yield from worst(report.noise)
    if report.kept_float:
        yield f"{len(report.kept_float)} stay float, since they fell below {SUFFERS_BELOW} dB:"
        yield from worst(report.kept_float)


def _float_bytes(graphs: Iterable[Graph]) -> int:
    arrays = (value.data for graph in graphs for node in all_nodes(graph) for value in node.inputs)
    stored = (x for x in arrays if x is not None and 0 not in x.strides)
    return 4 * sum({(x.ctypes.data, x.size): x.size for x in stored}.values())
