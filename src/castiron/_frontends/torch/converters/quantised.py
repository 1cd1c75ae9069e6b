"""The operators of torchao's PT2E flow."""

from typing import Any

from castiron._frontends.torch.converters.registry import Context, axis_of, converts, moves
from castiron._ir.graph import Value
from castiron._ir.quantised import Dequantize, Quantize, affine_parameters
from castiron._reference.tensors import Unsupported
from castiron._reference.torch_private import register_quantised_operators
from castiron._support.dtypes import DType

register_quantised_operators()


def _operators(names: str) -> str:
    return " ".join(f"quantized_decomposed::{name}" for name in names.split())


def _parameters(c: Context, *parameters: Any) -> list[Value]:
    """One for a whole tensor has no axes, so that it cannot add to the result's."""
    values = (c.tensor(0 if x is None else x, DType.float32) for x in parameters)
    return [c.reshape(x, ()) if set(x.shape) <= {1} else x for x in values]


def _along(c: Context, x: Value, axis: int, parameter: Value | None) -> Value | None:
    shape = (x.shape[axis], *[1] * (x.rank - axis_of(x, axis) - 1))
    return parameter and c.reshape(parameter, shape)


@converts(_operators("quantize_per_tensor quantize_per_tensor.tensor quantize_per_token"))
def quantize(c: Context, x: Value, scale: Any, zero: Any, low: int, high: int, _: Any) -> Value:
    if max(-low, high) >= 1 << 16:
        raise Unsupported("activations can have at most 16 bits")
    return c.add(Quantize(c.result.dtype, low, high), x, *_parameters(c, scale, zero))


@converts(_operators("quantize_per_channel"))
def quantize_channels(c: Context, x: Value, scale: Value, zero: Value, *rest: Any) -> Value:
    axis, low, high, dtype = rest
    return quantize(c, x, _along(c, x, axis, scale), _along(c, x, axis, zero), low, high, dtype)


@moves(_operators("dequantize_per_tensor dequantize_per_tensor.tensor dequantize_per_token"))
def dequantize(c: Context, q: Value, scale: Any, zero: Any, *_: Any, **__: Any) -> Value:
    return c.add(Dequantize(), q, *_parameters(c, scale, zero))


@moves(_operators("dequantize_per_channel"))
def dequantize_channels(c: Context, q: Value, scale: Any, zero: Any, *rest: Any, **_: Any) -> Value:
    return dequantize(c, q, _along(c, q, rest[0], scale), _along(c, q, rest[0], zero))


@converts(_operators("choose_qparams.tensor"))
def choose(c: Context, x: Value, low: int, high: int, least: float, _: Any) -> list[Value]:
    found = affine_parameters(c, x, tuple(range(x.rank)), low, high, least)
    return [c.reshape(parameter, (1,)) for parameter in found]
