"""Every remainder of a register tile: of its rows, of its panel's vectors and of their lanes."""

import pytest
from random_layers import check_cases, convolution, dice, in_concat, linear
from stages import TARGETS, name_of
from steering import force_scheme, force_tile

from castiron._backends.cpu.kernels.microkernels import FLOAT32
from castiron._backends.cpu.kernels.winograd_schemes import SCHEMES


def tallest(vectors, target):
    """A tile's code depends on its own rows and vectors alone, so the remainders of the tallest
    tile of each width are all the shorter tiles."""
    return min((target.registers - vectors - 1) // vectors, FLOAT32.most_rows)


@pytest.mark.parametrize("vectors", range(1, FLOAT32.most_vectors + 1))
@pytest.mark.parametrize("target", TARGETS, ids=name_of)
def test_matrix_tile(target, vectors, monkeypatch):
    d, rows, lanes = dice("tile", vectors), tallest(vectors, target), target.lanes
    force_tile(monkeypatch, rows, vectors, target)
    # The widths go on counting lanes where the narrower ones stopped, and so reach every count.
    counted = sum(tallest(narrower, target) for narrower in range(1, vectors))
    cases = []
    for spare in range(max(rows, vectors)):
        outputs = (vectors + spare % vectors) * lanes + (counted + spare) % lanes
        cases.append(in_concat(linear((rows + spare % rows,), d.randint(1, 7), outputs)))
    check_cases(cases, [target])


@pytest.mark.parametrize("scheme", [None, SCHEMES[0]], ids=["direct", "winograd"])
@pytest.mark.parametrize("target", TARGETS, ids=name_of)
def test_convolution_tile(target, scheme, monkeypatch):
    dice("convolution tile")
    rows, vectors, lanes = 4, 3, target.lanes
    force_tile(monkeypatch, rows, vectors, target)
    force_scheme(monkeypatch, scheme)
    name, side = ("winograd", scheme.points - 2) if scheme else ("direct", 1)
    cases = [
        convolution(
            name,
            lanes + spare,
            (vectors + spare) * lanes + spare,
            (3 * side, (2 * rows + spare) * side),
            (3, 3),
            padding=1,
        )
        for spare in range(rows)
    ]
    check_cases(cases, [target])


@pytest.mark.parametrize("target", TARGETS, ids=name_of)
def test_depthwise_lanes(target):
    dice("depthwise lanes")
    cases = [
        convolution("depthwise", channels, channels, (width,), (3,), groups=channels, padding=1)
        for width, channels in enumerate(range(target.lanes, 2 * target.lanes), 1)
    ]
    check_cases(cases, [target])
