"""Operators that work on one element at a time."""

import functools
import math
from typing import Any

from castiron._frontends.torch.converters.registry import Context, converts, moves, widened
from castiron._ir.graph import Value
from castiron._reference.tensors import Unsupported
from castiron._support.dtypes import FLOATS, DType

TRAINING = "it is in training mode: call eval() on the model before compiling or exporting it"

# Each Graph function, and the ATen overloads that mean it once operands have the result's dtype.
_PLAIN = {
    **{
        name: name
        for name in """abs neg sqrt rsqrt reciprocal exp erf tanh sigmoid silu relu hardswish
            hardsigmoid maximum minimum exp2 expm1 log log2 log10 log1p sin cos tan asin acos atan
            atan2 sinh cosh asinh acosh atanh hypot gcd""".split()
    },
    "mul": "mul.Tensor mul.Scalar",
    "div": "div.Tensor div.Scalar true_divide.Tensor",
    "floor_divide": "floor_divide floor_divide.Scalar",
    "remainder": "remainder.Tensor remainder.Scalar remainder.Scalar_Tensor",
    "fmod": "fmod.Tensor fmod.Scalar",
    "pow": "pow.Tensor_Tensor pow.Scalar",
    "copysign": "copysign.Tensor copysign.Scalar",
    **{
        f"bitwise_{name}": f"""bitwise_{name}.Tensor bitwise_{name}.Scalar logical_{name}
            bitwise_{name}.Scalar_Tensor __{name}__.Tensor __{name}__.Scalar"""
        for name in ("and", "or", "xor")
    },
    **{
        f"bitwise_{side}_shift": f"""bitwise_{side}_shift.Tensor __{side[0]}shift__.Tensor
            bitwise_{side}_shift.Tensor_Scalar bitwise_{side}_shift.Scalar_Tensor
            __{side[0]}shift__.Scalar"""
        for side in ("left", "right")
    },
}


def plain(function: str, c: Context, *operands: Any) -> Value:
    return c.apply(function, *(c.tensor(operand, c.dtype) for operand in operands))


def compare(function: str, c: Context, left: Value, right: Any) -> Value:
    common = c.common_dtype(left, right)
    return c.apply(function, *(c.cast(c.tensor(x, common), widened(common)) for x in (left, right)))


def rounded(function: str, c: Context, x: Value) -> Value:
    return c.apply(function, x) if x.dtype in FLOATS else x


for _function in ("floor", "ceil", "trunc", "round"):
    converts(_function)(functools.partial(rounded, _function))
for _function, _names in _PLAIN.items():
    converts(_names)(functools.partial(plain, _function))
for _function in ("eq", "ne", "lt", "le", "gt", "ge"):
    moves(f"{_function}.Tensor {_function}.Scalar")(functools.partial(compare, _function))


@converts("div.Tensor_mode div.Scalar_mode")
def divide(c: Context, left: Value, right: Any, rounding_mode: str | None) -> Value:
    if rounding_mode == "trunc" and c.dtype in FLOATS:
        return c.apply("trunc", plain("div", c, left, right))
    function = {None: "div", "floor": "floor_divide", "trunc": "trunc_divide"}[rounding_mode]
    return plain(function, c, left, right)


@converts("round.decimals")
def round_to_decimals(c: Context, x: Value, decimals: int) -> Value:
    if x.dtype not in FLOATS:
        return x
    there, back = ("mul", "div") if decimals >= 0 else ("div", "mul")
    scale = 10.0 ** abs(decimals)
    return c.apply(back, c.apply("round", c.apply(there, x, scale)), scale)


@converts("sign")
def sign(c: Context, x: Value) -> Value:
    return c.apply("sub", *(c.cast(c.apply(side, x, 0), x.dtype) for side in ("gt", "lt")))


@converts("signbit")
def signbit(c: Context, x: Value) -> Value:
    return c.apply("lt", c.apply("copysign", 1, x) if x.dtype in FLOATS else x, 0)


@converts("angle")
def angle(c: Context, x: Value) -> Value:
    x = c.cast(x, c.dtype)
    return where(c, c.apply("lt", x, 0), math.pi, where(c, c.apply("ne", x, x), x, 0))


@converts("lcm")
def lcm(c: Context, left: Value, right: Value) -> Value:
    common = plain("gcd", c, left, right)
    share = plain("trunc_divide", c, left, where(c, c.apply("eq", common, 0), 1, common))
    return c.apply("abs", plain("mul", c, share, right))


def ignoring_nan(function: str, c: Context, left: Value, right: Value) -> Value:
    pairs = ((left, right), (right, left))
    return c.apply(function, *(where(c, c.apply("eq", x, x), x, other) for x, other in pairs))


@converts("clamp clamp.Tensor hardtanh")
def clamp(c: Context, x: Value, low: Any, high: Any) -> Value:
    # A bound that is known not to be NaN needs one instruction, where `maximum` needs three.
    for bound, quick, general in ((low, "clamp_min", "maximum"), (high, "clamp_max", "minimum")):
        if bound is not None:
            is_number = not isinstance(bound, Value) and bound == bound
            x = plain(quick if is_number else general, c, x, bound)
    return x


@converts("where.self where.ScalarOther where.ScalarSelf where.Scalar")
def where(c: Context, condition: Value, if_true: Any, if_false: Any) -> Value:
    choices = (c.tensor(choice, c.dtype) for choice in (if_true, if_false))
    return c.apply("where", c.cast(condition, DType.bool), *choices)


@converts("leaky_relu")
def leaky_relu(c: Context, x: Value, slope: Any) -> Value:
    return where(c, c.apply("gt", x, 0), x, plain("mul", c, x, slope))


@converts("rrelu")
def rrelu(c: Context, x: Value, low: float, high: float, training: bool, _: Any) -> Value:
    if training:
        raise Unsupported(TRAINING)
    return leaky_relu(c, x, (low + high) / 2)


@converts("pow.Tensor_Scalar")
def power(c: Context, x: Value, exponent: Any) -> Value:
    x = c.cast(x, c.dtype)
    if exponent in (1, 2, 3):
        return c.combine("mul", [x] * int(exponent))
    if c.dtype in FLOATS and exponent in (0.5, -0.5, -1):
        return c.apply({0.5: "sqrt", -0.5: "rsqrt", -1: "reciprocal"}[exponent], x)
    return plain("pow", c, x, exponent)


@converts("elu")
def elu(c: Context, x: Value, alpha: Any, scale: Any, input_scale: Any) -> Value:
    below = _scaled(c, c.apply("expm1", _scaled(c, x, input_scale)), alpha * scale)
    return where(c, c.apply("gt", x, 0), _scaled(c, x, scale), below)


@converts("softplus")
def softplus(c: Context, x: Value, beta: Any = 1, threshold: Any = 20) -> Value:
    steep = _scaled(c, x, beta)
    curve = _scaled(c, c.apply("log1p", c.apply("exp", steep)), 1 / beta)
    return where(c, c.apply("gt", steep, threshold), x, curve)


@converts("mish")
def mish(c: Context, x: Value) -> Value:
    # With n = e^x (e^x + 2), tanh(softplus(x)) is n / (n + 2), which is 1 from x = 20 up.
    grown = c.apply("exp", c.apply("clamp_max", x, 20))
    n = c.apply("mul", grown, c.apply("add", grown, 2))
    return c.apply("mul", x, c.apply("div", n, c.apply("add", n, 2)))


@moves("dropout feature_dropout alpha_dropout feature_alpha_dropout")
def dropout(c: Context, x: Value, probability: float, training: bool) -> Value:
    if training and probability == 1:
        return c.apply("mul", x, 0)
    if training and probability:
        raise Unsupported(TRAINING)
    return x


@moves("native_dropout")
def native_dropout(c: Context, x: Value, probability: float, training: Any) -> list[Value]:
    kept = c.expand(c.scalar(True, DType.bool), x.shape)
    return [dropout(c, x, probability, training is not False), kept]


def _scaled(c: Context, x: Any, alpha: Any) -> Any:
    return x if alpha == 1 else plain("mul", c, x, alpha)


converts("add.Tensor add.Scalar")(lambda c, a, b, alpha: plain("add", c, a, _scaled(c, b, alpha)))
converts("sub.Tensor sub.Scalar")(lambda c, a, b, alpha: plain("sub", c, a, _scaled(c, b, alpha)))
converts("rsub.Tensor rsub.Scalar")(lambda c, a, b, alpha: plain("sub", c, b, _scaled(c, a, alpha)))
converts("logical_not")(lambda c, x: c.apply("eq", x, 0))
converts("isnan")(lambda c, x: c.apply("ne", x, x))
converts("isinf")(lambda c, x: compare("eq", c, c.apply("abs", x), math.inf))
converts("fmax")(functools.partial(ignoring_nan, "maximum"))
converts("fmin")(functools.partial(ignoring_nan, "minimum"))
converts("ldexp.Tensor")(lambda c, x, exponent: plain("mul", c, x, plain("exp2", c, exponent)))
converts("relu6")(lambda c, x: clamp(c, x, 0, 6))
converts("clamp_min clamp_min.Tensor")(lambda c, x, low: clamp(c, x, low, None))
converts("clamp_max clamp_max.Tensor")(lambda c, x, high: clamp(c, x, None, high))
converts("gelu")(
    lambda c, x, approximate: c.apply("gelu_tanh" if approximate == "tanh" else "gelu", x)
)
converts("masked_fill.Scalar masked_fill.Tensor")(lambda c, x, mask, fill: where(c, mask, fill, x))
converts("bitwise_not")(lambda c, x: c.apply("bitwise_xor", x, x.dtype == DType.bool or -1))
