"""Find a detector's box decoding in any peer's graph, so that it stays float32.

It joins pixel coordinates and probabilities in one tensor, where one 8-bit scale would round every
probability to zero. The makers' own recipes for YOLO leave it out by name.
"""

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import TypeVar

Node = TypeVar("Node", bound=Hashable)

FEWEST_WEIGHTS = 64
"""A convolution with fewer is no layer: YOLO decodes with one whose weights are 0, 1, ..., 15."""


def after_last_layers(
    nodes: Sequence[Node],
    parents: Callable[[Node], Iterable[Node]],
    is_layer: Callable[[Node], bool],
) -> list[Node]:
    """Return those of `nodes`, which are in running order, that are no layer and feed none."""
    needed = set()
    for node in reversed(nodes):
        if node in needed or is_layer(node):
            needed.update((node, *parents(node)))
    return [node for node in nodes if node not in needed]
