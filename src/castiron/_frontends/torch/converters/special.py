"""Special functions, and those that take a float apart."""

import functools
import math
from typing import Any

from castiron._frontends.torch.converters.pointwise import plain
from castiron._frontends.torch.converters.registry import Context, converts, moves, widened
from castiron._ir import ops
from castiron._ir.graph import Value
from castiron._support.dtypes import DType

_WORDS = {2: DType.int16, 4: DType.int32, 8: DType.int64}

for _function in ("erfc", "erfinv", "lgamma", "digamma", "igamma", "igammac"):
    converts(_function)(functools.partial(plain, _function))
for _function in """erfcx ndtri zeta i0e i1e bessel_j0 bessel_j1 bessel_y0 bessel_y1
    scaled_modified_bessel_k0 scaled_modified_bessel_k1""".split():
    converts(f"special_{_function}")(functools.partial(plain, _function))
converts("special_zeta.self_scalar special_zeta.other_scalar")(functools.partial(plain, "zeta"))


def polynomial(function: str, c: Context, x: Any, degree: Any) -> Value:
    x, degree = (c.tensor(operand, c.dtype) for operand in (x, degree))
    if function.startswith("shifted_"):
        x = c.apply("sub", c.apply("add", x, x), 1)
    return c.apply(function.removeprefix("shifted_"), x, degree)


for _function in (
    *(f"{shift}chebyshev_polynomial_{kind}" for shift in ("", "shifted_") for kind in "tuvw"),
    *("hermite_polynomial_h", "hermite_polynomial_he"),
    *("laguerre_polynomial_l", "legendre_polynomial_p"),
):
    for _overload in ("default", "x_scalar", "n_scalar"):
        converts(f"special_{_function}.{_overload}")(functools.partial(polynomial, _function))


def unscaled(function: str, c: Context, x: Value) -> Value:
    """A modified Bessel function, from its exponentially scaled twin."""
    x = c.cast(x, DType.float64)
    growth = c.apply("abs" if function in ("i0e", "i1e") else "neg", x)
    return c.apply("mul", c.apply(function, x), c.apply("exp", growth))


for _function, _names in {
    "i0e": "i0 special_modified_bessel_i0",
    "i1e": "special_i1 special_modified_bessel_i1",
    "scaled_modified_bessel_k0": "special_modified_bessel_k0",
    "scaled_modified_bessel_k1": "special_modified_bessel_k1",
}.items():
    converts(_names)(functools.partial(unscaled, _function))


@converts("special_spherical_bessel_j0")
def spherical_bessel(c: Context, x: Value) -> Value:
    x = c.cast(x, c.dtype)
    ratio = c.apply("where", c.apply("eq", x, 0), 1, c.apply("div", c.apply("sin", x), x))
    return c.apply("where", c.apply("eq", c.apply("abs", x), math.inf), 0, ratio)


@converts("polygamma")
def polygamma(c: Context, order: int, x: Value) -> Value:
    x = c.cast(x, c.dtype)
    if order == 0:
        return c.apply("digamma", x)
    if order > 1:
        factor = (-1.0) ** (order + 1) * math.factorial(order)
        return c.apply("mul", c.apply("zeta", order + 1, c.cast(x, DType.float64)), factor)
    # PyTorch reflects in the input's precision, which leaves the poles below zero finite.
    cosecant = c.apply("div", math.pi, c.apply("sin", c.apply("mul", x, math.pi)))
    mirrored = c.apply("zeta", 2, c.apply("sub", 1, x))
    reflected = c.apply("sub", c.apply("mul", cosecant, cosecant), mirrored)
    return c.apply("where", c.apply("lt", x, 0.5), reflected, c.apply("zeta", 2, x))


@moves("nextafter")
def nextafter(c: Context, *operands: Any) -> Value:
    dtype = c.result.dtype
    start, goal = (c.tensor(operand, dtype) for operand in operands)
    x, y = (c.cast(value, widened(dtype)) for value in (start, goal))
    word, goal_word = (c.add(ops.Bitcast(_WORDS[dtype.itemsize]), v) for v in (start, goal))
    # Words are compared and not floats, since denormals may count as zero.
    magnitude = 2 ** (8 * dtype.itemsize - 1) - 1
    size, goal_size = (c.apply("bitwise_and", w, magnitude) for w in (word, goal_word))
    same_sign = c.apply("ge", c.apply("bitwise_xor", word, goal_word), 0)
    grows = c.apply("bitwise_and", same_sign, c.apply("lt", size, goal_size))
    stepped = c.apply("where", grows, c.apply("add", word, 1), c.apply("sub", word, 1))
    least = c.apply("add", c.apply("sub", goal_word, goal_size), c.apply("minimum", goal_size, 1))
    stepped = c.apply("where", c.apply("eq", size, 0), least, stepped)
    stepped = c.apply("where", c.apply("eq", word, goal_word), word, stepped)
    is_nan = c.apply("bitwise_or", c.apply("ne", x, x), c.apply("ne", y, y))
    return c.apply("where", is_nan, math.nan, c.add(ops.Bitcast(dtype), stepped))


@converts("frexp.Tensor")
def frexp(c: Context, x: Value) -> tuple[Value, Value]:
    x = c.cast(x, DType.float64)
    size = c.apply("abs", x)
    # Scaling up makes a denormal's exponent show in its bits.
    shift = c.apply("mul", c.cast(c.apply("lt", size, 1), DType.float64), 64)
    word = c.add(ops.Bitcast(DType.int64), c.apply("mul", size, c.apply("exp2", shift)))
    biased = c.cast(c.apply("bitwise_right_shift", word, 52), DType.float64)
    exponent = c.apply("sub", c.apply("sub", biased, 1022), shift)
    fraction = c.apply("bitwise_or", c.apply("bitwise_and", word, 2**52 - 1), 1022 << 52)
    mantissa = c.apply("copysign", c.add(ops.Bitcast(DType.float64), fraction), x)
    is_plain = c.apply("bitwise_and", c.apply("gt", size, 0), c.apply("lt", size, math.inf))
    return c.apply("where", is_plain, mantissa, x), c.apply("where", is_plain, exponent, 0)
