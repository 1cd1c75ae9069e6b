"""Runs a Graph by turning it back into torch calls. It is the reference for every later stage."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from castiron._ir import dynamic
from castiron._ir.builder import Builder
from castiron._ir.graph import Graph, Node, Value
from castiron._ir.quantised import widens_weights
from castiron._ir.recurrent import Recurrent
from castiron._ir.rewrite import Rewriter, rewrite_pass
from castiron._ir.sizes import upper
from castiron._ir.symbols import bind_symbols, is_static, sizes_found, specialise
from castiron._reference import (  # noqa: F401 - they register their references
    draws,
    experts,
    int16,
    matrices,
    sampling,
)
from castiron._reference.operators import defines, evaluate
from castiron._reference.recurrent import run_layer
from castiron._reference.tensors import to_array, to_constant, to_tensor, torch_dtype


def interpret(
    graph: Graph,
    inputs: Sequence[Tensor],
    adjust: Callable[[Value, Tensor], Tensor] = lambda _, tensor: tensor,
    keep: Collection[Value] | None = None,
) -> dict[Value, Tensor]:
    """Return every value of one call from the initial state. `adjust` may replace any result.

    With `keep`, any other value but the graph's results is dropped after its last use.
    """
    tensors: dict[Value, Tensor] = {}
    for _ in steps(graph, inputs, tensors, adjust, keep):
        pass
    return tensors


def steps(
    graph: Graph,
    inputs: Sequence[Tensor],
    tensors: dict[Value, Tensor],
    adjust: Callable[[Value, Tensor], Tensor] = lambda _, tensor: tensor,
    keep: Collection[Value] | None = None,
) -> Iterator[Node]:
    """As `interpret`, into `tensors`. It pauses before each node, and they may be changed then."""
    sizes = bind_symbols([value.shape for value in graph.inputs], [x.shape for x in inputs])
    tensors |= zip(graph.inputs, inputs, strict=True)
    tensors |= {state.value: to_tensor(state.initial, state.value.dtype) for state in graph.state}
    for value in graph.users:
        if value.data is not None:
            tensors[value] = to_tensor(value.data, value.dtype)
    for node in graph.nodes:
        yield node
        results = evaluate(specialise(node.op, sizes), [tensors[x] for x in node.inputs])
        tensors.update(zip(node.outputs, map(adjust, node.outputs, results), strict=True))
        sizes |= sizes_found(node, results)
        for value in node.inputs if keep is not None else ():
            if graph.users[value][-1] is node and value not in (keep or ()):
                tensors.pop(value, None)


def after_call(graph: Graph, tensors: Mapping[Value, Tensor]) -> Graph:
    """The graph, starting from the state that the call with these values left."""
    new = {write.target: to_array(tensors[write.value]).copy() for write in graph.writes}
    state = (replace(x, initial=new.get(x.value, x.initial)) for x in graph.state)
    return replace(graph, state=tuple(state))


def fold(node: Node, always: bool = False) -> tuple[Value, ...] | None:
    """The node's results as constants, if they are known now. `always` overrules `Op.folds`."""
    tensors = [to_tensor(x.data, x.dtype) for x in node.inputs if x.data is not None]
    folds = always or (node.op.folds and not widens_weights(node))
    if len(tensors) < len(node.inputs) or not (folds and is_static(node.op)):
        return None
    try:
        return tuple(map(to_constant, evaluate(node.op, tensors)))
    except (RuntimeError, IndexError):  # a fault is the program's to report, if the node ever runs
        return None


@rewrite_pass
def fold_constants(_: Rewriter, node: Node) -> Value | None:
    folded = fold(node) if len(node.outputs) == 1 else None
    return folded[0] if folded else None


class FoldingBuilder(Builder):
    def append(self, node: Node) -> tuple[Value, ...]:
        return fold(node) or super().append(node)


def _run(graph: Graph, inputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
    tensors = interpret(graph, inputs)
    return tuple(tensors[value] for value in graph.outputs)


defines(dynamic.Branch)(lambda op, test, *xs: _run(op.if_true if test else op.if_false, xs))


@defines(dynamic.While)
def _while(op: dynamic.While, *inputs: Tensor) -> tuple[Tensor, ...]:
    count = len(op.body.outputs)
    while _run(op.condition, inputs)[0]:
        inputs = (*_run(op.body, inputs), *inputs[count:])
    return inputs[:count]


@defines(dynamic.For)
def _for(op: dynamic.For, *inputs: Tensor) -> tuple[Tensor, ...]:
    carried, sequences, fixed = op.split(inputs)
    turns = []
    for rows in zip(*sequences, strict=True):
        results = _run(op.body, (*carried, *rows, *fixed))
        carried = results[: op.carried]
        turns.append(results[op.carried :])
    if turns:
        return *carried, *map(torch.stack, zip(*turns, strict=True))
    entries = op.body.outputs[op.carried :]
    shapes = ([0, *map(upper, x.shape)] for x in entries)
    dtypes = (torch_dtype(x.dtype) for x in entries)
    return *carried, *(torch.empty(x, dtype=y) for x, y in zip(shapes, dtypes, strict=True))


defines(Recurrent)(lambda op, *xs: run_layer(op.kind, op.reverse, op.operands(xs)))
