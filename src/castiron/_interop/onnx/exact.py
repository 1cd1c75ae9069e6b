"""A copy of an ONNX file that spells out the operator which ONNX Runtime only approximates.

Its Sigmoid is a rational function, within 2e-7 of the true value however small that is. So a score
of 1e-4 has three right digits, in anyone's file. Its Exp is good to the last bits.
"""

from collections.abc import Iterator
from pathlib import Path

import onnx
from onnx import helper


def with_exact_sigmoids(file: Path) -> Path | None:
    """None if it has no Sigmoid. The copy goes beside `file`, whose external weights it shares."""
    model = onnx.load(file, load_external_data=False)
    if not _spell_out(model.graph):
        return None
    copy = file.with_name(f"exact-{file.name}")
    copy.write_bytes(model.SerializeToString())
    return copy


def _spell_out(graph: onnx.GraphProto) -> int:
    """Returns how many it replaced."""
    count, nodes = 0, list[onnx.NodeProto]()
    for node in graph.node:
        count += sum(_spell_out(x.g) for x in node.attribute if x.HasField("g"))
        count += node.op_type == "Sigmoid"
        nodes += _sigmoid(*node.input, *node.output) if node.op_type == "Sigmoid" else [node]
    graph.ClearField("node")
    graph.node.extend(nodes)
    return count


def _sigmoid(x: str, y: str) -> Iterator[onnx.NodeProto]:
    number, one, negated, power, total = (f"{y}\n{step}" for step in range(5))
    yield helper.make_node("Constant", [], [number], value_float=1.0)
    yield helper.make_node("CastLike", [number, x], [one])
    yield helper.make_node("Neg", [x], [negated])
    yield helper.make_node("Exp", [negated], [power])
    yield helper.make_node("Add", [power, one], [total])
    yield helper.make_node("Reciprocal", [total], [y])
