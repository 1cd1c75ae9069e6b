"""The operators of torchao's PT2E flow, and the references of the narrow operators."""

import importlib
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from castiron._frontends.torch.converters.registry import Context, axis_of, converts, moves
from castiron._ir import ops
from castiron._ir.graph import Value
from castiron._ir.quantised import (
    GROUP,
    BlockQuantisedGather,
    BlockQuantisedLinear,
    Dequantize,
    LowPrecisionConv,
    LowPrecisionLinear,
    Quantize,
    affine_parameters,
)
from castiron._ir.rotation import Rotate
from castiron._reference.interpreter import defines, evaluate
from castiron._reference.tensors import Unsupported, torch_dtype
from castiron._support.dtypes import DType

importlib.import_module("torch.ao.quantization.fx._decomposed")  # it registers the operators

_WIDENED_AT_ONCE = 1 << 22  # weights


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


defines(Dequantize)(
    lambda op, q, scale, zero: q.to(torch.float32, copy=True).sub_(zero).mul_(scale)
)


@defines(Quantize)
def _quantize(op: Quantize, x: Tensor, scale: Tensor, zero: Tensor) -> Tensor:
    whole = (x * scale.reciprocal()).round_().add_(zero).nan_to_num_(op.low)
    return whole.clamp_(op.low, op.high).to(torch_dtype(op.dtype))


@defines(Rotate)
def _rotate(op: Rotate, x: Tensor) -> Any:
    return (torch.from_numpy(op.matrix) @ x.unflatten(-1, (op.parts, -1))).flatten(-2)


@defines(LowPrecisionConv)
def _narrow_conv(
    op: LowPrecisionConv, x: Tensor, weight: Tensor, bias: Tensor, scale: Tensor
) -> Tensor:
    (sums,) = evaluate(ops.Conv(op.window, op.groups), [x.float() - op.zero_point, weight.float()])
    by_channel = (-1, *[1] * len(op.window.kernel))
    return sums * scale.reshape(by_channel) + bias.reshape(by_channel)


@defines(LowPrecisionLinear)
def _narrow_linear(op: Any, x: Tensor, weight: Tensor, bias: Tensor, scale: Tensor) -> Tensor:
    return _linear_in_parts(x.float() - op.zero_point, Tensor.float, weight) * scale + bias


def _linear_in_parts(x: Tensor, widen: Callable[..., Tensor], *narrow: Tensor) -> Tensor:
    """A large weight is never widened whole. `narrow` holds it, and whatever goes with its rows."""
    outputs, inputs = narrow[0].shape
    y, rows = x.new_empty(*x.shape[:-1], outputs), max(_WIDENED_AT_ONCE // inputs, 1)
    for first in range(0, outputs, rows):
        part = slice(first, first + rows)
        y[..., part] = F.linear(x, widen(*(each[part] for each in narrow)))
    return y


def _widened(weight: Tensor, scales: Tensor) -> Tensor:
    return weight * scales.float().repeat_interleave(GROUP, -1)[..., : weight.shape[-1]]


@defines(BlockQuantisedLinear)
def _grouped(
    op: BlockQuantisedLinear, x: Tensor, weight: Tensor, bias: Tensor, scales: Tensor
) -> Tensor:
    groups = F.pad(x, (0, -x.shape[-1] % GROUP)).unflatten(-1, (-1, GROUP))
    size = groups.abs().amax(-1, keepdim=True)
    limit = torch.tensor(float(op.input_limit))
    whole = (groups * torch.where(size > 2**-100, limit / size, 0)).round()
    x = (whole * (size * (1 / limit))).flatten(-2)[..., : x.shape[-1]]
    return _linear_in_parts(x, _widened, weight, scales) + bias


@defines(BlockQuantisedGather)
def _rows(op: BlockQuantisedGather, table: Tensor, indices: Tensor, scales: Tensor) -> Tensor:
    gather = ops.Gather(op.axes, op.wraps)
    return _widened(*(evaluate(gather, [part, indices])[0] for part in (table, scales)))
