"""Runs the passes."""

from castiron._capture.interpreter import fold_constants
from castiron._debug import Dump
from castiron._graph.dynamic import map_nested
from castiron._graph.graph import Graph
from castiron._passes import PASSES


def optimise(graph: Graph, dump: Dump) -> Graph:
    dump.stage("captured", graph)
    graph = map_nested(graph, lambda nested: optimise(nested, Dump()))
    for transform in (*PASSES, fold_constants):
        graph = transform(graph)
        dump.stage(transform.__name__, graph)
    return graph
