"""Turns each Graph operator into loop-form expressions or a kernel call."""

from castiron._schedule.lowering import (
    elements,
    indexing,
    norms,
    ordered,
    products,
    quantised,
    reductions,
    rotation,
    sorting,
    windows,
)
from castiron._schedule.lowering.registry import LOWERINGS

__all__ = [
    "LOWERINGS",
    "elements",
    "indexing",
    "norms",
    "ordered",
    "products",
    "quantised",
    "reductions",
    "rotation",
    "sorting",
    "windows",
]
