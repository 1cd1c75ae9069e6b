"""Size expressions against Python's integers, and strided views against NumPy's."""

import itertools
import math
import operator
import random

import numpy as np
import pytest

from castiron._ir import sizes
from castiron._ir.sizes import Symbol, substitute
from castiron._lower.memory import temporary
from castiron._support.dtypes import DType

A, B, C = SYMBOLS = Symbol("a", 0, 7), Symbol("b", 1, 5), Symbol("c", -3, 3)
POINTS = [
    dict(zip(SYMBOLS, point, strict=True))
    for point in itertools.product(*(range(s.lower, s.upper + 1) for s in SYMBOLS))
]
OPERATIONS = [
    *((function, function) for function in (operator.add, operator.sub, operator.mul)),
    *((function, function) for function in (operator.floordiv, operator.mod) * 2),
    (sizes.ceil_div, lambda a, b: -(-a // b)),
    (sizes.minimum, np.minimum),
    (sizes.maximum, np.maximum),
]
DIVISIONS = (operator.floordiv, operator.mod, sizes.ceil_div)


def random_size(d, depth):
    """Return an expression, and its true value at each of POINTS."""
    if depth == 0 or d.random() < 0.15:
        leaf = d.choice([*SYMBOLS, d.randint(-3, 12), d.randint(1, 6)])
        return leaf, np.array([point.get(leaf, leaf) for point in POINTS])
    symbolic, plain = d.choice(OPERATIONS)
    left, right = random_size(d, depth - 1), random_size(d, depth - 1)
    while symbolic in DIVISIONS and right[1].min() < 1:
        right = random_size(d, depth - 1)
    return symbolic(left[0], right[0]), plain(left[1], right[1])


def evaluate(size):
    """At each of POINTS, from its printed form and so with no help from the code under test."""
    scope = {"floor_div": operator.floordiv, "min": np.minimum, "max": np.maximum}
    scope |= {symbol.name: np.array([point[symbol] for point in POINTS]) for symbol in SYMBOLS}
    return np.broadcast_to(eval(str(size), scope), len(POINTS))


@pytest.fixture(scope="module")
def expressions():
    return [random_size(random.Random(seed), 3) for seed in range(1500)]


def test_simplifying_keeps_the_value(expressions):
    for size, values in expressions:
        assert (evaluate(size) == values).all(), size


def test_bounds_are_never_too_tight(expressions):
    for size, values in expressions:
        assert sizes.lower(size) <= values.min() and values.max() <= sizes.upper(size), size


def test_substituting_in_two_steps_gives_the_value(expressions):
    d = random.Random(0)
    for size, values in expressions:
        point = POINTS[place := d.randrange(len(POINTS))]
        assert substitute(substitute(size, {B: point[B]}), point) == values[place], (size, point)


def test_a_slope_is_the_growth_at_every_point(expressions):
    found = [(x, values, s) for x, values in expressions if (s := sizes.slope(x, C)) is not None]
    assert sum(slope != 0 for *_, slope in found) > 50
    for size, values, slope in found:
        growth = np.diff(values.reshape(-1, 7))
        assert (growth == evaluate(slope).reshape(-1, 7)[:, 1:]).all(), size


def test_equal_expressions_compare_equal():
    assert (A + B) * (A - B) == A * A - B * B
    assert (A * 6 + 4) // 2 == A * 3 + 2
    assert (A * B + C) - C - B * A == 0
    assert A // 8 == 0 and A % 8 == A
    assert A // 2 // 3 == A // 6


@pytest.mark.parametrize("shape", [(2, 3, 4), (1, 6, 1, 4), (B, 4, 6), (3, B, B)], ids=str)
def test_an_index_that_is_split_and_joined_is_the_original(shape):
    flat = Symbol("flat", 0, sizes.upper(sizes.product(shape)) - 1)
    strides = temporary(DType.float32, shape).strides
    assert sizes.dot(sizes.unflatten(flat, shape), strides) == flat


def random_shape(d, count):
    shape = []
    while count > 1 or d.random() < 0.3:
        shape.append(d.choice([n for n in range(1, count + 1) if count % n == 0]))
        count //= shape[-1]
    return tuple(shape)


def random_view(d):
    """Return a View, and an array that holds each of its elements' places, viewed likewise."""
    shape = tuple(d.choice([1, 2, 3, 4, 6]) for _ in range(d.randint(1, 4)))
    view, array = temporary(DType.float32, shape), np.arange(math.prod(shape)).reshape(shape)
    for _ in range(d.randint(0, 3)):
        axis, kind = d.randrange(array.ndim), d.choice(["permute", "slice", "expand"])
        if kind == "permute":
            order = d.sample(range(array.ndim), array.ndim)
            view, array = view.permute(order), array.transpose(order)
        elif kind == "slice":
            start, step = d.randrange(array.shape[axis]), d.choice([1, 1, 2, -1])
            array = array[(*[slice(None)] * axis, slice(start, None, step))]
            view = view.slice(axis, start, array.shape[axis], step)
        else:
            shape = tuple(d.randint(1, 3) if size == 1 else size for size in array.shape)
            view, array = view.expand(shape), np.broadcast_to(array, shape)
    return view, array


def places(view):
    steps = zip(np.indices(view.shape), view.strides, strict=True)
    return view.memory.offset + sum(index * stride for index, stride in steps)


def test_a_view_is_reshaped_exactly_when_numpy_needs_no_copy():
    outcomes = set()
    for seed in range(3000):
        view, array = random_view(d := random.Random(seed))
        assert (places(view) == array).all(), seed
        shape = random_shape(d, array.size)
        ours, theirs = view.reshape(shape), array.reshape(shape)
        assert (ours is not None) == np.shares_memory(array, theirs), (view, shape)
        assert ours is None or (places(ours) == theirs).all(), (view, shape)
        outcomes.add(ours is None)
    assert outcomes == {True, False}
