"""Converters from ATen operators to Graph nodes. PyTorch's decompositions cover the rest."""

from castiron._frontends.torch.converters import (
    attention,
    creation,
    indexing,
    layers,
    ordering,
    pointwise,
    quantised,
    reductions,
    sampling,
    special,
    strides,
    views,
)
from castiron._frontends.torch.converters.registry import CONVERTERS, Context

__all__ = [
    "CONVERTERS",
    "Context",
    "attention",
    "creation",
    "indexing",
    "layers",
    "ordering",
    "pointwise",
    "quantised",
    "reductions",
    "sampling",
    "special",
    "strides",
    "views",
]
