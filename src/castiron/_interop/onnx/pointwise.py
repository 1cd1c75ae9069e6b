"""Functions of one element at a time."""

import functools
import math
from collections.abc import Callable

from castiron._interop.onnx.writer import Writer, element_type, translates
from castiron._ir import ops
from castiron._ir.graph import Value
from castiron._reference.tensors import Unsupported
from castiron._support.dtypes import FLOATS, DType

# Runtimes have few kernels for these, so they compute in int32.
SMALL_INTEGERS = frozenset({DType.bool, DType.int8, DType.uint8, DType.int16})
_CLIPPED = FLOATS - {DType.float64}  # ONNX Runtime fails on a float64 Clip after a Relu

_NAMES = {
    **{
        name: name.capitalize()
        for name in """add sub mul div pow abs neg sqrt reciprocal exp log erf tanh sigmoid relu
            sin cos tan asin acos atan sinh cosh asinh acosh atanh floor ceil round gelu
            where""".split()
    },
    **{f"bitwise_{name}": f"Bitwise{name.capitalize()}" for name in ("and", "or", "xor")},
    "hardswish": "HardSwish",
    "maximum": "Max",
    "minimum": "Min",
    "trunc_divide": "Div",
    "eq": "Equal",
    "lt": "Less",
    "le": "LessOrEqual",
    "gt": "Greater",
    "ge": "GreaterOrEqual",
}

translates(ops.Cast)(lambda w, op, x: w.onnx("Cast", x, to=element_type(op.dtype)))


@translates(ops.Pointwise)
def _pointwise(w: Writer, op: ops.Pointwise, *operands: Value) -> Value:
    function, dtype = op.function, operands[-1].dtype
    if dtype == DType.bool and function in ("bitwise_and", "bitwise_or", "bitwise_xor"):
        return w.onnx(function.removeprefix("bitwise_").capitalize(), *operands)
    if dtype in SMALL_INTEGERS:
        kept = function == "where"
        wide = (w.cast(x, DType.int32) for x in operands[kept:])
        return w.cast(w.add(op, *operands[:kept], *wide), w.result.dtype)
    if function == "relu" and dtype not in FLOATS:
        return w.apply("maximum", *operands, 0)
    if function == "where" and (leaky := _as_leaky_relu(w, *operands)):
        return leaky
    if function in _NAMES:
        return w.onnx(_NAMES[function], *operands)
    if function not in _SPELLED:
        raise Unsupported
    return _SPELLED[function](w, *operands)


def _operands_of(w: Writer, value: Value, function: str) -> tuple[Value, ...]:
    node = w.producers.get(value)
    return node.inputs if node and node.op == ops.Pointwise(function) else ()


def _as_leaky_relu(w: Writer, condition: Value, x: Value, below: Value) -> Value | None:
    match _operands_of(w, condition, "gt"), _operands_of(w, below, "mul"):
        case (tested, zero), (scaled, slope) if tested is x is scaled and zero.number == 0:
            if x.type == w.result and x.dtype == DType.float32 and slope.number is not None:
                return w.onnx("LeakyRelu", x, alpha=slope.number)
    return None


def _clamp_min(w: Writer, x: Value, low: Value) -> Value:
    if x.dtype not in _CLIPPED or low.rank:
        return w.apply("maximum", x, low)
    return w.onnx("Clip", x, low, w.scalar(math.inf, x.dtype))


def _clamp_max(w: Writer, x: Value, high: Value) -> Value:
    if x.dtype not in _CLIPPED or high.rank:
        return w.apply("minimum", x, high)
    earlier = _operands_of(w, x, "clamp_min")
    return w.onnx("Clip", *(earlier or (x, w.scalar(-math.inf, x.dtype))), high)


def _is_negative(w: Writer, x: Value) -> Value:
    """True for minus zero too."""
    return w.apply("lt", w.apply("add", x, w.apply("reciprocal", x)), 0)


def _copysign(w: Writer, x: Value, sign: Value) -> Value:
    signs = w.apply("where", _is_negative(w, sign), -1, w.scalar(1, x.dtype))
    return w.apply("mul", w.apply("abs", x), signs)


def _atan2(w: Writer, y: Value, x: Value) -> Value:
    height, width = w.apply("abs", y), w.apply("abs", x)
    # Two zeros, or two infinities, have no ratio.
    level = w.cast(w.apply("ne", width, 0), x.dtype)
    ratio = w.apply("where", w.apply("eq", height, width), level, w.apply("div", height, width))
    angle = w.apply("atan", ratio)
    angle = w.apply("where", _is_negative(w, x), w.apply("sub", math.pi, angle), angle)
    return w.apply("copysign", angle, y)


def _hypot(w: Writer, *sides: Value) -> Value:
    wide = (w.cast(x, DType.float64) for x in sides)
    squares = w.combine("add", (w.apply("mul", x, x) for x in wide))
    return w.cast(w.apply("sqrt", squares), sides[0].dtype)


def _log1p(w: Writer, x: Value) -> Value:
    rounded = w.apply("add", x, 1)
    excess = w.apply("div", w.apply("sub", w.apply("sub", rounded, 1), x), rounded)
    is_small = w.apply("lt", w.apply("abs", x), 0.5)
    return w.apply("sub", w.apply("log", rounded), w.apply("where", is_small, excess, 0))


def _expm1(w: Writer, x: Value) -> Value:
    half = w.apply("tanh", w.apply("mul", x, 0.5))
    return w.apply("mul", half, w.apply("add", w.apply("exp", x), 1))


def _fmod(w: Writer, x: Value, y: Value) -> Value:
    if x.dtype in FLOATS:
        return w.onnx("Mod", x, y, fmod=1)
    return w.apply("sub", x, w.apply("mul", w.apply("trunc_divide", x, y), y))


def _remainder(w: Writer, x: Value, y: Value) -> Value:
    if x.dtype not in FLOATS:
        return w.onnx("Mod", x, y)
    rest = w.apply("fmod", x, y)
    differs = w.apply("bitwise_xor", w.apply("lt", rest, 0), w.apply("lt", y, 0))
    is_short = w.apply("bitwise_and", differs, w.apply("ne", rest, 0))
    return w.apply("where", is_short, w.apply("add", rest, y), rest)


def _floor_divide(w: Writer, x: Value, y: Value) -> Value:
    multiple = w.apply("sub", x, w.apply("remainder", x, y))
    if x.dtype not in FLOATS:
        return w.apply("trunc_divide", multiple, y)
    whole = w.apply("round", w.apply("div", multiple, y))
    return w.apply("where", w.apply("eq", y, 0), w.apply("div", x, y), whole)


def _shift(function: str, w: Writer, x: Value, count: Value) -> Value:
    """ONNX shifts only unsigned integers. It takes two steps, so that each power of two fits."""
    bits = 8 * x.dtype.itemsize
    count = w.apply("where", w.apply("lt", count, 0), bits, w.apply("minimum", count, bits))
    half = w.apply("trunc_divide", count, 2)
    steps = (half, w.apply("sub", count, half))
    return w.combine(function, (x, *(w.apply("pow", 2, step) for step in steps)))


_SPELLED: dict[str, Callable[..., Value]] = {
    "ne": lambda w, x, y: w.onnx("Not", w.apply("eq", x, y)),
    "silu": lambda w, x: w.apply("mul", x, w.apply("sigmoid", x)),
    "gelu_tanh": lambda w, x: w.onnx("Gelu", x, approximate="tanh"),
    "hardsigmoid": lambda w, x: w.onnx("HardSigmoid", x, alpha=1 / 6, beta=0.5),
    "rsqrt": lambda w, x: w.apply("reciprocal", w.apply("sqrt", x)),
    "exp2": lambda w, x: w.apply("pow", 2, x),
    "log2": lambda w, x: w.apply("div", w.apply("log", x), math.log(2)),
    "log10": lambda w, x: w.apply("div", w.apply("log", x), math.log(10)),
    "trunc": lambda w, x: w.apply(
        "where", w.apply("lt", x, 0), w.apply("ceil", x), w.apply("floor", x)
    ),
    "clamp_min": _clamp_min,
    "clamp_max": _clamp_max,
    "copysign": _copysign,
    "atan2": _atan2,
    "hypot": _hypot,
    "log1p": _log1p,
    "expm1": _expm1,
    "fmod": _fmod,
    "remainder": _remainder,
    "floor_divide": _floor_divide,
    "bitwise_left_shift": functools.partial(_shift, "mul"),
    "bitwise_right_shift": functools.partial(_shift, "floor_divide"),
}
