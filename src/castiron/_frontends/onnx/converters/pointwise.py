"""Operators that work on one element at a time. ONNX's own functions say the rarer ones."""

import functools
import math
from typing import Any

from castiron._frontends.onnx.context import Context
from castiron._frontends.onnx.converters.registry import converts, expecting, moves
from castiron._frontends.onnx.files import dtype_of
from castiron._frontends.torch.converters import pointwise as aten
from castiron._ir import ops
from castiron._ir.graph import Value
from castiron._reference.tensors import Unsupported
from castiron._support.dtypes import FLOATS, DType

_PLAIN = {
    **{
        name: name.lower()
        for name in """Abs Neg Sqrt Reciprocal Exp Expm1 Log Log1p Erf Tanh Sigmoid Relu HardSwish
            Sin Cos Tan Asin Acos Atan Sinh Cosh Asinh Acosh Atanh Add Sub Mul""".split()
    },
    "Equal": "eq",
    "Less": "lt",
    "LessOrEqual": "le",
    "Greater": "gt",
    "GreaterOrEqual": "ge",
    **{f"{name} Bitwise{name}": f"bitwise_{name.lower()}" for name in ("And", "Or", "Xor")},
}
_NEUTRAL = {"add": 0, "sub": 0, "mul": 1}


def plain(function: str, c: Context, *operands: Value) -> Value:
    """A constant goes last where the order is free, which is where the passes look for it."""
    if function in ("add", "mul") and operands[0].data is not None:
        operands = operands[::-1]
    x, last = operands[0], operands[-1]
    if function in _NEUTRAL and last.number == _NEUTRAL[function] and last.rank <= x.rank:
        return x
    return c.apply(function, *operands)


def scaled(c: Context, x: Value, factor: float) -> Value:
    return x if factor == 1 else c.apply("mul", x, factor)


def _combined(function: str, c: Context, *operands: Value) -> Value:
    return c.combine(function, operands)


def _shaped(c: Context, x: Value) -> Context:
    return expecting(c, x, x.shape)


for _names, _function in _PLAIN.items():
    converts(_names)(functools.partial(plain, _function))
for _name in ("Floor", "Ceil", "Round"):
    converts(_name)(functools.partial(aten.rounded, _name.lower()))
for _name, _function in {"Sum": "add", "Max": "maximum", "Min": "minimum"}.items():
    converts(_name)(functools.partial(_combined, _function))

converts("Mean")(lambda c, *xs: c.apply("div", c.combine("add", xs), len(xs)))
converts("Not")(lambda c, x: c.apply("eq", x, 0))
converts("BitwiseNot")(lambda c, x: c.apply("bitwise_xor", x, -1))
converts("IsNaN")(lambda c, x: c.apply("ne", x, x))
converts("Div")(lambda c, a, b: c.apply("div" if a.dtype in FLOATS else "trunc_divide", a, b))
converts("Mod")(lambda c, a, b, fmod: c.apply("fmod" if fmod else "remainder", a, b))
converts("LeakyRelu")(lambda c, x, alpha: aten.leaky_relu(_shaped(c, x), x, alpha))
converts("PRelu")(lambda c, x, slope: aten.leaky_relu(_shaped(c, x), x, slope))
converts("Elu")(lambda c, x, alpha: aten.elu(_shaped(c, x), x, alpha, 1, 1))
converts("Selu")(lambda c, x, alpha, gamma: aten.elu(_shaped(c, x), x, alpha, gamma, 1))
converts("Celu")(lambda c, x, alpha: aten.elu(_shaped(c, x), x, alpha, 1, 1 / alpha))
converts("Softplus")(lambda c, x: aten.softplus(_shaped(c, x), x))
converts("Mish")(lambda c, x: aten.mish(c, x))
moves("Where")(lambda c, test, a, b: c.apply("where", c.cast(test, DType.bool), a, b))
moves("CastLike")(lambda c, x, like, saturate=1, round_mode="": cast_to(c, x, like.dtype))
moves("Cast")(lambda c, x, to, saturate=1, round_mode="": cast_to(c, x, dtype_of(to)))


def cast_to(c: Context, x: Value, dtype: DType) -> Value:
    """Half precision and an integer product may have been computed in float32 already."""
    twin: Value | None = c.made.get((x, dtype))
    return twin or c.cast(x, dtype)


@moves("BitCast")
def bit_cast(c: Context, x: Value, to: int) -> Value:
    if dtype_of(to).itemsize != x.dtype.itemsize:
        raise Unsupported("the two types must have the same size")
    return c.add(ops.Bitcast(dtype_of(to)), x)


@converts("Sign")
def sign(c: Context, x: Value) -> Value:
    return c.apply("where", c.apply("ne", x, x), x, aten.sign(c, x))


@converts("IsInf")
def is_inf(c: Context, x: Value, detect_negative: int, detect_positive: int) -> Value:
    ends = (-math.inf if detect_negative else math.nan, math.inf if detect_positive else math.nan)
    return c.combine("bitwise_or", [c.apply("eq", x, end) for end in ends])


@converts("BitShift")
def bit_shift(c: Context, x: Value, places: Value, direction: str) -> Value:
    return c.apply(f"bitwise_{direction.lower()}_shift", x, places)


@converts("Pow")
def power(c: Context, x: Value, exponent: Value) -> Value:
    if x.dtype not in FLOATS and exponent.dtype in FLOATS:
        return c.cast(power(c, c.cast(x, DType.float64), exponent), x.dtype)
    if exponent.number is not None and exponent.rank <= x.rank:
        return aten.power(_shaped(c, x), x, exponent.number)
    return c.apply("pow", x, c.cast(exponent, x.dtype))


@converts("Clip")
def clip(c: Context, x: Value, min: Any = None, max: Any = None) -> Value:
    def bound(given: Any) -> Any:
        is_known = isinstance(given, Value) and given.data is not None
        return c.numbers(given, "bound")[0] if is_known else given

    return aten.clamp(_shaped(c, x), x, bound(min), bound(max))


@converts("HardSigmoid")
def hard_sigmoid(c: Context, x: Value, alpha: float = 0.2, beta: float = 0.5) -> Value:
    if math.isclose(alpha, 1 / 6, rel_tol=1e-7) and beta == 0.5:
        return c.apply("hardsigmoid", x)
    return clip(c, c.apply("add", scaled(c, x, alpha), beta), 0, 1)


@converts("Gelu com.microsoft.Gelu")
def gelu(c: Context, x: Value, approximate: str = "none") -> Value:
    return c.apply({"none": "gelu", "tanh": "gelu_tanh"}[approximate], x)


@moves("Dropout")
def dropout(
    c: Context, x: Value, ratio: Any = None, training_mode: Value | None = None, seed: int = 0
) -> list[Value]:
    if training_mode and c.numbers(training_mode, "training_mode")[0]:
        raise Unsupported("it is in training mode. Export the model for inference")
    return [x, c.expand(c.scalar(True, DType.bool), x.shape)]
