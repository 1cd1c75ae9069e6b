"""Converters from ATen operators to Graph nodes. PyTorch's decompositions cover the rest."""

from castiron._capture.converters import (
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
from castiron._capture.converters.registry import CONVERTERS, Context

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
