"""Random draws, from the same generator and by the same formulas as a PyTorch model's."""

import math
from collections.abc import Sequence
from typing import Any

from castiron._frontends.onnx.context import Context, Draw
from castiron._frontends.onnx.converters.pointwise import plain, scaled
from castiron._frontends.onnx.converters.registry import moves
from castiron._frontends.onnx.files import dtype_of
from castiron._ir.draws import RandomBits
from castiron._ir.graph import Value
from castiron._ir.sizes import Size, product, upper
from castiron._reference.tensors import Unsupported
from castiron._support.dtypes import FLOATS, DType


def _leading(c: Context, bits: Value, count: int) -> Value:
    return c.apply("bitwise_and", c.apply("bitwise_right_shift", bits, 64 - count), 2**count - 1)


def _drawn(c: Context, shape: Sequence[Size], is_normal: bool, scale: float, shift: float) -> Value:
    if not c.outermost_output:
        raise Unsupported("it is not supported inside a branch, a loop or a function")
    draws = c.findings.draws
    bits = c.add(RandomBits(len(draws), tuple(shape)), c.findings.stream)
    draws.append(Draw(c.outermost_output, upper(product(shape)), is_normal, scale, shift))
    if is_normal:
        high = c.cast(c.apply("add", _leading(c, bits, 32), 1), DType.float32)
        low = c.cast(c.apply("bitwise_and", bits, 2**32 - 1), DType.float32)
        radius = c.apply("sqrt", scaled(c, c.apply("log", scaled(c, high, 2.0**-32)), -2))
        x = c.apply("mul", radius, c.apply("cos", scaled(c, low, math.tau * 2.0**-32)))
    else:
        x = scaled(c, c.cast(_leading(c, bits, 24), DType.float32), 2.0**-24)
    return plain("add", c, scaled(c, x, scale), c.scalar(shift, x.dtype))


def _dtype(like: Value | None, code: int | None) -> DType:
    found = like.dtype if like and code is None else dtype_of(code or 0)
    if found not in FLOATS:
        raise Unsupported(f"it draws floats, not {found}")
    return found


@moves("RandomNormal RandomNormalLike")
def normal(
    c: Context, like: Any = None, *, mean: float, scale: float, shape: Any = (), **options: Any
) -> Value:
    x = _drawn(c, like.shape if like else shape, True, scale, mean)
    return c.cast(x, _dtype(like, options.get("dtype")))


@moves("RandomUniform RandomUniformLike")
def uniform(
    c: Context, like: Any = None, *, low: float, high: float, shape: Any = (), **options: Any
) -> Value:
    x = _drawn(c, like.shape if like else shape, False, high - low, low)
    return c.cast(x, _dtype(like, options.get("dtype")))


@moves("Bernoulli")
def bernoulli(c: Context, p: Value, dtype: int | None = None, seed: float = 0) -> Value:
    is_one = c.apply("lt", c.cast(_drawn(c, p.shape, False, 1, 0), p.dtype), p)
    return c.cast(is_one, p.dtype if dtype is None else dtype_of(dtype))
