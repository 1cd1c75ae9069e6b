"""Converters from ATen operators to Graph nodes. PyTorch's decompositions cover the rest."""

from castiron._capture.converters import attention, creation, layers, pointwise, reductions, views
from castiron._capture.converters.registry import CONVERTERS, Context

__all__ = [
    "CONVERTERS",
    "Context",
    "attention",
    "creation",
    "layers",
    "pointwise",
    "reductions",
    "views",
]
