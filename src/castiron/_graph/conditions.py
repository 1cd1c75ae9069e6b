"""Conditions on sizes. Each is a Size that is 1 where it holds and 0 elsewhere.

Symbols are bounded, so a condition on a few of them is decided by trying every value.
"""

import functools
import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from castiron._graph.sizes import Operation, Size, Symbol, clamp, maximum, minimum, symbols, terms

MOST_POINTS = 1 << 21

Grid = Mapping[Symbol, Any]  # a number for each symbol, or an array along an axis of its own

_FUNCTIONS: Mapping[str, Any] = {
    "floor_div": lambda a, b: np.where(b > 0, a // np.maximum(b, 1), 0),
    "min": np.minimum,
    "max": np.maximum,
}


def less(left: Size, right: Size) -> Size:
    return clamp(right - left, 0, 1)


def at_most(left: Size, right: Size) -> Size:
    return less(left, right + 1)


def equal(left: Size, right: Size) -> Size:
    return minimum(at_most(left, right), at_most(right, left))


def either(left: Size, right: Size) -> Size:
    return maximum(left, right)


def choose(condition: Size, if_true: Size, if_false: Size) -> Size:
    return if_false + condition * (if_true - if_false)


def evaluate(size: Size, grid: Grid) -> Any:
    if isinstance(size, Symbol):
        return grid[size]
    if isinstance(size, Operation):
        return _FUNCTIONS[size.function](evaluate(size.left, grid), evaluate(size.right, grid))
    return sum(
        math.prod((evaluate(atom, grid) for atom in monomial), start=factor)
        for monomial, factor in terms(size)
    )


def in_order(some: Iterable[Symbol]) -> list[Symbol]:
    return sorted(some, key=lambda symbol: symbol.serial)


def grid_of(values: Mapping[Symbol, np.ndarray]) -> Grid:
    return dict(zip(values, np.ix_(*values.values()), strict=True))


def every_value(some: Iterable[Symbol]) -> Grid | None:
    """None if there are too many."""
    some = in_order(some)
    if math.prod(symbol.upper - symbol.lower + 1 for symbol in some) > MOST_POINTS:
        return None
    return grid_of({symbol: np.arange(symbol.lower, symbol.upper + 1) for symbol in some})


@functools.lru_cache(maxsize=1024)
def always(condition: Size) -> bool:
    """False also where that cannot be told."""
    grid = every_value(symbols(condition))
    return grid is not None and bool(np.all(evaluate(condition, grid)))
