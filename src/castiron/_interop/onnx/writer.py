"""A builder whose nodes come out as ONNX operators, and the table of translations that it uses."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np
from onnx import TensorProto, defs

from castiron._ir import ops, sizes
from castiron._ir.builder import Builder
from castiron._ir.graph import Graph, Node, Op, Origin, TensorType, Value, constant, without_repeats
from castiron._ir.rewrite import drop_dead_code
from castiron._ir.sizes import Operation, Size, Symbol, lower, slope, substitute, symbols
from castiron._reference.interpreter import fold
from castiron._reference.tensors import Unsupported
from castiron._support.dtypes import DType

OPSET = 21  # the first whose GroupNormalization is PyTorch's, and which has 4-bit integers
ABSENT = constant(np.empty(0, np.float32))  # an optional input that is left out

_MOST_REPEATS = 1 << 16  # a larger constant that only repeats itself is expanded when it runs
_SIZE = TensorType(DType.int64, (1,))

F = TypeVar("F", bound=Callable[..., Any])
Refusals = dict[str, dict[Origin, None]]  # the places for each reason


def type_name(dtype: DType) -> str:
    return {DType.float32: "float", DType.float64: "double"}.get(dtype, dtype.name)


def element_type(dtype: DType) -> int:
    number: int = getattr(TensorProto, type_name(dtype).upper())
    return number


def integers(*numbers: int) -> Value:
    return constant(np.array(numbers, np.int64))


class Nibbles(Value):
    """An int8 constant that is stored in four bits."""


class Operator(Op, eq=False):
    """One of ONNX's. Its node's inputs past `arity` are those that its nested graphs read."""

    kind: str
    options: Mapping[str, Any]
    arity: int


_TRANSLATIONS: dict[type[Op], Callable[..., Any]] = {}


def translates(*kinds: type[Op]) -> Callable[[F], F]:
    """A translation takes the writer, the operator and its inputs, and returns its results.

    It adds ONNX's operators, or simpler ones of the Graph's.
    """

    def register(translate: F) -> F:
        _TRANSLATIONS.update(dict.fromkeys(kinds, translate))
        return translate

    return register


def _by_name(w: "Writer", op: Op, *inputs: Value) -> Value:
    if not op.onnx_name:
        raise Unsupported
    return w.onnx(op.onnx_name, *inputs, **op.attributes)


class Writer(Builder):
    """`nodes` are ONNX's, while `producers` keep what each value is in the Graph's own terms."""

    def __init__(self, parent: "Writer | None" = None) -> None:
        super().__init__()
        self.refusals: Refusals = parent.refusals if parent else {}
        self.known_sizes: dict[Size, Value] = dict(parent.known_sizes) if parent else {}
        self.results: tuple[TensorType, ...] = ()  # of the node being translated
        self.linears: dict[Value, Node] = {}  # by result; `producers` has only their last parts

    @property
    def result(self) -> TensorType:
        return self.results[0]

    def append(self, node: Node) -> tuple[Value, ...]:
        if folded := fold(node):
            return folded
        outer, self.results = self.results, tuple(value.type for value in node.outputs)
        try:
            made = _TRANSLATIONS.get(type(node.op), _by_name)(self, node.op, *node.inputs)
        finally:
            self.results = outer
        if isinstance(made, tuple):
            return made
        if isinstance(node.op, ops.Linear):
            self.linears[made] = node
        if made not in node.inputs:
            self.producers.setdefault(made, replace(node, outputs=(made,)))
        return (made,)

    def inline(self, graph: Graph, inputs: Sequence[Value]) -> tuple[Value, ...]:
        """After a refusal it goes on, so that one message can list them all."""
        values, origin = dict(zip(graph.inputs, inputs, strict=True)), self.origin
        for node in graph.nodes:
            self.origin = node.origin
            try:
                operands = tuple(values.get(x, x) for x in node.inputs)
                made = self.append(replace(node, inputs=operands))
            except Unsupported as reason:
                what = f"{node.op.name}: {reason}" if str(reason) else node.op.name
                self.refusals.setdefault(what, {})[node.origin] = None
                made = node.outputs
            values.update(zip(node.outputs, made, strict=True))
            for value in node.outputs if node.op.binds else ():
                self.measure(values[value], value.shape)
        self.origin = origin
        return tuple(values.get(value, value) for value in graph.outputs)

    def finish(self, inputs: Sequence[Value], outputs: Iterable[Value]) -> Graph:
        """Each output becomes a value of its own that a node makes, as ONNX needs."""
        unused, own = {value for node in self.nodes for value in node.outputs}, []
        for value in outputs:
            own.append(value if value in unused else self.onnx("Identity", value, like=value))
            unused.discard(value)
        graph = drop_dead_code(Graph(tuple(inputs), tuple(self.nodes), tuple(own)))
        return replace(graph, nodes=_with_splits(graph.nodes, self.producers))

    # ONNX's operators.

    def onnx(
        self, kind: str, *inputs: Value, like: Value | TensorType | None = None, **attributes: Any
    ) -> Value:
        """Its result is that of the node being translated, unless `like` says otherwise."""
        result = like.type if isinstance(like, Value) else like or self.result
        return self.onnx_many(kind, inputs, [result], **attributes)[0]

    def onnx_many(
        self, kind: str, inputs: Sequence[Value], results: Iterable[TensorType], **attributes: Any
    ) -> tuple[Value, ...]:
        for value, formal in zip(inputs, defs.get_schema(kind, OPSET).inputs, strict=False):
            if value is not ABSENT and f"tensor({type_name(value.dtype)})" not in formal.types:
                raise Unsupported(f"ONNX's {kind} takes no {value.dtype}")
        nested = (part for part in attributes.values() if isinstance(part, Graph))
        operands = (*map(self._compact, inputs), *(x for graph in nested for x in graph.users))
        op = Operator(kind, attributes, len(inputs))
        self.nodes.append(Node(op, operands, tuple(map(Value, results)), self.origin))
        return self.nodes[-1].outputs

    def _compact(self, value: Value) -> Value:
        data = value.data
        if data is None or data.size <= max((once := without_repeats(data)).size, _MOST_REPEATS):
            return value
        return self.onnx("Expand", constant(once, value.dtype), integers(*data.shape), like=value)

    # Sizes, as int64 vectors.

    def measure(self, value: Value, shape: Sequence[Size]) -> None:
        """Reads each new symbol from the first size that holds it alone, as `32 * k` or `n + 1`."""
        for axis, size in enumerate(shape):
            match list(symbols(size)):
                case [symbol] if symbol not in self.known_sizes and (step := slope(size, symbol)):
                    found = self.onnx("Shape", value, like=_SIZE, start=axis, end=axis + 1)
                    self.known_sizes[size] = found
                    if offset := substitute(size, {symbol: 0}):
                        found = self.apply("sub", found, offset)
                    if step != 1:
                        found = self.apply("trunc_divide", found, step)
                    self.known_sizes[symbol] = found

    def size(self, size: Size) -> Value:
        if isinstance(size, int):
            return integers(size)
        if size not in self.known_sizes:
            self.known_sizes[size] = self._computed(size)
        return self.known_sizes[size]

    def sizes(self, shape: Iterable[Size]) -> Value:
        pieces = list(map(self.size, shape))
        return self.concat(pieces, 0) if pieces else integers()

    def _computed(self, size: Size) -> Value:
        if isinstance(size, Symbol):
            raise Unsupported(f"no input's shape gives the size {size}")
        if isinstance(size, Operation):
            if size.function != "floor_div":
                function = "minimum" if size.function == "min" else "maximum"
                return self.apply(function, self.size(size.left), self.size(size.right))
            function = "trunc_divide" if lower(size.left) >= 0 else "floor_divide"
            divisor = self.size(sizes.maximum(size.right, 1))
            return self.apply(function, self.size(size.left), divisor)
        return self.combine("add", itertools.starmap(self._term, sizes.terms(size)))

    def _term(self, atoms: Sequence[Size], factor: int) -> Value:
        parts = atoms if atoms and factor == 1 else (*atoms, factor)
        return self.combine("mul", map(self.size, parts))


def _with_splits(nodes: Sequence[Node], producers: Mapping[Value, Node]) -> tuple[Node, ...]:
    """Slices that together take all of a tensor become one Split."""
    siblings: dict[tuple[Value, int], list[tuple[int, int, Node]]] = defaultdict(list)
    for node in nodes:
        source = producers.get(node.outputs[0])
        match source and source.op:
            case ops.Slice(axis, int(start), int(length), 1):
                siblings[node.inputs[0], axis].append((start, length, node))
    splits: dict[Node, Node] = {}
    for (whole, axis), cuts in siblings.items():
        starts, lengths, slices = zip(*sorted(cuts, key=lambda cut: cut[:2]), strict=True)
        if len(cuts) > 1 and [*starts, whole.shape[axis]] == [0, *np.cumsum(lengths).tolist()]:
            op, pieces = Operator("Split", {"axis": axis}, 2), tuple(x.output for x in slices)
            split = Node(op, (whole, integers(*lengths)), pieces, slices[0].origin)
            splits |= dict.fromkeys(slices, split)
    return tuple(dict.fromkeys(splits.get(node, node) for node in nodes))
