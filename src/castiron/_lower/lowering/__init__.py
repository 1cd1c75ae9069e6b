"""Turns each Graph operator into loop-form expressions or a kernel call."""

from castiron._lower.lowering import (
    elements,
    indexing,
    moments,
    norms,
    ordered,
    products,
    quantised,
    reductions,
    rotation,
    sorting,
    windows,
)
from castiron._lower.lowering.registry import LOWERINGS

__all__ = [
    "LOWERINGS",
    "elements",
    "indexing",
    "moments",
    "norms",
    "ordered",
    "products",
    "quantised",
    "reductions",
    "rotation",
    "sorting",
    "windows",
]
