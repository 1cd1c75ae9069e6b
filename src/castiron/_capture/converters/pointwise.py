"""Operators that work on one element at a time."""

import functools
from typing import Any

import torch

from castiron._capture.converters.registry import Context, converts, moves, widened
from castiron._capture.tensors import Unsupported, dtype_of, torch_dtype
from castiron._dtypes import FLOATS, DType
from castiron._graph.graph import Value
from castiron._graph.sizes import Symbolic

TRAINING = "it is in training mode: call eval() on the model before compiling or exporting it"

# Each Graph function, and the ATen overloads that mean it once operands have the result's dtype.
_PLAIN = {
    **{
        name: name
        for name in """abs neg sqrt rsqrt reciprocal exp erf tanh sigmoid silu relu hardswish
            hardsigmoid floor ceil maximum minimum""".split()
    },
    "mul": "mul.Tensor mul.Scalar",
    "div": "div.Tensor div.Scalar true_divide.Tensor",
    "floor_divide": "floor_divide floor_divide.Scalar",
    "remainder": "remainder.Tensor remainder.Scalar remainder.Scalar_Tensor",
    "fmod": "fmod.Tensor fmod.Scalar",
    "bitwise_and": "bitwise_and.Tensor bitwise_and.Scalar __and__.Tensor logical_and",
    "bitwise_or": "bitwise_or.Tensor bitwise_or.Scalar __or__.Tensor logical_or",
    "bitwise_xor": "bitwise_xor.Tensor bitwise_xor.Scalar __xor__.Tensor logical_xor",
}


def plain(function: str, c: Context, *operands: Any) -> Value:
    return c.apply(function, *(c.tensor(operand, c.dtype) for operand in operands))


def compare(function: str, c: Context, left: Value, right: Any) -> Value:
    def example(operand: Any) -> Any:
        if isinstance(operand, Value):
            return torch.empty((1,) * min(operand.rank, 1), dtype=torch_dtype(operand.dtype))
        return 1 if isinstance(operand, Symbolic) else operand

    common = dtype_of(torch.result_type(example(left), example(right)))
    return c.apply(function, *(c.cast(c.tensor(x, common), widened(common)) for x in (left, right)))


for _function, _names in _PLAIN.items():
    converts(_names)(functools.partial(plain, _function))
for _function in ("eq", "ne", "lt", "le", "gt", "ge"):
    moves(f"{_function}.Tensor {_function}.Scalar")(functools.partial(compare, _function))


@converts("div.Tensor_mode div.Scalar_mode")
def divide(c: Context, left: Value, right: Any, rounding_mode: str | None) -> Value:
    function = {None: "div", "floor": "floor_divide", "trunc": "trunc_divide"}[rounding_mode]
    return plain(function, c, left, right)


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


@converts("pow.Tensor_Scalar")
def power(c: Context, x: Value, exponent: Any) -> Value:
    x = c.cast(x, c.dtype)
    if exponent in (1, 2, 3):
        return functools.reduce(functools.partial(c.apply, "mul"), [x] * int(exponent))
    if c.dtype in FLOATS and exponent in (0.5, -0.5, -1):
        return c.apply({0.5: "sqrt", -0.5: "rsqrt", -1: "reciprocal"}[exponent], x)
    raise Unsupported(f"the exponent is {exponent}")


@moves("dropout feature_dropout alpha_dropout feature_alpha_dropout")
def dropout(c: Context, x: Value, probability: float, training: bool) -> Value:
    if training and probability:
        raise Unsupported(TRAINING)
    return x


def _scaled(c: Context, x: Any, alpha: Any) -> Any:
    return x if alpha == 1 else plain("mul", c, x, alpha)


converts("add.Tensor add.Scalar")(lambda c, a, b, alpha: plain("add", c, a, _scaled(c, b, alpha)))
converts("sub.Tensor sub.Scalar")(lambda c, a, b, alpha: plain("sub", c, a, _scaled(c, b, alpha)))
converts("rsub.Tensor rsub.Scalar")(lambda c, a, b, alpha: plain("sub", c, b, _scaled(c, a, alpha)))
converts("logical_not")(lambda c, x: c.apply("eq", x, 0))
converts("isnan")(lambda c, x: c.apply("ne", x, x))
converts("relu6")(lambda c, x: clamp(c, x, 0, 6))
converts("clamp_min clamp_min.Tensor")(lambda c, x, low: clamp(c, x, low, None))
converts("clamp_max clamp_max.Tensor")(lambda c, x, high: clamp(c, x, None, high))
converts("gelu")(
    lambda c, x, approximate: c.apply("gelu_tanh" if approximate == "tanh" else "gelu", x)
)
converts("masked_fill.Scalar masked_fill.Tensor")(lambda c, x, mask, fill: where(c, mask, fill, x))
converts("bitwise_not")(lambda c, x: c.apply("bitwise_xor", x, x.dtype == DType.bool or -1))
