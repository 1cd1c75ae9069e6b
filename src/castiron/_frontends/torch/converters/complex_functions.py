"""Arithmetic and elementary functions of complex numbers."""

import functools
import math
from collections.abc import Callable
from typing import Any

from castiron._frontends.torch.converters.complex_numbers import (
    Complex,
    converts_complex,
    one_for_zero,
    operand,
    promoted,
)
from castiron._frontends.torch.converters.reductions import axes_of, reduced
from castiron._frontends.torch.converters.registry import Context, axis_of
from castiron._ir import ops
from castiron._ir.graph import Value
from castiron._support.dtypes import DType


def _scaled(c: Context, x: Any, alpha: Any) -> Complex | Value:
    return operand(c, x, c.dtype) if alpha == 1 else multiply(c, promoted(c, x), alpha)


@converts_complex("mul.Tensor mul.Scalar")
def multiply(c: Context, left: Any, right: Any) -> Complex:
    if not isinstance(left, Complex | complex):
        left, right = right, left
    return promoted(c, left) * operand(c, right, c.dtype)


converts_complex("add.Tensor add.Scalar")(
    lambda c, a, b, alpha: promoted(c, a) + _scaled(c, b, alpha)
)
converts_complex("sub.Tensor sub.Scalar")(
    lambda c, a, b, alpha: promoted(c, a) - _scaled(c, b, alpha)
)
converts_complex("rsub.Tensor rsub.Scalar")(
    lambda c, a, b, alpha: promoted(c, b) - _scaled(c, a, alpha)
)
converts_complex("div.Tensor div.Scalar true_divide.Tensor")(
    lambda c, a, b: promoted(c, a) / operand(c, b, c.dtype)
)
converts_complex("complex", whole=True)(
    lambda c, real, imag: Complex(c, real, imag).map(lambda part: c.expand(part, c.result.shape))
)


@converts_complex("polar", whole=True)
def polar(c: Context, size: Value, angle: Value) -> Complex:
    return Complex(c, c.apply("cos", angle), c.apply("sin", angle)) * size


@converts_complex("abs")
def magnitude(c: Context, z: Complex) -> Value:
    return c.apply("hypot", z.real, z.imag)


@converts_complex("angle")
def angle(c: Context, z: Complex) -> Value:
    return c.apply("atan2", z.imag, z.real)


@converts_complex("reciprocal")
def reciprocal(c: Context, z: Complex) -> Complex:
    return promoted(c, 1) / z


@converts_complex("exp")
def exp(c: Context, z: Complex) -> Complex:
    return polar(c, c.apply("exp", z.real), z.imag)


@converts_complex("expm1")
def expm1(c: Context, z: Complex) -> Complex:
    # e^a cos b - 1 = expm1(a) cos b - 2 sin^2(b / 2), in which nothing cancels near 0.
    half = c.apply("sin", c.apply("mul", z.imag, 0.5))
    grown = c.apply("mul", c.apply("expm1", z.real), c.apply("cos", z.imag))
    real = c.apply("sub", grown, c.apply("mul", c.apply("mul", half, half), 2))
    return Complex(c, real, exp(c, z).imag)


@converts_complex("log")
def log(c: Context, z: Complex) -> Complex:
    # Near the unit circle, a float32 magnitude would keep few digits of its logarithm.
    wide = promoted(c, z, DType.float64)
    return Complex(c, c.cast(c.apply("log", magnitude(c, wide)), z.dtype), angle(c, z))


@converts_complex("sqrt")
def sqrt(c: Context, z: Complex) -> Complex:
    size = z.map(functools.partial(c.apply, "abs"))
    larger = c.apply("sqrt", c.apply("mul", c.apply("add", magnitude(c, z), size.real), 0.5))
    smaller = c.apply("div", c.apply("mul", size.imag, 0.5), one_for_zero(c, larger))
    is_left = c.apply("lt", z.real, 0)
    imag = c.apply("copysign", c.apply("where", is_left, larger, smaller), z.imag)
    return Complex(c, c.apply("where", is_left, smaller, larger), imag)


@converts_complex("pow.Tensor_Tensor pow.Scalar")
def power(c: Context, base: Any, exponent: Any) -> Complex:
    """In polar form, which is also right for a base of zero."""
    z, w = promoted(c, base), operand(c, exponent, c.dtype)
    size, turn = magnitude(c, z), angle(c, z)
    if not isinstance(w, Complex):
        return polar(c, c.apply("pow", size, w), c.apply("mul", turn, w))
    shrunk = c.apply("exp", c.apply("neg", c.apply("mul", turn, w.imag)))
    logarithm = Complex(c, c.apply("log", one_for_zero(c, size)), turn)
    return polar(c, c.apply("mul", c.apply("pow", size, w.real), shrunk), (logarithm * w).imag)


@converts_complex("pow.Tensor_Scalar")
def fixed_power(c: Context, base: Any, exponent: Any) -> Complex:
    z = promoted(c, base)
    if exponent in (-0.5, -1, -2):
        return reciprocal(c, fixed_power(c, z, -exponent))
    if exponent in (1, 2, 3):
        return functools.reduce(Complex.__mul__, [z] * int(exponent.real))
    return sqrt(c, z) if exponent == 0.5 else power(c, z, exponent)


def _hyperbolic(first: str, second: str, c: Context, z: Complex) -> Complex:
    real = c.apply("mul", c.apply(first, z.real), c.apply("cos", z.imag))
    return Complex(c, real, c.apply("mul", c.apply(second, z.real), c.apply("sin", z.imag)))


sinh = converts_complex("sinh")(functools.partial(_hyperbolic, "sinh", "cosh"))
cosh = converts_complex("cosh")(functools.partial(_hyperbolic, "cosh", "sinh"))


@converts_complex("tanh")
def tanh(c: Context, z: Complex) -> Complex:
    """By the addition theorem, in which nothing overflows."""
    top = Complex(c, c.apply("tanh", z.real), c.apply("tan", z.imag))
    return top / Complex(c, promoted(c, 1).real, c.apply("mul", top.real, top.imag))


def _times_i(z: Complex) -> Complex:
    return Complex(z.c, z.c.apply("neg", z.imag), z.real)


_FROM_OTHERS: dict[str, Callable[[Context, Complex], Complex]] = {
    "sgn": lambda c, z: z / one_for_zero(c, magnitude(c, z)),
    "rsqrt": lambda c, z: reciprocal(c, sqrt(c, z)),
    "exp2": lambda c, z: exp(c, z * math.log(2)),
    "log2": lambda c, z: log(c, z) / math.log(2),
    "log10": lambda c, z: log(c, z) / math.log(10),
    "log1p": lambda c, z: log(c, promoted(c, z, DType.float64) + 1),
    "sigmoid": lambda c, z: reciprocal(c, exp(c, -z) + 1),
    "sin": lambda c, z: -_times_i(sinh(c, _times_i(z))),
    "cos": lambda c, z: cosh(c, _times_i(z)),
    "tan": lambda c, z: -_times_i(tanh(c, _times_i(z))),
}
for _name, _function in _FROM_OTHERS.items():
    converts_complex(_name)(_function)


def _compare(function: str, joiner: str, c: Context, left: Any, right: Any) -> Value:
    dtype = c.common_dtype(
        *(x.real if isinstance(x, Complex | complex) else x for x in (left, right))
    )
    a, b = promoted(c, left, dtype), promoted(c, right, dtype)
    return c.apply(joiner, c.apply(function, a.real, b.real), c.apply(function, a.imag, b.imag))


converts_complex("eq.Tensor eq.Scalar")(functools.partial(_compare, "eq", "bitwise_and"))
converts_complex("ne.Tensor ne.Scalar")(functools.partial(_compare, "ne", "bitwise_or"))
converts_complex("isnan")(lambda c, z: _compare("ne", "bitwise_or", c, z, z))


@converts_complex("isinf")
def isinf(c: Context, z: Complex) -> Value:
    each = z.map(lambda part: c.apply("eq", c.apply("abs", part), math.inf))
    return c.apply("bitwise_or", each.real, each.imag)


def _in_polar_form(product: Callable[[str, Value], Value], c: Context, z: Any) -> Complex:
    """Magnitudes multiply, and angles add. In float64, since a sum of angles grows large."""
    wide = promoted(c, z, DType.float64)
    return polar(c, product("mul", magnitude(c, wide)), product("add", angle(c, wide)))


@converts_complex("cumprod")
def cumprod(c: Context, z: Any, dim: int, **_: Any) -> Complex:
    def scanned(function: Any, x: Value) -> Value:
        return c.add(ops.Scan(function, axis_of(x, dim)), x) if x.rank else x

    return _in_polar_form(scanned, c, z)


@converts_complex("prod prod.dim_int")
def prod(c: Context, z: Any, dim: int | None = None, *_: Any, **__: Any) -> Complex:
    def combined(function: str, x: Value) -> Value:
        kind = "prod" if function == "mul" else "sum"
        return c.reshape(reduced(c, kind, x, axes_of(x, dim)), c.result.shape)

    return _in_polar_form(combined, c, z)
