"""Changes to the nodes of ONNX Runtime's copy of a model, without which it would be no judge."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import NodeProto, TensorProto, helper, numpy_helper

from castiron._frontends.onnx.context import Draw
from castiron._frontends.onnx.files import domain_of, opsets_of
from castiron._frontends.onnx.importer import subgraphs
from castiron._ir.graph import TensorType
from castiron._ir.sizes import product, upper
from castiron._support.dtypes import DType

_LONG_SUM = 1 << 14  # elements
_WITH_FLOAT64_KERNEL = ("ReduceMean", "ReduceSum", "ReduceSumSquare", "LayerNormalization")
_OVER_SPACE = ("GlobalAveragePool", "InstanceNormalization")


class _Replacement:
    """The nodes that stand for one. The last gives its output."""

    def __init__(self, model: onnx.ModelProto, node: NodeProto) -> None:
        self.opset, self._output = opsets_of(model).get("", 0), node.output[0]
        self.attributes = {x.name: helper.get_attribute_value(x) for x in node.attribute}
        self._nodes: list[NodeProto] = []

    def add(self, operator: str, *inputs: str, **attributes: Any) -> str:
        name = f"{self._output}:{len(self._nodes)}"
        self._nodes.append(helper.make_node(operator, inputs, [name], **attributes))
        return name

    def constant(self, array: np.ndarray) -> str:
        return self.add("Constant", value=numpy_helper.from_array(array))

    def integers(self, *numbers: int) -> str:
        return self.constant(np.array(numbers, np.int64))

    def wide(self, name: str) -> str:
        return self.add("Cast", name, to=TensorProto.DOUBLE)

    def mean(self, name: str, axes: Sequence[int]) -> str:
        if self.opset < 18:
            return self.add("ReduceMean", name, axes=axes)
        return self.add("ReduceMean", name, self.integers(*axes))

    def finished(self) -> list[NodeProto]:
        self._nodes[-1].output[0] = self._output
        return self._nodes


def all_nodes(model: onnx.ModelProto) -> Iterator[NodeProto]:
    def walk(nodes: Iterable[NodeProto]) -> Iterator[NodeProto]:
        for node in nodes:
            yield node
            yield from walk(inner for graph in subgraphs(node) for inner in graph.node)

    return walk(node for owner in (model.graph, *model.functions) for node in owner.node)


def _replace(owner: Any, swap: Callable[[NodeProto], Iterable[NodeProto]]) -> None:
    nodes = [new for node in owner.node for new in swap(node)]
    if len(nodes) != len(owner.node):
        owner.ClearField("node")
        owner.node.extend(nodes)


def pool_name(output: str) -> str:
    return f"{output}:pool"


def take_draws_as_inputs(model: onnx.ModelProto, draws: Sequence[Draw]) -> None:
    """Each random node takes the first numbers of a new input, its pool."""
    outputs = [draw.output for draw in draws]

    def from_pool(node: NodeProto) -> list[NodeProto]:
        if not any(name in outputs for name in node.output):
            return [node]
        new = _Replacement(model, node)
        add, like = new.add, node.input[:1]
        shape = add("Shape", *like) if like else new.integers(*new.attributes["shape"])
        count = add("ReduceProd", add("Concat", shape, new.integers(1), axis=0))
        x = add("Reshape", add("Slice", pool_name(node.output[0]), new.integers(0), count), shape)
        if node.op_type == "Bernoulli":
            x = add("Less", add("CastLike", x, *like), *like)
        if "dtype" in new.attributes:
            add("Cast", x, to=new.attributes["dtype"])
        elif like and new.opset >= 15:
            add("CastLike", x, *like)
        return new.finished()

    _replace(model.graph, from_pool)
    for name in map(pool_name, outputs):
        model.graph.input.append(helper.make_tensor_value_info(name, TensorProto.FLOAT, [None]))


def transform_in_float64(model: onnx.ModelProto) -> None:
    """ONNX Runtime's float32 DFT is off by a thousandth where the length is no power of two."""

    def widened(node: NodeProto) -> list[NodeProto]:
        if node.op_type not in ("DFT", "STFT") or domain_of(node):
            return [node]
        new, floats = _Replacement(model, node), (0, 2) if node.op_type == "STFT" else (0,)
        inputs = [new.wide(x) if x and i in floats else x for i, x in enumerate(node.input)]
        new.add("CastLike", new.add(node.op_type, *inputs, **new.attributes), node.input[0])
        return new.finished()

    nested = [graph for node in all_nodes(model) for graph in subgraphs(node)]
    for owner in (*reversed(nested), *model.functions, model.graph):
        _replace(owner, widened)


def sum_in_float64(model: onnx.ModelProto, first_inputs: Mapping[str, TensorType]) -> None:
    """Its long float32 sums drift as far, where many terms are equal, as in an image's border."""

    def widened(node: NodeProto) -> list[NodeProto]:
        is_sum = node.op_type in _WITH_FLOAT64_KERNEL + _OVER_SPACE and not domain_of(node)
        x = first_inputs.get(node.output[0]) if is_sum and len(node.output) == 1 else None
        if not x or x.dtype != DType.float32 or upper(product(x.shape)) < _LONG_SUM:
            return [node]
        new, count = _Replacement(model, node), 3 if "Norm" in node.op_type else 1
        inputs = [name and new.wide(name) for name in node.input[:count]]
        if node.op_type in _OVER_SPACE:
            y = _over_space(new, range(2, x.rank), *inputs)
        else:
            own = {name: value for name, value in new.attributes.items() if value != []}
            y = new.add(node.op_type, *inputs, *node.input[count:], **own)
        new.add("Cast", y, to=TensorProto.FLOAT)
        return new.finished()

    _replace(model.graph, widened)


def spell_out_sigmoids(model: onnx.ModelProto, first_inputs: Mapping[str, TensorType]) -> None:
    """Its Sigmoid is off by up to 2e-7 however small the result, which reorders low scores."""

    def exact(node: NodeProto) -> list[NodeProto]:
        x = first_inputs.get(node.output[0]) if node.op_type == "Sigmoid" else None
        if not x or x.dtype != DType.float32:
            return [node]
        new = _Replacement(model, node)
        power = new.add("Exp", new.add("Neg", *node.input))
        new.add("Reciprocal", new.add("Add", power, new.constant(np.ones((), np.float32))))
        return new.finished()

    _replace(model.graph, exact)


def _over_space(new: _Replacement, axes: Sequence[int], x: str, *parameters: str) -> str:
    """The mean or, with a scale and a bias, the instance norm."""
    add, mean = new.add, new.mean(x, axes)
    if not parameters:
        return mean
    scale, bias = (add("Reshape", each, new.integers(-1, *[1] * len(axes))) for each in parameters)
    centred, epsilon = add("Sub", x, mean), np.array(new.attributes.get("epsilon", 1e-5))
    variance = add("Add", new.mean(add("Mul", centred, centred), axes), new.constant(epsilon))
    return add("Add", add("Mul", centred, add("Div", scale, add("Sqrt", variance))), bias)
