"""Refuses a call in which a NaN or an infinity would be rounded to a calibrated integer.

It would saturate there, and come out as an ordinary answer. What is computed from integers alone
is finite, so a typical model checks only its input.
"""

from dataclasses import replace

import numpy as np

from castiron._ir import dynamic, ops
from castiron._ir.builder import Builder
from castiron._ir.graph import Graph, Node, Value
from castiron._ir.quantised import Quantize
from castiron._support.dtypes import FLOATS

_MESSAGE = (
    "a NaN or an infinity reached a layer whose inputs are calibrated integers. Replace it first, "
    "as torch.nan_to_num does, or compile without int8 or 16a4w"
)


def refuse_non_finite(graph: Graph) -> Graph:
    b, doubtful = Builder(), {*graph.inputs, *(state.value for state in graph.state)}

    def may_hold_one(value: Value) -> bool:
        if value.dtype not in FLOATS:
            return False
        if value.data is None:
            return value in doubtful
        return not np.isfinite(value.data).all()

    def check(value: Value) -> None:
        if not may_hold_one(value):
            return
        doubtful.discard(value)
        if concat := b.source(value, ops.Concat):  # which may then join integers
            for part in concat.inputs:
                check(part)
            return
        b.add(dynamic.CheckFinite(_MESSAGE), value)

    for node in graph.nodes:
        if isinstance(node.op, Quantize):
            b.origin = node.origin
            check(node.inputs[0])
        elif _may_make_one(node) or any(map(may_hold_one, node.inputs)):
            doubtful.update(node.outputs)
        b.append(node)
    return replace(graph, nodes=tuple(b.nodes))


def _may_make_one(node: Node) -> bool:
    """From finite numbers of ordinary size."""
    divisor = node.inputs[1].data if node.op.name == "div" else None
    return node.op.makes_non_finite if divisor is None else not divisor.all()
