"""Gives several graphs one Value for each constant that they have in common.

It goes by contents, since a copy of the model, a file or an earlier pass makes new arrays.
"""

from collections.abc import Hashable, Sequence
from dataclasses import replace

import numpy as np
import xxhash

from castiron._ir.dynamic import map_nested
from castiron._ir.graph import Graph, Value


def deduplicate_constants(graphs: Sequence[Graph]) -> list[Graph]:
    firsts: dict[Hashable, Value] = {}

    def first(value: Value) -> Value:
        if value.data is None or 0 in value.data.strides:  # one that repeats is not stored whole
            return value
        contents = np.ascontiguousarray(value.data).reshape(-1).view(np.uint8)
        return firsts.setdefault((value.type, xxhash.xxh3_128_digest(contents.data)), value)

    def share(graph: Graph) -> Graph:
        shared = {value: first(value) for value in graph.users}
        nodes = (replace(n, inputs=tuple(shared[x] for x in n.inputs)) for n in graph.nodes)
        return map_nested(replace(graph, nodes=tuple(nodes)), share)

    return list(map(share, graphs))
