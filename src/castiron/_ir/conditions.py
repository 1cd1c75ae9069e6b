"""Conditions on sizes. Each is a Size that is 1 where it holds and 0 elsewhere.

Symbols are bounded, so a condition on a few of them is decided by trying every value.
"""

import functools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from castiron._ir.sizes import Operation, Size, Symbol, clamp, maximum, minimum, symbols, terms

MOST_POINTS = 1 << 21
_SAMPLED_POINTS = 1 << 18

Grid = Mapping[Symbol, Any]  # a number for each symbol, or an array along an axis of its own
Points = Mapping[Symbol, np.ndarray]  # a vector for each symbol, all of one length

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


def both(*conditions: Size) -> Size:
    return functools.reduce(minimum, conditions) if conditions else 1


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


def points_of(some: Iterable[Symbol], conditions: Sequence[Size], least: int = 1) -> Points:
    """Every combination of values from `least`. Of too many, a sample, with each edge."""
    values = {
        symbol: np.arange(max(symbol.lower, least), symbol.upper + 1) for symbol in in_order(some)
    }
    if math.prod(map(len, values.values())) > MOST_POINTS:
        few = int(_SAMPLED_POINTS ** (1 / len(values))) // 4 + 1
        for symbol, every in values.items():
            own = [holds_at(x, {symbol: every}) for x in conditions if symbols(x) == {symbol}]
            edges = np.flatnonzero(np.any(np.diff(own), axis=0))[:few] if own else np.arange(0)
            spread = np.linspace(0, len(every) - 1, few + 1).astype(int)
            values[symbol] = np.union1d(every[:few], every[[*edges, *edges + 1, *spread]])
    grids = np.meshgrid(*values.values(), indexing="ij")
    return {symbol: grid.ravel() for symbol, grid in zip(values, grids, strict=True)}


def holds_at(condition: Size, points: Points) -> np.ndarray:
    count = max(map(len, points.values()), default=1)
    return np.broadcast_to(np.asarray(evaluate(condition, points)) != 0, count)


def select(points: Points, mask: np.ndarray) -> Points:
    return {symbol: values[mask] for symbol, values in points.items()}


def spread(points: Points, example: Mapping[Symbol, int]) -> Iterator[dict[Symbol, int]]:
    """A few of `points`, from the nearest to the example to the farthest.

    Those with fewer sizes of 1 come first, since a trace there would hold for little else.
    """
    distance = sum(np.abs(values - example[s]) for s, values in points.items())
    order = np.lexsort((distance, sum(values == 1 for values in points.values())))
    for place in np.unique(np.linspace(0, len(order) - 1, min(len(order), 4)).astype(int)):
        yield {**example, **{s: int(values[order[place]]) for s, values in points.items()}}


@functools.lru_cache(maxsize=1024)
def always(condition: Size) -> bool:
    """False also where that cannot be told."""
    grid = every_value(symbols(condition))
    return grid is not None and bool(np.all(evaluate(condition, grid)))
