"""Removes the module paths and source lines, which tell how a model was written."""

from dataclasses import replace

from castiron._ir.dynamic import map_nested
from castiron._ir.graph import Graph, Origin


def stripped(graph: Graph) -> Graph:
    graph = map_nested(graph, stripped)
    return replace(
        graph,
        nodes=tuple(replace(node, origin=Origin()) for node in graph.nodes),
        guards=tuple(replace(guard, origin=Origin()) for guard in graph.guards),
    )
