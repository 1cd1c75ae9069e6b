"""The error of an answer: it sees small values beside large ones, and allows for rounding."""

import math

import numpy as np
import pytest

from castiron._reference.answers import TOLERANCE, error


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.mark.parametrize(
    ("got", "want", "expected"),
    [
        ([1.0, 4.5], [1.0, 4.0], 0.125),
        ([math.nan, math.inf, 2.0], [math.nan, math.inf, 2.0], 0),
        ([-math.inf], [math.inf], math.inf),
        ([1e-30], [0.0], math.inf),
        ([1.0], [[1.0]], math.inf),
        ([1000001], [1000000], math.inf),
        (1.5, 2.0, 0.25),
        ([1e308, 1.0], [1e308, 2.0], 0.5),
    ],
)
def test_the_error_of_an_answer(got, want, expected):
    assert error(np.array(got), np.array(want)) == expected


LAYOUTS = {
    "rows": lambda x: x,
    "a batch of rows": lambda x: x[None],
    "columns": lambda x: x.T[None],
    "flat": np.ravel,
    "five": lambda x: x[:5],
    "one": lambda x: x[0],
    "a few, then zeros": lambda x: np.concatenate([x[:3], 0 * x]),
    "a grid": lambda x: x.reshape(1, 3, 10, 10, 6),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_wrong_scores_show_beside_coordinates(layout, rng):
    want = (rng.uniform(0.1, 1, (300, 6)) * [640, 640, 640, 640, 1, 80]).astype(np.float32)
    got = want * np.float32([1, 1, 1, 1, 0.9, 1])
    assert error(*map(LAYOUTS[layout], (got, want))) > TOLERANCE


def test_one_wrong_tiny_score_shows(rng):
    want = rng.random((1, 300, 6)) * [640, 640, 640, 640, 1e-3, 80]
    got = want.copy()
    got[0, 7, 4] += 1e-5
    assert error(got, want) > TOLERANCE


@pytest.mark.parametrize("fill", [-100, -1e4, -1e9, np.finfo(np.float32).min, -np.inf])
@pytest.mark.parametrize(
    ("shape", "legal"), [((6,), 4), ((4, 6), 9), ((1, 5000), 3), ((9, 99), 800)]
)
@pytest.mark.parametrize("is_added", [False, True])
def test_wrong_logits_show_beside_a_fill(fill, shape, legal, is_added, rng):
    logits = rng.normal(size=shape).astype(np.float32)
    mask = rng.permutation(logits.size).reshape(shape) < legal
    got, want = (
        np.where(mask, x, x * is_added + np.float32(fill)) for x in (logits * 1.01, logits)
    )
    assert error(np.where(mask, got, want), want) > TOLERANCE


ACTIVATIONS = {
    "none": lambda x: x,
    "relu": lambda x: np.maximum(x - 1.5, 0),
    "silu": lambda x: 4 * x / (1 + np.exp(-4 * x)),
    "softmax": lambda x: np.exp(4 * x) / np.exp(4 * x).sum(-1, keepdims=True),
    "masked": lambda x: np.where(np.arange(x.shape[-1]) % 3, x, -1e9),
}


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("shape", [(7,), (1, 1000), (16, 2048), (1, 512, 4, 4), (2, 8, 30, 30)])
def test_rounding_passes(activation, shape, rng):
    for _ in range(10):
        sums = rng.normal(size=shape)
        rounded = sums + rng.normal(size=shape) * 1e-6
        assert error(*map(ACTIVATIONS[activation], (rounded, sums))) <= TOLERANCE


def test_a_slice_that_is_all_rounding_excuses_no_other(rng):
    precise = rng.normal(size=(100, 3)) * [1, 1, 0]
    want, got = (precise + rng.normal(size=(100, 3)) * [1e-7, 1e-7, 1e-3] for _ in "ab")
    assert error(got, want, precise) <= TOLERANCE < error(got, want)
    assert error(got * [1, 1.001, 1], want, precise) > TOLERANCE
