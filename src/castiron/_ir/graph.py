"""Values, nodes and graphs."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, fields
from functools import cached_property
from typing import ClassVar

import numpy as np

from castiron._ir.sizes import Shape, Size
from castiron._support.dtypes import DType


@dataclass(frozen=True)
class TensorType:
    dtype: DType
    shape: Shape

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

    def __repr__(self) -> str:
        return f"Value({self.type})"


def constant(data: np.ndarray, dtype: DType | None = None) -> Value:
    return Value(TensorType(dtype or DType[data.dtype.name], data.shape), data)


@dataclass(frozen=True)
class Origin:
    """Where the user wrote a node."""

    module: str = ""
    source: str = ""

    def __str__(self) -> str:
        return f"{self.module or 'forward'} ({self.source})" if self.source else self.module


@dataclass(frozen=True)
class Op:
    """An operator with its attributes. One that holds a nested Graph has it as an attribute."""

    has_effect: ClassVar[bool] = False  # whether it must run even if nothing reads its results
    folds: ClassVar[bool] = True  # whether known inputs make its results constants

    @property
    def binds(self) -> Shape:
        """The symbols to which it gives a value."""
        return ()

    @property
    def name(self) -> str:
        return re.sub("(?<=[a-z])(?=[A-Z])", "_", type(self).__name__).lower()

    def result(self, *inputs: TensorType) -> TensorType | tuple[TensorType, ...]:
        """The shape rule."""
        raise NotImplementedError

    def results(self, *inputs: TensorType) -> tuple[TensorType, ...]:
        result = self.result(*inputs)
        return result if isinstance(result, tuple) else (result,)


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
        shown = {f.name: getattr(node.op, f.name) for f in fields(node.op) if f.repr}
        attributes = [f"{name}={x}" for name, x in shown.items() if not isinstance(x, Graph)]
        call = f"{node.op.name}({', '.join([*map(use, node.inputs), *attributes])})"
        comment = f"  # {node.origin}" if str(node.origin) else ""
        yield f"{', '.join(map(define, node.outputs))} = {call}{comment}"
        for name, nested in shown.items():
            if isinstance(nested, Graph):
                yield from (f"  {name}:", *(f"    {line}" for line in _lines(nested)))
    yield from (f"write {use(write.target)} = {use(write.value)}" for write in graph.writes)
    yield f"return {', '.join(map(use, graph.outputs))}"
