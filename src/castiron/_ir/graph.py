"""Values, nodes and graphs."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import Any, dataclass_transform

import numpy as np

from castiron._ir.requirements import Requirement
from castiron._ir.sizes import Shape, Size, upper
from castiron._support.dtypes import FLOATS, DType


@dataclass(frozen=True)
class TensorType:
    dtype: DType
    shape: Shape

    @property
    def rank(self) -> int:
        return len(self.shape)

    def __str__(self) -> str:
        return f"{self.dtype}[{', '.join(map(str, self.shape))}]"


@dataclass(frozen=True, eq=False, repr=False)
class Value:
    """A tensor. A constant has `data`, which may be any NumPy view and is never written to."""

    type: TensorType
    data: np.ndarray | None = None
    name: str = ""

    @property
    def dtype(self) -> DType:
        return self.type.dtype

    @property
    def shape(self) -> Shape:
        return self.type.shape

    @property
    def rank(self) -> int:
        return len(self.type.shape)

    @property
    def number(self) -> float | None:
        """The one element of a constant."""
        return float(self.data.item()) if self.data is not None and self.data.size == 1 else None

    def __repr__(self) -> str:
        return f"Value({self.type})"


def without_repeats(data: np.ndarray) -> np.ndarray:
    """With one element along each axis that is only broadcast."""
    return data[(*(slice(None) if stride else slice(1) for stride in data.strides), ...)]


def constant(data: np.ndarray, dtype: DType | None = None) -> Value:
    return Value(TensorType(dtype or DType[data.dtype.name], data.shape), data)


def are_equal_constants(first: Value, second: Value) -> bool:
    """By contents, since a copy of the model or a trip through a file may part them."""
    if first.type != second.type or first.data is None or second.data is None:
        return False
    rows = zip(first.data, second.data, strict=True)
    return all(a.tobytes() == b.tobytes() for a, b in rows)


@dataclass(frozen=True)
class Origin:
    """Where the user wrote a node."""

    module: str = ""
    source: str = ""

    def __str__(self) -> str:
        return f"{self.module or 'forward'} ({self.source})" if self.source else self.module


@dataclass_transform(frozen_default=True, field_specifiers=(field,))
@dataclass(frozen=True)
class Op:
    """An operator: a frozen dataclass of its attributes, which may be nested Graphs.

    A subclass gives its shape rule, and the traits in which it differs from these defaults. A trait
    that depends on an attribute is a property.
    """

    has_effect = False  # it must run even if nothing reads its results
    folds = True  # known inputs make its results constants
    needs_floats = False
    is_view = False  # strides can usually stand for it
    is_elementwise = False  # over operands that broadcast
    keeps_values = False  # it changes at most its input's shape or dtype
    selects_elements = False  # it only moves or picks them, and so can work on quantised integers
    updates_input = False  # it gives its first input, with some elements changed

    is_matmul = False  # a GEMM kernel computes it
    has_weights = False  # its second input mixes the first one's `channel_axis`
    channel_axis = 1
    has_parameters = False  # the inputs after its first serve all of a batch
    core_axes = 0  # if it works on this many last axes, and is batched over the others
    is_per_image = False  # it is batched over its first axis
    is_rowwise = False  # a slice of an axis that it keeps can be taken of its first input instead
    is_fusible = False  # its reader's loops can compute it, an element at a time
    is_cheap = False  # even a kernel's epilogue can

    is_quantised = False  # it rounds to integers, or multiplies in low precision
    rounds_input = False  # it may round its input to 8 bits, out of the Graph's sight
    is_qdq = False  # it quantises or dequantises
    is_well_conditioned = False  # a rounding error in its input stays small
    is_float16_safe = False  # it needs no more range than its input has
    makes_non_finite = False  # it may give NaN or infinity from finite numbers of ordinary size

    torch_name = ""  # of the function that is its reference, if that is not `name`
    onnx_name = ""  # of ONNX's operator with the same inputs and attributes

    def __init_subclass__(cls, **options: bool) -> None:
        dataclass(frozen=True, **options)(cls)

    @property
    def name(self) -> str:
        return re.sub("(?<=[a-z])(?=[A-Z])", "_", type(self).__name__).lower()

    @property
    def attributes(self) -> dict[str, Any]:
        return {f.name: getattr(self, f.name) for f in fields(self) if f.repr}

    @property
    def subgraphs(self) -> dict[str, Graph]:
        return {name: part for name, part in vars(self).items() if isinstance(part, Graph)}

    def result_shape(self, *inputs: TensorType) -> Shape:
        """The shape rule. By default, its own `shape` if it has one, or its first input's."""
        return getattr(self, "shape", inputs[0].shape)

    def result(self, *inputs: TensorType) -> TensorType:
        """By default, of its own `dtype` if it has one, or its first input's."""
        return TensorType(getattr(self, "dtype", inputs[0].dtype), self.result_shape(*inputs))

    def results(self, *inputs: TensorType) -> tuple[TensorType, ...]:
        return (self.result(*inputs),)

    def requires(self, result: Shape, *inputs: TensorType) -> Iterable[Requirement]:
        """What its code relies on. A call checks whatever the compiler cannot prove."""
        return ()

    def accepts(self, *inputs: TensorType) -> bool:
        """Whether it is defined for their dtypes."""
        return not self.needs_floats or inputs[0].dtype in FLOATS

    def keeps_axis(self, axis: int, *inputs: TensorType) -> bool:
        """Whether each entry along the result's `axis` comes from that entry of the operands."""
        is_batch = 0 < self.core_axes < inputs[0].rank - axis or (self.is_per_image and axis == 0)
        return self.is_elementwise or is_batch

    def nested_inputs(self, *inputs: TensorType) -> tuple[TensorType, ...]:
        """Each graph that it holds takes the last of these."""
        return inputs

    def keeps_order(self, *inputs: TensorType) -> bool:
        """Whether it gives all of its input's elements, in their order."""
        return False

    def source_index(self, index: Shape, *inputs: TensorType) -> Shape | None:
        """For a view, the place in its input of the element at `index`, if that is affine."""
        return None

    def multiply_adds(self, result: Shape, *inputs: TensorType) -> Size:
        return 0

    @property
    def binds(self) -> Shape:
        """The symbols to which it gives a value."""
        return ()

    @property
    def ranked_axis(self) -> int | None:
        """If its results are indices, chosen by comparing elements along one axis."""
        return None

    @property
    def is_quantisable(self) -> bool:
        return self.is_matmul and self.has_weights and not self.is_quantised


@dataclass(frozen=True, eq=False)
class Node:
    op: Op
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    origin: Origin

    @property
    def output(self) -> Value:
        (only,) = self.outputs
        return only

    @property
    def types(self) -> tuple[TensorType, ...]:
        """Of the inputs."""
        return tuple(value.type for value in self.inputs)

    @property
    def flops(self) -> int:
        """Of the plain algorithm, at the upper bound of each size."""
        return 2 * upper(self.op.multiply_adds(self.outputs[0].shape, *self.types))


@dataclass(frozen=True)
class State:
    """A tensor that keeps its contents from call to call."""

    value: Value
    initial: np.ndarray


@dataclass(frozen=True)
class Write:
    """When a call ends, the input or state `target` holds `value`."""

    target: Value
    value: Value


@dataclass(frozen=True)
class Guard:
    """The program is right only for sizes that make `holds` nonzero."""

    holds: Size
    text: str
    origin: Origin = Origin()
    is_traced: bool = False  # whether the trace assumed it, rather than a node needing it

    @property
    def message(self) -> str:
        return f"{self.origin}: {self.text}" if str(self.origin) else self.text


@dataclass(frozen=True)
class Graph:
    """Nodes are in an order in which they can run. The inputs' shapes bind the symbols."""

    inputs: tuple[Value, ...]
    nodes: tuple[Node, ...]
    outputs: tuple[Value, ...]
    state: tuple[State, ...] = ()
    writes: tuple[Write, ...] = ()
    guards: tuple[Guard, ...] = ()

    @property
    def results(self) -> tuple[Value, ...]:
        """All that a call leaves behind, or must compute for its effect."""
        effects = (node.outputs[0] for node in self.nodes if node.op.has_effect)
        return (*self.outputs, *(write.value for write in self.writes), *effects)

    @cached_property
    def producers(self) -> dict[Value, Node]:
        return {value: node for node in self.nodes for value in node.outputs}

    @cached_property
    def users(self) -> dict[Value, list[Node | None]]:
        """One entry for each use of a value; None stands for its use as a result."""
        users: dict[Value, list[Node | None]] = defaultdict(list)
        for node in self.nodes:
            for value in node.inputs:
                users[value].append(node)
        for value in self.results:
            users[value].append(None)
        return users

    def __str__(self) -> str:
        return "\n".join(_lines(self))


def _lines(graph: Graph) -> Iterator[str]:
    names: dict[Value, str] = {}

    def use(value: Value) -> str:
        if value.data is None:
            return names[value]
        return str(value.data.item()) if value.data.size == 1 else f"const {value.type}"

    def define(value: Value) -> str:
        names[value] = f"%{len(names)}"
        return f"{names[value]}: {value.type}"

    yield from (f"input {define(value)}" for value in graph.inputs)
    yield from (f"state {define(state.value)}" for state in graph.state)
    yield from (f"guard {guard.holds}" for guard in graph.guards)
    for node in graph.nodes:
        attributes = [f"{k}={x}" for k, x in node.op.attributes.items() if not isinstance(x, Graph)]
        call = f"{node.op.name}({', '.join([*map(use, node.inputs), *attributes])})"
        comment = f"  # {node.origin}" if str(node.origin) else ""
        yield f"{', '.join(map(define, node.outputs))} = {call}{comment}"
        for name, nested in node.op.subgraphs.items():
            yield from (f"  {name}:", *(f"    {line}" for line in _lines(nested)))
    yield from (f"write {use(write.target)} = {use(write.value)}" for write in graph.writes)
    yield f"return {', '.join(map(use, graph.outputs))}"
