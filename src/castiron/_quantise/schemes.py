"""How each scheme rewrites one layer."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor

from castiron._ir import ops
from castiron._ir.builder import Builder
from castiron._ir.experts import (
    BlockQuantisedIndexedLinear,
    IndexedLinear,
    LowPrecisionIndexedLinear,
)
from castiron._ir.graph import Node, Value, constant
from castiron._ir.ops import is_depthwise
from castiron._ir.quantised import (
    GROUP,
    BlockQuantisedGather,
    BlockQuantisedLinear,
    Dequantize,
    Quantize,
    Rotate,
    affine_parameters,
    has_low_precision_kernel,
    in_low_precision,
    rotation_for,
    sums_fit,
)
from castiron._ir.recurrent import Recurrent, add_recurrent
from castiron._ir.sizes import upper
from castiron._quantise import gptq, rounding
from castiron._quantise.half_sums import suits_half_sums
from castiron._reference.operators import evaluate
from castiron._reference.tensors import to_constant, to_tensor, torch_dtype
from castiron._support import spill
from castiron._support.dtypes import DType

BYTES = Quantize(DType.uint8, 0, 255)
SHORTS = Quantize(DType.int16, -32768, 32767)

_FEWEST_OUTPUTS = 2  # a layer with one is a weighted sum, such as decodes a box, and gains nothing
_SMALLEST_TABLE = 4096


def is_layer(node: Node) -> bool:
    """Whether it is a convolution, an embedding, or linear or recurrent, with known weights."""
    if isinstance(node.op, Recurrent | IndexedLinear):
        return node.inputs[1].dtype == DType.float32
    if node.op.is_quantisable:
        known = node.inputs[1:]
    elif isinstance(node.op, ops.Gather) and node.op.axes == (0,) and node.inputs[0].rank == 2:
        known = node.inputs[:1] if node.inputs[1].shape[1] == 1 else ()
    else:
        return False
    is_float = node.output.dtype == DType.float32 and 0 not in node.output.shape
    return is_float and bool(known) and all(x.data is not None and x.data.size for x in known)


def weight_of(layer: Node) -> Value:
    return layer.inputs[not isinstance(layer.op, ops.Gather)]


def simulate(b: Builder, op: Quantize, x: Value, scale: float, zero: int) -> Value:
    parameters = [constant(np.array(number, np.float32)) for number in (scale, zero)]
    return b.add(Dequantize(), b.add(op, x, *parameters), *parameters)


@dataclass(frozen=True)
class Calibrated:
    """A layer's input."""

    scale: float
    zero: int
    means: Tensor  # of each channel


class Schemes:
    """Remembers the weights that it has rounded, since layers and methods share them."""

    def __init__(
        self,
        needs_headroom: bool,
        stays_float: Callable[[Node, str], bool] = lambda *_: False,
        has_half_sums: bool = False,
    ) -> None:
        self._needs_headroom, self._stays_float = needs_headroom, stays_float
        self._has_half_sums = has_half_sums
        self._rounded: dict[Hashable, tuple[np.ndarray, tuple[Value, ...]]] = {}
        self._fitted: dict[Hashable, rounding.Rounded] = {}

    def fit(self, weight: Tensor, exact: Tensor, noisy: Tensor) -> rounding.Rounded:
        """From now on, this weight rounds to 4 bits as suits these inputs."""
        if (key := _contents(weight)) not in self._fitted:
            self._fitted[key] = gptq.by_group(weight, exact, noisy)
        return self._fitted[key]

    def once(
        self, weight: Value, method: Callable[..., tuple[Tensor, ...]], *options: Any
    ) -> tuple[Value, ...]:
        """What `method` makes of the weight. All who ask for the same get the same values."""
        data = weight.data
        assert data is not None
        key = (data.ctypes.data, data.shape, data.strides, method, options)
        if key not in self._rounded:  # keeping the array keeps its address from being reused
            rounded = method(_tensor(weight), *options)
            self._rounded[key] = data, tuple(map(to_constant, rounded))
        return self._rounded[key][1]

    def suits(self, scheme: str, layer: Node) -> bool:
        op, weight = layer.op, weight_of(layer)
        if not torch.isfinite(torch.stack(_tensor(weight).aminmax())).all():
            return False
        if isinstance(op, Recurrent):
            return scheme == "w8" or (scheme == "float16" and self._fits(scheme, weight))
        if isinstance(op, IndexedLinear):
            return scheme in ("w8", "w4") or self._fits(scheme, weight)
        if isinstance(op, ops.Gather):
            is_large = upper(weight.shape[0] * weight.shape[1]) >= _SMALLEST_TABLE
            if scheme in ("w8", "w4"):  # a shorter row is padded to a whole group
                return is_large and upper(weight.shape[1]) >= GROUP // 2
            return is_large and self._fits(scheme, weight)
        if upper(weight.shape[0]) < _FEWEST_OUTPUTS:
            return False
        if scheme in ("int8-dynamic", "w8", "w4"):
            return isinstance(op, ops.Linear)
        if scheme in ("int8", "16a4w"):
            dtype, limit = (DType.uint8, 127) if scheme == "int8" else (DType.int16, 7)
            whole = _tensor(self._by_channel(layer, limit)[0]).numpy()
            return has_low_precision_kernel(layer, dtype) and sums_fit(dtype, whole)
        if self._stays_float(layer, scheme):
            return False
        dtype = DType.bfloat16 if scheme == "bfloat16" else DType.float32
        return has_low_precision_kernel(layer, dtype) and self._fits(scheme, weight)

    def static(self, b: Builder, layer: Node, op: Quantize, seen: Calibrated) -> Value:
        x, weight = layer.inputs[:2]
        whole, scales = self._by_channel(layer, 127 if op is BYTES else 7)
        # Rounding shifts each output by the mean input times the weights' errors.
        errors = _tensor(weight) - _tensor(whole) * _tensor(scales)
        by_input = errors.reshape(*errors.shape[:2], -1).sum(-1)
        by_input = by_input.reshape(getattr(layer.op, "groups", 1), -1, by_input.shape[1])
        shift = (by_input @ seen.means.reshape(len(by_input), -1, 1)).flatten()
        bias = to_constant(_tensor(bias_of(layer)) + shift)
        x = simulate(b, op, x, seen.scale, seen.zero)
        return b.add(layer.op, x, _dequantised(b, whole, scales), bias)

    def dynamic(self, b: Builder, layer: Node) -> Value:
        x, weight = layer.inputs[:2]
        if (rotation := rotation_for(upper(weight.shape[1]))).parts > 1:
            x = b.add(rotation, x)
        parameters = affine_parameters(b, x, (x.rank - 1,), BYTES.low, BYTES.high, 1e-30)
        x = b.add(Dequantize(), b.add(BYTES, x, *parameters), *parameters)
        rounded = self.once(weight, _rotated, rotation, self._needs_headroom)
        return b.add(layer.op, x, _dequantised(b, *rounded), bias_of(layer))

    def grouped(self, b: Builder, layer: Node, bits: int) -> Value:
        whole, scales = self.once(weight_of(layer), self._by_group, bits)
        if isinstance(op := layer.op, ops.Gather):
            return b.add(BlockQuantisedGather(op.axes, op.wraps), whole, layer.inputs[1], scales)
        return b.add(BlockQuantisedLinear(bits), layer.inputs[0], whole, bias_of(layer), scales)

    def halved(self, b: Builder, layer: Node, dtype: DType, is_exact: bool = False) -> Value:
        (weight,) = self.once(weight_of(layer), _cast, dtype)
        if isinstance(layer.op, ops.Gather):
            return b.cast(b.add(layer.op, weight, layer.inputs[1]), DType.float32)
        x = b.cast(layer.inputs[0], dtype) if dtype == DType.bfloat16 else layer.inputs[0]
        ones = constant(np.broadcast_to(np.float32(1), (upper(weight.shape[0]),)))
        may_round = self._has_half_sums and dtype == DType.float16 and not is_exact
        in_halves = may_round and suits_half_sums(layer)
        op = replace(in_low_precision(layer.op, is_exact=is_exact), sums_in_halves=in_halves)
        return b.add(op, x, weight, bias_of(layer), ones)

    def recurrent(self, b: Builder, op: Recurrent, layer: Node, scheme: str) -> tuple[Value, ...]:
        x = op.operands(layer.inputs)
        if scheme == "float16":
            x = replace(x, weight=self.once(x.weight, _cast, DType.float16)[0])
        else:
            whole, scale = self.once(x.weight, _by_row)
            x = replace(x, weight=whole, scale=scale)
        return add_recurrent(b, op.kind, op.reverse, x)

    def indexed(self, b: Builder, op: IndexedLinear, layer: Node, scheme: str) -> Value:
        x, weights, experts = layer.inputs
        if scheme in ("w8", "w4"):
            bits = 4 if scheme == "w4" else 8
            whole, scales = self.once(weights, _by_expert, bits)
            return b.add(BlockQuantisedIndexedLinear(op.wraps, bits), x, whole, experts, scales)
        (halves,) = self.once(weights, _cast, DType[scheme])
        return b.add(LowPrecisionIndexedLinear(op.wraps), x, halves, experts)

    def _fits(self, scheme: str, weight: Value) -> bool:
        largest = {"bfloat16": 3e38, "float16": 65504}.get(scheme, -1)
        return all(abs(float(end)) <= largest for end in _tensor(weight).aminmax())

    def _by_group(self, weight: Tensor, bits: int) -> rounding.Rounded:
        fitted = self._fitted.get(_contents(weight)) if bits == 4 and self._fitted else None
        return fitted or rounding.by_group(weight, bits)

    def _by_channel(self, layer: Node, limit: int) -> tuple[Value, Value]:
        weight = layer.inputs[1]
        if limit == 127 and self._needs_headroom and not is_depthwise(layer.op, weight):
            whole, scales = self.once(weight, rounding.by_channel_with_headroom)
        else:
            whole, scales = self.once(weight, rounding.by_channel, limit)
        return whole, to_constant(_tensor(scales).reshape(-1, *[1] * (weight.rank - 1)))


def _contents(weight: Tensor) -> Hashable:
    """The passes may give each graph its own copy of a weight."""
    return weight.shape, xxhash.xxh3_128_digest(weight.contiguous().numpy().data)


def _rotated(weight: Tensor, rotation: Rotate, needs_headroom: bool) -> rounding.Rounded:
    (weight,) = evaluate(rotation, [weight / rotation.parts])
    if needs_headroom:
        # Room for one word is 2 dB finer and a fifth slower. Layers that widen go without.
        outputs, inputs = weight.shape
        whole, scales = rounding.by_channel_with_headroom(weight, 2 if outputs > inputs else 1)
    else:
        whole, scales = rounding.by_channel(weight, 127)
    return whole, scales[:, None]


def _by_row(weight: Tensor) -> rounding.Rounded:
    whole, scales = rounding.by_channel(weight.flatten(0, 1), 127)
    return whole.reshape(weight.shape), scales.reshape(*weight.shape[:2], 1)


def _by_expert(weights: Tensor, bits: int) -> rounding.Rounded:
    rounded = (rounding.by_group(weight.contiguous(), bits) for weight in weights)
    whole, scales = map(torch.stack, zip(*rounded, strict=True))
    return whole, scales


def _cast(weight: Tensor, dtype: DType) -> tuple[Tensor]:
    return (weight.to(torch_dtype(dtype), memory_format=torch.contiguous_format),)


def _tensor(value: Value) -> Tensor:
    spill.release()  # or the weights read so far would stay in memory beside their rounded copies
    assert value.data is not None
    return to_tensor(value.data, value.dtype)


def bias_of(layer: Node) -> Value:
    zeros = np.broadcast_to(np.float32(0), (upper(layer.inputs[1].shape[0]),))
    return layer.inputs[2] if layer.inputs[2:] else constant(zeros)


def _dequantised(b: Builder, whole: Value, scales: Value) -> Value:
    return b.add(Dequantize(), whole, scales, constant(np.array(0, np.float32)))
