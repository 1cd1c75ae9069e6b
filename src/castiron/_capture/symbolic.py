"""Translates PyTorch's symbolic sizes into the Graph's."""

from typing import Any

import torch

from castiron._capture.tensors import Unsupported, dtype_of
from castiron._graph.graph import TensorType
from castiron._graph.sizes import Size


class Sizes:
    def size(self, size: int | torch.SymInt) -> Size:
        if isinstance(size, int):
            return size
        if size.node.expr.is_number:
            return int(size.node.expr)
        raise Unsupported("dynamic sizes are not supported yet")

    def type(self, example: Any) -> TensorType:
        if example.layout != torch.strided:
            raise Unsupported("sparse tensors are not supported")
        return TensorType(dtype_of(example.dtype), tuple(map(self.size, example.shape)))
