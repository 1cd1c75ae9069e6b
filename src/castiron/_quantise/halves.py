"""For a GPU in float16: the activations that layers read are stored as halves.

Tensor cores take both operands in half precision. Sums, epilogues and all else stay in float32.
"""

import functools
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np
from torch import Tensor

from castiron._ir import ops
from castiron._ir.attention import Attention
from castiron._ir.builder import Builder
from castiron._ir.graph import Graph, Node, Value, constant
from castiron._ir.quantised import LowPrecision, in_low_precision
from castiron._ir.rewrite import drop_dead_code
from castiron._ir.sizes import upper
from castiron._quantise.schemes import bias_of, is_layer
from castiron._reference.interpreter import interpret
from castiron._support.dtypes import DType

# A value's peak on the sample. Other inputs may be larger, and under the least, digits are lost.
_LEAST, _MOST = 2.0**-10, 65504 / 8


def store_halves(
    graph: Graph, keeps_float: Callable[[str], bool], sample: Sequence[Tensor]
) -> Graph:
    fitting = _in_range(graph, sample)
    rounded: dict[Node, Sequence[Value]] = {}
    for node in graph.nodes:
        operands = _multiplied(node)
        if not keeps_float(node.origin.module) and all(x in fitting for x in operands):
            rounded[node] = operands
    selected = _selected_as_halves(graph, rounded, fitting, keeps_float)
    held = {x for operands in rounded.values() for x in operands}
    held |= {x for node in selected for x in node.inputs}

    tolerant = _tolerant_reads(graph, rounded)
    b, halves = Builder(), dict[Value, Value]()
    stored: set[Value] = set()  # as halves alone, unless a reader needs every digit

    def half(x: Value) -> Value:
        if x not in halves:
            is_known = x.data is not None and x.dtype != DType.float16
            halves[x] = _half_constant(x) if is_known else b.cast(x, DType.float16)
        return halves[x]

    for node in graph.nodes:
        b.origin, value = node.origin, node.outputs[0]
        if rounded.get(node):
            b.append(_taking_halves(node, list(map(half, rounded[node]))))
        elif _fuses_a_cast(node) and not keeps_float(node.origin.module):
            # A cast of its own joins the reader's step.
            reads = (x for x in node.inputs if x in stored and (node, x) in tolerant)
            widened = {x: b.cast(halves[x], x.dtype) for x in reads}
            b.append(replace(node, inputs=tuple(widened.get(x, x) for x in node.inputs)))
        else:
            b.append(node)
        if node in selected or (node.op.selects_elements and stored.issuperset(node.inputs)):
            halves[value] = b.add(node.op, *map(half, node.inputs))
            stored.add(value)
        elif value in held and value.dtype == DType.float32 and not _is_given(graph, value):
            half(value)
            stored.add(value)
    return drop_dead_code(replace(graph, nodes=tuple(b.nodes)))


def _multiplied(node: Node) -> Sequence[Value]:
    if isinstance(node.op, Attention):
        return node.inputs[:3]
    is_depthwise = is_layer(node) and ops.is_depthwise(node.op, node.inputs[1])
    return node.inputs[:1] if is_depthwise or isinstance(node.op, LowPrecision) else ()


def _taking_halves(node: Node, halves: Sequence[Value]) -> Node:
    if isinstance(node.op, Attention | LowPrecision):
        return replace(node, inputs=(*halves, *node.inputs[len(halves) :]))
    ones = constant(np.broadcast_to(np.float32(1), upper(node.output.shape[1])))
    inputs = (*halves, node.inputs[1], bias_of(node), ones)
    return replace(node, op=in_low_precision(node.op), inputs=inputs)


def _selected_as_halves(
    graph: Graph,
    rounded: dict[Node, Sequence[Value]],
    fitting: set[Value],
    keeps_float: Callable[[str], bool],
) -> set[Node]:
    """The views, concats and pools through which rounding moves back, to a step that computes."""
    wanted = {x for operands in rounded.values() for x in operands}
    found = set()
    for node in reversed(graph.nodes):
        value = node.outputs[0]
        if value not in wanted or value.dtype != DType.float32 or not node.op.selects_elements:
            continue
        is_free = not keeps_float(node.origin.module) and not _is_given(graph, value)
        if is_free and fitting.issuperset(node.inputs):
            found.add(node)
            wanted.update(node.inputs)
    return found


def _tolerant_reads(
    graph: Graph, rounded: Mapping[Node, Sequence[Value]]
) -> set[tuple[Node, Value]]:
    """The reads of a value, by others than layers, to which its rounding adds nothing new.

    Either the reader also takes a layer's result from that value, as a residual addition does. Or a
    layer has made the value, and only layers see what becomes of it. A timestep that also goes into
    a sine is neither.
    """
    bits = {value: 1 << place for place, value in enumerate(graph.users)}
    # As sets of bits: the values whose elements each one holds, and those rounded on the way to it.
    sources, upstream = dict(bits), dict.fromkeys(graph.users, 0)
    for node in graph.nodes:
        before = _union(upstream[x] for x in node.inputs)
        before |= _union(sources[x] for x in rounded.get(node, ()))
        upstream |= dict.fromkeys(node.outputs, before)
        if node.op.selects_elements:
            sources[node.output] = _union(sources[x] for x in node.inputs)

    found = set()
    ends_rounded: set[Node] = set()
    for node in reversed(graph.nodes):
        uses = [(user, x) for x in node.outputs for user in graph.users[x]]
        if node.op.is_well_conditioned and all(
            user and (user in ends_rounded or x in rounded.get(user, ())) for user, x in uses
        ):
            ends_rounded.add(node)
        for x in node.inputs:
            others = _union(upstream[y] for y in node.inputs if y is not x)
            if sources[x] & others or (upstream[x] and node in ends_rounded):
                found.add((node, x))
    return found


def _union(sets: Iterable[int]) -> int:
    return functools.reduce(operator.or_, sets, 0)


def _is_given(graph: Graph, value: Value) -> bool:
    """Whether it is a view of an input, a state or a constant, which is there in float32 anyway."""
    while (node := graph.producers.get(value)) and (node.op.is_view or node.op.updates_input):
        value = node.inputs[0]
    return node is None


def _fuses_a_cast(node: Node) -> bool:
    return (
        node.op.is_elementwise or isinstance(node.op, ops.Reduce)
    ) and node.op.is_well_conditioned


def _half_constant(x: Value) -> Value:
    assert x.data is not None
    return constant(x.data.astype(np.float16))


def _in_range(graph: Graph, sample: Sequence[Tensor]) -> set[Value]:
    found = set()

    def measure(value: Value, tensor: Tensor) -> Tensor:
        if value.dtype == DType.float32 and tensor.numel():
            low, high = tensor.aminmax()
            peak = float(high.maximum(-low))
            if peak == 0 or _LEAST <= peak <= _MOST:
                found.add(value)
        elif value.dtype == DType.float16:
            found.add(value)
        return tensor

    operands = {
        x for n in graph.nodes for x in (n.inputs if n.op.selects_elements else _multiplied(n))
    }
    given = operands - graph.producers.keys()
    tensors = interpret(graph, sample, measure, given)
    for value in given:
        measure(value, tensors[value])
    return found
