"""Rewrites `y[a:b] = x`, where `y` is a temporary, as a new `y`. It needs no second trace."""

import copy
from collections.abc import Iterator
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram

from castiron._frontends.torch.aliases import may_alias, views_every_input
from castiron._reference.torch_private import with_graph

aten = torch.ops.aten

_SCATTERS: dict[Any, Any] = {
    aten.slice.Tensor: aten.slice_scatter.default,
    aten.select.int: aten.select_scatter.default,
}


def with_scatters(program: ExportedProgram) -> ExportedProgram:
    """An assignment that something may see by another name than `y` stays as it is."""
    if not program.graph.find_nodes(op="call_function", target=aten.copy_.default):
        return program
    graph = copy.deepcopy(program.graph)
    for write in graph.find_nodes(op="call_function", target=aten.copy_.default):
        views, base = [], write.args[0]
        while base.target in _SCATTERS:
            views.append(base)
            base = base.args[0]
        if views and _is_seen_only_through(base, write):
            _scatter(write, views, base)
    return with_graph(program, graph)


def _is_seen_only_through(base: fx.Node, write: fx.Node) -> bool:
    if base.op != "call_function" or _shares_memory(base) or write.users:
        return False
    return not any(user > write for alias in _aliases(base, write) for user in alias.users)


def _shares_memory(node: fx.Node) -> bool:
    return may_alias(node.target) or views_every_input(node.target)


def _aliases(node: fx.Node, before: fx.Node) -> Iterator[fx.Node]:
    for user in node.users:
        if user < before and _shares_memory(user):
            yield user
            yield from _aliases(user, before)


def _scatter(write: fx.Node, views: list[fx.Node], base: fx.Node) -> None:
    """`views` lead from the one that is written back to `base`."""
    graph = write.graph

    def like(whole: Any, target: Any, *args: Any, **kwargs: Any) -> fx.Node:
        node = graph.call_function(target, (whole, *args), kwargs)
        node.meta = {**write.meta, "val": whole.meta["val"]}
        return node

    with graph.inserting_before(write):
        new = like(views[0], aten.copy.default, write.args[1])
        for view in views:
            new = like(view.args[0], _SCATTERS[view.target], new, *view.args[1:], **view.kwargs)
    base.replace_all_uses_with(new, lambda user: user > write)
    graph.erase_node(write)
