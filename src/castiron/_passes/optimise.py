"""Runs the passes, in two halves: quantisation comes between them."""

from collections.abc import Iterable

from castiron._ir.dynamic import map_nested
from castiron._ir.graph import Graph
from castiron._passes import AFTER_QUANTISING, BEFORE_QUANTISING, Pass
from castiron._reference.interpreter import fold_constants
from castiron._support.dump import Dump


def optimise(graph: Graph, dump: Dump) -> Graph:
    return finish(simplify(graph, dump), dump)


def simplify(graph: Graph, dump: Dump) -> Graph:
    dump.stage("captured", graph)
    graph = map_nested(graph, lambda nested: optimise(nested, Dump()))
    return _apply((*BEFORE_QUANTISING, fold_constants), graph, dump)


def finish(graph: Graph, dump: Dump) -> Graph:
    return _apply(AFTER_QUANTISING, graph, dump)


def _apply(passes: Iterable[Pass], graph: Graph, dump: Dump) -> Graph:
    for transform in passes:
        graph = transform(graph)
        dump.stage(transform.__name__, graph)
    return graph
