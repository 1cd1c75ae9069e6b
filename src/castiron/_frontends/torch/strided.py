"""`as_strided` reads its input's memory, which a Graph knows nothing of. The traced strides say
which elements that memory holds."""

from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

aten = torch.ops.aten

STRIDED = (aten.as_strided.default, aten.as_strided_copy.default, aten.as_strided_scatter.default)


def anchor_strided_views(graph: fx.Graph) -> None:
    """Give each a row-major input, and an offset from that input's first element.

    One for which no such input is found is left with no offset, and its converter refuses it.
    """
    for node in [node for node in graph.nodes if node.target in STRIDED]:
        scatters = node.target is aten.as_strided_scatter.default
        source: Any
        source, *rest = node.args
        offset = rest.pop() if len(rest) > 2 + scatters else node.kwargs.get("storage_offset")
        offset = source.meta["val"].storage_offset() if offset is None else offset
        while not scatters and getattr(source.target, "is_view", False):
            source = source.args[0]
        example = source.meta["val"]
        order = list(range(example.ndim)) if scatters else _memory_order(example)
        start: Any = example.storage_offset()
        if not example.permute(order).is_contiguous() or example.dtype != node.meta["val"].dtype:
            offset = None
        elif isinstance(offset, int) and isinstance(start, int):
            offset -= start
        elif not (isinstance(offset, fx.Node) and statically_known_true(start == 0)):
            offset = None
        with graph.inserting_before(node):
            dense = graph.call_function(aten.permute.default, (source, order))
        dense.meta = {**node.meta, "val": example.permute(order)}
        node.args, node.kwargs = (dense, *rest, offset), {}


def _memory_order(example: torch.Tensor) -> list[int]:
    strides: list[Any] = list(example.stride())
    hints = [stride if isinstance(stride, int) else stride.node.hint or 0 for stride in strides]
    return sorted(range(example.ndim), key=lambda axis: -hints[axis])
