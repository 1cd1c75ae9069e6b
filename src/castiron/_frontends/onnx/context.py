"""The builder that ONNX's converters use. It knows which tensors are constants or sizes."""

import contextlib
import math
import re
from collections import ChainMap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from castiron._frontends.onnx.dimensions import Bounds
from castiron._frontends.onnx.intervals import interval
from castiron._frontends.onnx.shape_arithmetic import (
    as_elements,
    is_small,
    result_elements,
)
from castiron._frontends.torch.frame import Frame
from castiron._frontends.torch.limits import LARGEST_SIZE
from castiron._frontends.torch.scalars import calculate
from castiron._ir import ops
from castiron._ir.draws import STREAM
from castiron._ir.graph import Node, TensorType, Value, constant
from castiron._ir.requirements import same
from castiron._ir.sizes import Size, product, upper
from castiron._reference.tensors import Unsupported, comparable, to_tensor
from castiron._support.dtypes import FLOATS, HALVES, DType

# An operand that older opsets have as an attribute.
Numbers = Value | Sequence[int] | Sequence[float]

_PROVISIONAL = range(1025)  # for a first reading, which shows how large a bound can be
_LARGEST_INFERRED = 2**31
_FURTHEST_MOVE = 8  # nodes


@dataclass(frozen=True)
class Draw:
    """Standard normal or uniform numbers, times `scale`, plus `shift`."""

    output: str  # of its node
    most: int  # numbers
    is_normal: bool
    scale: float
    shift: float


@dataclass
class Findings:
    """What one reading of a model, within these bounds, shows beside its Graph."""

    bounds: Bounds
    data_sizes: dict[str, Size] = field(default_factory=dict)  # that the graph does not bound
    wanted_inputs: set[str] = field(default_factory=set)  # whose values should be constants
    draws: list[Draw] = field(default_factory=list)
    # The type of each one in the main graph, by the name of its node's first output.
    first_inputs: dict[str, TensorType] = field(default_factory=dict)
    stream: Value = field(default_factory=lambda: Value(TensorType(DType.int64, (3,)), name=STREAM))

    @property
    def unbounded(self) -> list[str]:
        return [name for name in self.data_sizes if name not in self.bounds]


class Context(Frame):
    version = 0  # the opset in which the present operator last changed
    output_count = 1  # of the present node
    outermost_output = ""  # its first, if it is in the main graph

    def __init__(self, findings: Findings, parent: "Context | None" = None) -> None:
        super().__init__(parent)
        self.findings, self.parent = findings, parent
        self._is_deriving = False
        self._elements: ChainMap[Value, np.ndarray] = (
            parent._elements.new_child() if parent else ChainMap()
        )

    def nested(self) -> "Context":
        """For a branch or a loop's body, which may read this one's values."""
        inner = Context(self.findings, self)
        inner.origin = self.origin
        return inner

    def append(self, node: Node) -> tuple[Value, ...]:
        _check(node)
        results = super().append(node)
        if len(results) != 1 or results[0].data is not None or not is_small(results[0]):
            return results
        operands = [found for x in node.inputs if (found := self.elements(x)) is not None]
        if len(operands) < len(node.inputs):
            return results
        if self._is_deriving or (found := self._derived(node, operands)) is None:
            return results
        if all(isinstance(x, int | float) for x in found.flat):
            return (constant(found.astype(results[0].dtype.numpy)),)
        self._elements[results[0]] = found
        return results

    def _derived(self, node: Node, operands: Sequence[np.ndarray]) -> np.ndarray | None:
        """A size that integers cannot say is computed by further nodes, which are not followed."""
        self._is_deriving = True
        try:
            return result_elements(self, node, operands)
        finally:
            self._is_deriving = False

    def producer(self, x: Value) -> Node | None:
        return self.producers.get(x) or (self.parent.producer(x) if self.parent else None)

    def elements(self, x: Value) -> np.ndarray | None:
        """Of a small tensor that only constants and sizes decide."""
        if x.data is not None and is_small(x):
            return x.data.astype(object)
        return self._elements.get(x)

    def narrowed(self, x: Value, dtype: DType) -> Value:
        """A result in half precision. Only what needs its very bits will see it rounded."""
        self.made[half := self.cast(x, dtype), DType.float32] = x
        return half

    def widened(self, x: Value, reach: int = _FURTHEST_MOVE) -> Value:
        """Half precision as float32, from before it was rounded, as ONNX Runtime has it too."""
        if x.dtype not in HALVES:
            return x
        if (x, DType.float32) not in self.made:
            node = self.producers.get(x) if reach else None
            if node and (node.op.is_view or node.op.name in ("concat", "where")):
                wide = self.add(node.op, *(self.widened(v, reach - 1) for v in node.inputs))
            else:
                wide = self.cast(x, DType.float32)
            self.made[x, DType.float32] = wide
        found: Value = self.made[x, DType.float32]
        return found

    def vector(self, sizes: Sequence[Size]) -> Value:
        if all(isinstance(size, int) for size in sizes):
            return constant(np.array(sizes, np.int64))
        return self.concat([self.add(ops.Arange(size, 1, 1)) for size in sizes], 0)

    def counting(self, length: Size, *unit_axes: int) -> Value:
        return self.reshape(self.add(ops.Arange(0, length, 1)), (length, *unit_axes))

    def conformed(self, x: Value, axis: int, size: Size) -> Value:
        """With that size written as this one. A call checks that they agree."""
        if x.shape[axis] != size and isinstance(x.shape[axis] - size, int):
            raise Unsupported(f"axis {axis} of {x.type} must have the size {size}")
        self.need(same(x.shape[axis], size))
        return self.slice(x, axis, 0, size)

    def least(self, left: Size, right: Size) -> Size:
        found: Size = calculate(self, "minimum", left, right)
        return found

    def greatest(self, left: Size, right: Size) -> Size:
        found: Size = calculate(self, "maximum", left, right)
        return found

    def numbers(self, x: Numbers, what: str) -> list[Any]:
        """The elements of an operand that must be constant."""
        if not isinstance(x, Value):
            return list(x)
        if x.data is not None:
            return list(comparable(to_tensor(x.data, x.dtype)).ravel().tolist())
        if names := self.want_inputs_of(x):
            raise Unsupported(
                f"its {what} must be constant. Make {', '.join(map(repr, names))} an initializer, "
                "or give example inputs, whose value for it is then compiled in"
            )
        raise Unsupported(f"its {what} must be constant")

    def sizes(self, x: Numbers, limit: int | None = None) -> list[Size]:
        """The elements of an integer operand. Those that data decides become symbols.

        A `limit` says that greater magnitudes act as that one does, so they need no other bound.
        """
        if not isinstance(x, Value) or x.data is not None:
            return [int(number) for number in self.numbers(x, "")]
        return [size + 0 for size in self._measured(self.cast(x, DType.int64), limit).flat]

    def size(self, x: Value, limit: int | None = None) -> Size:
        (only,) = self.sizes(x, limit)
        return only

    def declared_range(self) -> tuple[str, range]:
        """The name by which the user bounds the present node's next size, and that bound."""
        stem = re.sub(r"[^\w.]+", "_", self.origin.module).strip("_") or "size"
        names = (f"{stem}.{n}" if n else stem for n in range(len(self.findings.data_sizes) + 1))
        name = next(name for name in names if name not in self.findings.data_sizes)
        sizes = self.findings.bounds.get(name, _PROVISIONAL)
        self.findings.data_sizes[name] = sizes[-1]
        return name, sizes

    def want_inputs_of(self, x: Value) -> list[str]:
        """Asks for the values of the model's inputs that `x` follows from. Gives their names."""
        names = sorted(port.name for port in self._small_inputs_of(x))
        self.findings.wanted_inputs.update(names)
        return names

    @contextlib.contextmanager
    def switched_by(self, x: Value) -> Iterator[None]:
        """If a nested graph is refused, an input's value in the example may still avoid that."""
        try:
            yield
        except Exception:
            if all(product(port.shape) == 1 for port in self._small_inputs_of(x)):
                self.want_inputs_of(x)
            raise

    def _small_inputs_of(self, x: Value) -> list[Value]:
        """There are none unless it follows from only a few numbers."""
        ports, seen, pending = list[Value](), {x}, [x]
        while pending:
            node = self.producer(value := pending.pop())
            if not is_small(value) or not (node or value.name):
                return []
            if node is None:
                ports.append(value)
            elif node.op.has_weights or node.op.has_effect:
                return []
            else:
                pending += (new := {v for v in node.inputs if v.data is None} - seen)
                seen |= new
        return ports

    def _measured(self, x: Value, limit: int | None) -> np.ndarray:
        if (found := self.elements(x)) is not None:
            return found
        if not is_small(x):
            raise Unsupported(f"it needs a fixed number of sizes, and gets {x.type}")
        node = self.producer(x)
        if node and _keeps_integers(node) and all(map(is_small, node.inputs)):
            found = self._derived(node, [self._measured(v, limit) for v in node.inputs])
        if found is None:
            flat = self.reshape(self.cast(x, DType.int64), (count := upper(product(x.shape)),))
            parts = [self.slice(flat, 0, place, 1) for place in range(count)]
            found = as_elements([self._bound(part, limit) for part in parts], x.shape)
        if limit is None:  # or else they may have been cut to it
            self._elements[x] = found
        return found

    def _bound(self, number: Value, limit: int | None) -> Size:
        if limit is not None:
            number = self.apply("clamp_min", self.apply("clamp_max", number, limit), -limit)
        low, high = interval(number, self.producer)
        if high < _LARGEST_INFERRED:
            return self.bind(number, math.floor(low) if low > -math.inf else 0, math.ceil(high))
        name, sizes = self.declared_range()
        is_whole_shape = any(product(port.shape) != 1 for port in self._small_inputs_of(number))
        if is_whole_shape and name not in self.findings.bounds:
            self.want_inputs_of(number)
        self.findings.data_sizes[name] = self.bind(number, sizes[0], sizes[-1], name)
        return self.findings.data_sizes[name]


def _keeps_integers(node: Node) -> bool:
    """Whether it gives all of its inputs' elements, of which some may be known already."""
    keeps = isinstance(node.op, ops.Cast | ops.Concat) or node.op.keeps_order(*node.types)
    return keeps and node.inputs[0].dtype not in FLOATS


def _check(node: Node) -> None:
    """No tracer has run the model, so nothing else says that a node's operands fit together."""
    op, result = node.op, node.outputs[0].shape
    if isinstance(op, ops.Pointwise | ops.Concat) or op.is_matmul or op.has_parameters:
        operands = node.inputs[op.name == "where" :]
        if len({x.dtype for x in operands}) > 1:
            raise Unsupported(f"it mixes {' and '.join(str(x.dtype) for x in operands)}")
    if isinstance(count := product(result), int) and count > LARGEST_SIZE:
        raise Unsupported(f"its result would have {count:,} elements")
    needs = [text for holds, text in op.requires(result, *node.types) if holds == 0]
    if needs or any(isinstance(size, int) and size < 0 for size in result):
        shapes = ", ".join(str(kind) for kind in node.types)
        raise Unsupported(f"the shapes do not fit: {op.name} of {shapes}")
