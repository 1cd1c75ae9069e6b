"""Turns a Graph back into an exported program."""

import functools
import math
import operator
from collections.abc import Mapping, Sequence
from dataclasses import is_dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn
from torch.export import Dim, ExportedProgram

from castiron._frontends.torch.exporting import export
from castiron._interop.pte.forms import call, clamp_from_both_sides
from castiron._interop.sizes import Assumption
from castiron._ir.graph import Graph, Node, Value
from castiron._ir.sizes import Operation, Symbol, Symbolic, slope, substitute, symbols, terms
from castiron._ir.symbols import bind_symbols
from castiron._reference.tensors import to_tensor
from castiron._reference.torch_private import size_oblivious
from castiron._support.errors import CompileError

STATE = "castiron_state"  # starts the name of each buffer that a call may write

_MARK = "castiron_node"
_OPERATIONS: Mapping[str, Any] = {
    "floor_div": operator.floordiv,
    "min": torch.sym_min,
    "max": torch.sym_max,
}


class Calls(nn.Module):
    """Takes the graph's inputs, and returns a tuple of its outputs."""

    def __init__(self, graph: Graph, assumed: Sequence[Assumption] = ()) -> None:
        super().__init__()
        self._graph, self._assumed = graph, assumed
        for place, state in enumerate(graph.state):
            initial = to_tensor(state.initial, state.value.dtype)
            self.register_buffer(f"{STATE}{place}", initial.clone())
        # Each use has a buffer of its own, since XNNPACK lays a constant out for one use only.
        for place, operands in enumerate([*(node.inputs for node in graph.nodes), graph.results]):
            for position, value in enumerate(operands):
                if value.data is not None:
                    data = to_tensor(value.data, value.dtype).contiguous()
                    self.register_buffer(f"constant{place}_{position}", data)
        self.eval()

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        graph = self._graph
        sizes = bind_symbols([value.shape for value in graph.inputs], [x.shape for x in inputs])
        state = {x.value: getattr(self, f"{STATE}{place}") for place, x in enumerate(graph.state)}
        tensors = dict(zip(graph.inputs, inputs, strict=True))
        tensors |= {value: buffer.clone() for value, buffer in state.items()}

        def read(place: int, values: Sequence[Value]) -> list[Tensor]:
            return [
                tensors[x] if x.data is None else getattr(self, f"constant{place}_{position}")
                for position, x in enumerate(values)
            ]

        for place, node in enumerate(graph.nodes):
            with fx.traceback.annotate({_MARK: place}):
                op, operands = _with_sizes(node.op, sizes), read(place, node.inputs)
                if both := clamp_from_both_sides(graph, node):
                    tensors[node.output] = F.hardtanh(tensors[both[0]], *both[1:])
                else:
                    tensors[node.output] = call(op, node, *operands)
        results = read(len(graph.nodes), graph.results)
        for write, written in zip(graph.writes, results[len(graph.outputs) :], strict=True):
            state[write.target].copy_(written)
        if self._assumed:
            results[0] = _asserting(results[0], self._assumed, sizes)
        return tuple(results[: len(graph.outputs)])


def _asserting(
    result: Tensor, assumed: Sequence[Assumption], sizes: Mapping[Symbol, Any]
) -> Tensor:
    """ExecuTorch drops assertions, but its kernels refuse an index that is out of range."""
    broken = (torch.full((1,), _with_sizes(x.size, sizes)) < x.least for x in assumed)
    count = functools.reduce(operator.add, (x.long() for x in broken))
    holds = torch.ones(1, dtype=torch.bool).index_select(0, count)
    return torch.where(holds.reshape(()), result, result)


def exported(module: nn.Module, graph: Graph, inputs: Sequence[Tensor]) -> ExportedProgram:
    """`module` computes `graph`. Each node of the result keeps the user's source line."""
    example = tuple(x.clone(memory_format=torch.contiguous_format) for x in inputs)
    shapes = dynamic_shapes(graph)
    if shapes and isinstance(module, Calls):  # which takes them as one argument, `*inputs`
        shapes = (shapes,)
    with fx.traceback.preserve_node_meta():
        try:
            program, _ = export(module, (example, {}), shapes)
        except CompileError:  # as when it guards on whether a slice is all of its tensor
            with size_oblivious():
                program, _ = export(module, (example, {}), shapes)
    _drop_idle_casts(program.graph)
    program.graph.eliminate_dead_code()
    program.graph_module.recompile()
    for made in program.graph.nodes:
        if (node := node_of(graph, made)) and node.origin.source:
            file, _, line = node.origin.source.rpartition(":")
            made.meta["stack_trace"] = f'File "{file}", line {line}, in {node.origin.module}'
    return program


def _drop_idle_casts(graph: fx.Graph) -> None:
    """A quantiser would give each side of one its own scale, which XNNPACK's reshape refuses."""
    for node in list(graph.nodes):
        if node.target is torch.ops.aten._assert_tensor_metadata.default:
            graph.erase_node(node)
        elif node.target is torch.ops.aten.to.dtype:
            (source,) = node.all_input_nodes
            is_result = graph.output_node() in node.users  # the signature knows it by its name
            if source.meta["val"].dtype == node.meta["val"].dtype and not is_result:
                node.replace_all_uses_with(source)


def node_of(graph: Graph, made: fx.Node) -> Node | None:
    """The node of the Graph for which an exported node was made."""
    place = made.meta.get("custom", {}).get(_MARK)
    return None if place is None else graph.nodes[place]


def dynamic_shapes(graph: Graph) -> Any:
    """For each input, or None if all are static."""
    dims: dict[Symbol, Any] = {}

    def dim(size: Any) -> Any:
        if isinstance(size, int):
            return None
        symbol, *others = symbols(size)
        step, offset = slope(size, symbol), substitute(size, {symbol: 0})
        if others or not isinstance(step, int):
            return Dim.DYNAMIC
        if symbol not in dims:
            dims[symbol] = Dim(f"size{len(dims)}", min=symbol.lower, max=symbol.upper)
        scaled = dims[symbol] if step == 1 else dims[symbol] * step
        return scaled + offset if offset else scaled

    shapes = tuple(list(map(dim, value.shape)) for value in graph.inputs)
    return shapes if dims else None


def _with_sizes(item: Any, sizes: Mapping[Symbol, Any]) -> Any:
    """An operator or a part of one, with the tracer's sizes in place of ours."""
    if isinstance(item, Symbol):
        return sizes[item]
    if isinstance(item, Operation):
        return _OPERATIONS[item.function](*_with_sizes((item.left, item.right), sizes))
    if isinstance(item, Symbolic):
        return sum(math.prod(_with_sizes(atoms, sizes), start=k) for atoms, k in terms(item))
    if isinstance(item, tuple):
        return tuple(_with_sizes(part, sizes) for part in item)
    if is_dataclass(item) and not isinstance(item, type):
        return replace(item, **{name: _with_sizes(x, sizes) for name, x in vars(item).items()})
    return item
