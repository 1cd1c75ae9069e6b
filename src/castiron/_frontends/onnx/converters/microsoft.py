"""The operators that ONNX Runtime's optimiser and quantiser put in a file, as what they fused."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from castiron._frontends.onnx.context import Context
from castiron._frontends.onnx.converters.attention import projected_attention
from castiron._frontends.onnx.converters.matmul import gemm, linear, matmul, transposed
from castiron._frontends.onnx.converters.pointwise import scaled
from castiron._frontends.onnx.converters.quantised import (
    dynamic_quantize,
    quantize,
    real,
    real_bias,
)
from castiron._frontends.onnx.converters.reductions import layer_normalization, rms_normalization
from castiron._frontends.onnx.converters.registry import CONVERTERS, F, converts, flat, with_absent
from castiron._frontends.onnx.converters.windows import conv
from castiron._frontends.torch.converters.indexing import pick
from castiron._ir import ops
from castiron._ir.graph import Value, constant
from castiron._ir.quantised import Dequantize
from castiron._reference.tensors import Unsupported
from castiron._support.dtypes import DType


def contrib(names: str) -> Callable[[F], F]:
    return converts(" ".join(f"com.microsoft.{name}" for name in names.split()))


def _standard(name: str, c: Context, *operands: Any, **attributes: Any) -> Any:
    return CONVERTERS["", name].convert(c, *operands, **attributes)


def _sum(c: Context, *terms: Value | None) -> Value:
    return c.combine("add", filter(None, terms))


def _activated(c: Context, x: Value, name: str, parameters: Sequence[float]) -> Value:
    counts = {"Relu": 0, "Sigmoid": 0, "Tanh": 0, "LeakyRelu": 1, "HardSigmoid": 2, "Clip": 2}
    if name and name not in counts:
        raise Unsupported(f"its activation {name} is not supported")
    return _standard(name, c, x, *parameters[: counts[name]]) if name else x


contrib("BiasGelu")(lambda c, x, bias: c.apply("gelu", _sum(c, x, bias)))
contrib("FastGelu")(lambda c, x, bias=None: c.apply("gelu_tanh", _sum(c, x, bias)))
contrib("QuickGelu")(
    lambda c, x, alpha=1.702: c.apply("mul", x, c.apply("sigmoid", scaled(c, x, alpha)))
)


@contrib("FusedConv")
def fused_conv(
    c: Context,
    x: Value,
    weight: Value,
    bias: Value | None = None,
    residual: Value | None = None,
    *,
    activation: str = "",
    activation_params: Sequence[float] = (),
    **attributes: Any,
) -> Value:
    y = _sum(c, conv(c, x, weight, bias, **attributes), residual)
    return _activated(c, y, activation, activation_params)


@contrib("FusedGemm")
def fused_gemm(
    c: Context,
    *operands: Value,
    activation: str = "",
    activation_alpha: float = 0.01,
    activation_beta: float = 0.5,
    **attributes: Any,
) -> Value:
    y = gemm(c, *operands, **attributes)
    return _activated(c, y, activation, (activation_alpha, activation_beta))


@contrib("FusedMatMul TransposeMatMul")
def fused_matmul(
    c: Context,
    left: Value,
    right: Value,
    alpha: float = 1,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Value:
    def turned(x: Value, rows_first: int, is_transposed: int) -> Value:
        x = c.permute(x, (*range(1, x.rank - 1), 0, x.rank - 1)) if rows_first else x
        return transposed(c, x) if is_transposed and x.rank > 1 else x

    y = matmul(c, turned(left, transBatchA, transA), turned(right, transBatchB, transB))
    return scaled(c, y, alpha)


@contrib("SkipLayerNormalization")
def skip_layer_normalization(
    c: Context,
    x: Value,
    skip: Value,
    scale: Value,
    shift: Value | None = None,
    bias: Value | None = None,
    epsilon: float = 1e-12,
) -> list[Value | None]:
    total = _sum(c, x, bias, skip)
    return [layer_normalization(c, total, scale, shift, epsilon=epsilon), None, None, total]


@contrib("SkipSimplifiedLayerNormalization")
def skip_rms_normalization(
    c: Context,
    x: Value,
    skip: Value,
    scale: Value,
    bias: Value | None = None,
    epsilon: float = 1e-12,
) -> list[Value | None]:
    total = _sum(c, x, bias, skip)
    return [rms_normalization(c, total, scale, epsilon=epsilon), None, None, total]


@contrib("EmbedLayerNormalization")
def embed_layer_normalization(
    c: Context, *operands: Any, epsilon: float = 1e-12, mask_index_type: int = 1
) -> list[Value]:
    tokens, kinds, by_token, by_place, by_kind, scale, shift, mask, places = with_absent(
        operands, 9
    )
    lookups = (
        (by_token, tokens),
        (by_place, places or c.counting(tokens.shape[1])),
        (by_kind, kinds),
    )
    total = _sum(c, *(pick(c, table, 0, rows) for table, rows in lookups if table))
    ones = mask or c.expand(c.scalar(0, DType.int32), tokens.shape)
    lengths = flat(c, c.add(ops.Reduce("sum", (1,)), ones))
    return [layer_normalization(c, total, scale, shift, epsilon=epsilon), lengths, total]


# Quantised.


@contrib("MatMulIntegerToFloat")
def matmul_integer_to_float(c: Context, *operands: Any) -> Value:
    a, b, a_scale, b_scale, a_zero, b_zero, bias = with_absent(operands, 7)
    return _sum(c, matmul(c, real(c, a, a_scale, a_zero, -2), real(c, b, b_scale, b_zero)), bias)


@contrib("DynamicQuantizeMatMul")
def dynamic_quantize_matmul(
    c: Context, x: Value, b: Value, b_scale: Value, b_zero: Any = None, bias: Any = None
) -> Value:
    a, a_scale, a_zero = dynamic_quantize(c, x)
    return matmul_integer_to_float(c, a, b, a_scale, b_scale, a_zero, b_zero, bias)


@contrib("QAttention")
def quantised_attention(c: Context, *operands: Any, **attributes: Any) -> Value:
    x, weight, bias, scale, weight_scale, mask, zero, weight_zero, past = with_absent(operands, 9)
    x, weight = real(c, x, scale, zero), real(c, weight, weight_scale, weight_zero)
    return projected_attention(c, x, weight, bias, mask, past, **attributes)


@contrib("QGemm")
def quantised_gemm(c: Context, *operands: Any, alpha: float = 1, **attributes: Any) -> Any:
    a, a_scale, a_zero, b, b_scale, b_zero, bias, scale, zero = with_absent(operands, 9)
    weight = real(c, b, b_scale, b_zero, 0 if attributes.get("transB") else 1)
    x, bias = real(c, a, a_scale, a_zero), real_bias(c, bias, a_scale, b_scale)
    y = scaled(c, gemm(c, x, weight, bias, **attributes), alpha)
    return quantize(c, y, scale, zero) if scale else y


@contrib("MatMulNBits")
def matmul_n_bits(
    c: Context,
    *operands: Any,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,
) -> Value:
    """Its input stays in float32, whatever `accuracy_level` allows."""
    x, packed, scales, zeros, order, bias = with_absent(operands, 6)
    if order or bits not in (2, 4, 8) or any(v and v.data is None for v in (packed, scales, zeros)):
        raise Unsupported("it needs constant weights of 2, 4 or 8 bits, with no g_idx")

    def unpacked(array: np.ndarray) -> np.ndarray:
        fields = array.reshape(N, -1, 1) >> np.arange(0, 8, bits, dtype=np.uint8)
        return np.reshape(fields & np.uint8(2**bits - 1), (N, -1))

    step = scales.data.reshape(N, -1, 1)
    offset = np.full((N, step.shape[1]), 2 ** (bits - 1)) if zeros is None else zeros.data
    offset = unpacked(offset) if offset.dtype == np.uint8 else offset.reshape(N, -1)
    middle = np.float32(2 ** (bits - 1))  # the kernels take signed weights
    whole = (unpacked(packed.data) - middle).astype(np.int8).reshape(N, -1, block_size)
    offset = offset[:, : step.shape[1], None].astype(np.float32) - middle
    blocks = c.add(Dequantize(), *map(constant, (whole, step, offset)))
    weight = c.slice(c.reshape(blocks, (N, whole[0].size)), 1, 0, K)
    return _sum(c, linear(c, x, weight), bias)


def _between_roundings(name: str, count: int, c: Context, *operands: Any, **attributes: Any) -> Any:
    """Each of `count` inputs comes with its scale and zero point, and then come the result's."""
    *inputs, scale, zero = with_absent(operands, 3 * count + 2)
    reals = [real(c, *inputs[first : first + 3]) for first in range(0, len(inputs), 3)]
    is_channels_last, rank = attributes.pop("channels_last", 0), reals[0].rank
    if is_channels_last:
        reals = [c.permute(reals[0], (0, rank - 1, *range(1, rank - 1)))]
    c.version = attributes.pop("opset", c.version)
    y = _standard(name, c, *reals, **attributes)
    y = c.permute(y, (0, *range(2, rank), 1)) if is_channels_last else y
    return quantize(c, y, scale, zero or c.scalar(0, inputs[0].dtype))


for _name in ("Sigmoid", "LeakyRelu", "GlobalAveragePool", "AveragePool", "Softmax"):
    contrib(f"QLinear{_name}")(functools.partial(_between_roundings, _name, 1))
for _name in ("Add", "Mul"):
    contrib(f"QLinear{_name}")(functools.partial(_between_roundings, _name, 2))


@contrib("QLinearConcat")
def quantised_concat(c: Context, scale: Value, zero: Value, *pieces: Value, axis: int) -> Any:
    return _between_roundings("Concat", len(pieces) // 3, c, *pieces, scale, zero, axis=axis)


@contrib("QLinearWhere")
def quantised_where(c: Context, test: Value, *operands: Any) -> Any:
    y = c.apply("where", test, real(c, *operands[:3]), real(c, *operands[3:6]))
    return quantize(c, y, *operands[6:])
