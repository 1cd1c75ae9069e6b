"""Decomposes the few operators that have no converter where they stand, with no second trace."""

import contextlib
import copy
import operator
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram
from torch.fx.experimental.proxy_tensor import make_fx

from castiron._frontends.torch.aliases import writes
from castiron._frontends.torch.functional import decompositions, is_convertible
from castiron._reference.torch_private import (
    OpOverload,
    enable_python_dispatcher,
    pytree,
    with_graph,
)


def with_decompositions_spliced(program: ExportedProgram) -> ExportedProgram:
    """What it cannot do is left for `make_convertible`."""
    if all(map(is_convertible, program.graph.nodes)):
        return program
    graph, table = copy.deepcopy(program.graph), decompositions()
    for node in list(graph.nodes):
        if isinstance(node.target, OpOverload) and not (
            is_convertible(node) or writes(node.target)
        ):
            with contextlib.suppress(Exception):
                _splice(node, _traced(node, table))
    return with_graph(program, graph)


def _traced(node: fx.Node, table: Any) -> fx.Graph:
    """It takes `node.all_input_nodes`."""
    operands: Any = node.all_input_nodes
    target: Any = node.target

    def call(*given: Any) -> Any:
        values = dict(zip(operands, given, strict=True))
        args, kwargs = fx.map_arg((node.args, node.kwargs), values.__getitem__)
        return target(*args, **kwargs)

    mode = pytree.tree_leaves(node.meta["val"])[0].fake_mode
    with mode, enable_python_dispatcher(), torch.no_grad():
        traced: fx.Graph = make_fx(call, table)(*(x.meta["val"] for x in operands)).graph
    return traced


def _splice(node: fx.Node, traced: fx.Graph) -> None:
    calls = [x for x in traced.nodes if x.op not in ("placeholder", "output")]
    if not all(x.op == "call_function" and is_convertible(x) for x in calls):
        return
    graph = node.graph
    copies = dict(zip(traced.find_nodes(op="placeholder"), node.all_input_nodes, strict=True))
    with graph.inserting_before(node):
        for call in calls:
            copies[call] = graph.node_copy(call, copies.__getitem__)
            copies[call].meta = {**node.meta, "val": call.meta.get("val")}
    results = [copies[x] for x in pytree.tree_leaves(traced.output_node().args[0])]
    if isinstance(node.meta["val"], torch.Tensor):
        node.replace_all_uses_with(results[0])
    for user in list(node.users):
        assert user.target is operator.getitem and isinstance(user.args[1], int)
        user.replace_all_uses_with(results[user.args[1]])
        graph.erase_node(user)
    graph.erase_node(node)
