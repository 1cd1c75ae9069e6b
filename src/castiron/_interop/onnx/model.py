"""From a Graph to an ONNX model."""

import os
import re
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import xxhash
from onnx import TensorProto, helper

from castiron._interop.onnx import (  # noqa: F401 - importing them registers them
    dynamic,
    fourier,
    matmul,
    moves,
    pointwise,
    quantised,
    recurrent,
    reductions,
    resize,
    sampling,
    windows,
)
from castiron._interop.onnx.writer import (
    ABSENT,
    OPSET,
    Nibbles,
    Operator,
    Refusals,
    Writer,
    element_type,
    integers,
)
from castiron._interop.sizes import Assumption
from castiron._ir.draws import STREAM
from castiron._ir.graph import Graph, Node, Origin, TensorType, Value
from castiron._ir.sizes import Size, Symbol, render
from castiron._support.distribution import version
from castiron._support.dtypes import DType
from castiron._support.errors import CompileError

MOST_INLINE_BYTES = (2 << 30) - (16 << 20)  # a protobuf holds 2 GiB, nodes included
_SMALLEST_EXTERNAL = 1024  # shape inference must see the small constants
_EXTERNAL_ALIGNMENT = 4096  # so that a runtime can map them


@dataclass(frozen=True)
class Model:
    """The weights stay NumPy views until they are written, so that none is held twice."""

    skeleton: onnx.ModelProto  # its initializers have no data
    weights: tuple[Value, ...]  # one for each of those

    @property
    def input_names(self) -> list[str]:
        return [port.name for port in self.skeleton.graph.input]

    @property
    def is_large(self) -> bool:
        sizes = (np.asarray(x.data).nbytes // (1 + isinstance(x, Nibbles)) for x in self.weights)
        return sum(sizes) + int(self.skeleton.ByteSize()) > MOST_INLINE_BYTES

    def serialised(self) -> bytes:
        """For one that is not large."""
        whole = self._copy()
        for tensor, weight in zip(whole.graph.initializer, self.weights, strict=True):
            tensor.raw_data = _stored(weight).tobytes()
        return bytes(whole.SerializeToString())

    def save(self, path: Path, name: str = "model") -> Path | None:
        """Returns the file beside `path` that holds the weights, if they needed one.

        Its name follows from `name` and its contents, so it replaces no other model's.
        """
        if not self.is_large:
            path.write_bytes(self.serialised())
            return None
        whole, digest, places = self._copy(), xxhash.xxh3_64(), []
        with path.open("wb") as file:
            for tensor, weight in zip(whole.graph.initializer, self.weights, strict=True):
                if (data := _stored(weight)).size < _SMALLEST_EXTERNAL:
                    tensor.raw_data = data.tobytes()
                    continue
                file.write(bytes(-file.tell() % _EXTERNAL_ALIGNMENT))
                places.append((tensor, file.tell(), data.size))
                file.write(data.data)
                digest.update(data.data)
            file.flush()
            os.fsync(file.fileno())
        # ONNX refuses a location with two dots in a row, and the whole name must fit in 255 bytes.
        stem = ".".join(re.findall(r"[\w-]+", name[:50])) or "model"
        external = path.rename(path.with_name(f"{stem}.{digest.hexdigest()}.data"))
        for tensor, offset, length in places:
            tensor.data_location = TensorProto.EXTERNAL
            for key, value in (("location", external.name), ("offset", offset), ("length", length)):
                tensor.external_data.add(key=key, value=str(value))
        path.write_bytes(whole.SerializeToString())
        return external

    def _copy(self) -> onnx.ModelProto:
        copy = onnx.ModelProto()
        copy.CopyFrom(self.skeleton)
        return copy


def to_model(
    graph: Graph,
    input_names: Sequence[str],
    output_names: Sequence[str],
    assumed: Sequence[Assumption] = (),
) -> Model:
    """A name that is taken already gets a number. CompileError lists what ONNX cannot express."""
    translated, refusals = translate(graph, assumed)
    if refusals:
        lines = ["ONNX cannot express these parts of the model:"]
        for what, places in refusals.items():
            lines += [f"  {what}", *(f"    in {place}" for place in places if str(place))]
        lines.append("Rewrite them, or leave out their results with `outputs`.")
        raise CompileError("\n".join(lines))
    spelling = _Spelling()
    ports = zip(translated.inputs + translated.outputs, (*input_names, *output_names), strict=True)
    spelling.names.update((value, spelling.new(name)) for value, name in ports)
    # A translation may have found another expression for an output's size.
    body = spelling.graph(translated, "main", graph.outputs)
    for weight in spelling.weights.values():
        kind = TensorProto.INT4 if isinstance(weight, Nibbles) else element_type(weight.dtype)
        body.initializer.add(name=spelling.names[weight], data_type=kind, dims=weight.shape)
    skeleton = helper.make_model_gen_version(
        body,
        opset_imports=[helper.make_opsetid("", OPSET)],
        producer_name="castiron",
        producer_version=version(),
    )
    return Model(skeleton, tuple(spelling.weights.values()))


def translate(graph: Graph, assumed: Sequence[Assumption] = ()) -> tuple[Graph, Refusals]:
    """The same graph in ONNX's operators, which is of use only if nothing was refused."""
    w = Writer()
    for write in graph.writes:
        kind = "input" if write.target in graph.inputs else "state"
        what = f"a write to the {kind} {write.target.name!r}: pass it in, and return its new value"
        producer = graph.producers.get(write.value)
        if write.target.name == STREAM:
            what = "a random draw, since an ONNX file keeps no seed: pass the numbers in"
        w.refusals[what] = {producer.origin if producer else Origin(): None}
    for value in graph.inputs:
        w.measure(value, value.shape)
    checks = [_assertion(w, x) for x in assumed]
    outputs = list(w.inline(graph, graph.inputs))
    if checks:  # a runtime drops what no result needs
        shape = w.onnx("Shape", outputs[0], like=TensorType(DType.int64, (outputs[0].rank,)))
        shape = w.combine("mul", [shape, *checks])
        outputs[0] = w.onnx("Reshape", outputs[0], shape, like=outputs[0], allowzero=1)
    return w.finish(graph.inputs, outputs), w.refusals


def _assertion(w: Writer, assumed: Assumption) -> Value:
    """[1], by a Reshape that fails where it is broken. Runtimes then print the node's name."""
    is_broken = w.apply("lt", w.size(assumed.size), assumed.least)
    shape, one = w.apply("add", w.cast(is_broken, DType.int64), 1), integers(1)
    w.origin = Origin(assumed.text)
    checked = w.onnx("Reshape", one, shape, like=one)
    w.origin = Origin()
    return checked


class _Spelling:
    """Writes a translated graph as protobuf, and names all that is in it."""

    def __init__(self) -> None:
        self.names: dict[Value | Symbol, str] = {ABSENT: ""}
        self.weights: dict[Hashable, Value] = {}  # by contents
        self._counts: dict[tuple[bool, str], int] = {}

    def new(self, stem: str, of_size: bool = False) -> str:
        name = stem = _text(stem) or "unnamed"
        while (of_size, name) in self._counts:
            self._counts[of_size, stem] += 1
            name = f"{stem}_{self._counts[of_size, stem]}"
        self._counts[of_size, name] = 1
        return name

    def graph(self, graph: Graph, name: str, declared: Sequence[Value] = ()) -> onnx.GraphProto:
        for value in graph.inputs:
            if value not in self.names:
                self.names[value] = self.new(f"{name}.input")
        nodes = list(map(self._node, graph.nodes))
        inputs = list(map(self._port, graph.inputs, graph.inputs))
        outputs = list(map(self._port, graph.outputs, declared or graph.outputs))
        return helper.make_graph(nodes, name, inputs, outputs)

    def _port(self, value: Value, like: Value) -> onnx.ValueInfoProto:
        shape = [size if isinstance(size, int) else self._size(size) for size in like.shape]
        return helper.make_tensor_value_info(self.names[value], element_type(like.dtype), shape)

    def _size(self, size: Size) -> str:
        """Runtimes take two dimensions of one name to be equal."""

        def spell(atom: Any) -> str:
            if not isinstance(atom, Symbol):
                return f"{atom.function}({self._size(atom.left)}, {self._size(atom.right)})"
            if atom not in self.names:
                self.names[atom] = self.new(atom.name, of_size=True)
            return self.names[atom]

        return render(size, spell)

    def _node(self, node: Node) -> onnx.NodeProto:
        op = node.op
        assert isinstance(op, Operator)
        name = self.new(f"{node.origin.module}/{op.kind}")
        inputs = [self._input(x, f"{name}.{i}") for i, x in enumerate(node.inputs[: op.arity])]
        for value in node.outputs:
            if value not in self.names:
                self.names[value] = self.new(f"{name}.output")
        attributes: dict[str, Any] = {
            key: self.graph(x, f"{name}.{key}") if isinstance(x, Graph) else x
            for key, x in op.options.items()
        }
        outputs = [self.names[value] for value in node.outputs]
        source = _text(node.origin.source) or None
        return helper.make_node(op.kind, inputs, outputs, name, source, **attributes)

    def _input(self, value: Value, name: str) -> str:
        if value not in self.names:
            key = (
                isinstance(value, Nibbles),
                value.type,
                xxhash.xxh3_128_digest(_stored(value).data),
            )
            first = self.weights.setdefault(key, value)
            self.names[value] = self.new(name) if first is value else self.names[first]
        return self.names[value]


def _stored(weight: Value) -> np.ndarray:
    assert weight.data is not None
    data = np.ascontiguousarray(weight.data).reshape(-1).view(np.uint8)
    if not isinstance(weight, Nibbles):
        return data
    data = np.pad(data, (0, data.size % 2))
    return np.asarray(data[::2] & 15 | data[1::2] << 4)


def _text(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()
