"""Matrix products on integers, as the plain arithmetic that `keep_integer_weights` looks for."""

import torch
from torch import Tensor

from castiron._frontends.torch.converters.registry import Context, converts
from castiron._ir import ops
from castiron._ir.graph import Value
from castiron._reference.tensors import Unsupported, to_constant, to_tensor
from castiron._support.dtypes import DType


@converts("_int_mm")
def int_mm(c: Context, left: Value, right: Value) -> Value:
    return c.add(ops.Linear(), *(c.cast(x, DType.int32) for x in (left, c.transpose(right, 0, 1))))


@converts("_weight_int8pack_mm")
def int8_weights(c: Context, x: Value, weight: Value, scales: Value) -> Value:
    return c.apply("mul", c.add(ops.Linear(), x, c.cast(weight, c.dtype)), scales)


@converts("_weight_int4pack_mm_for_cpu")
def int4_weights(c: Context, x: Value, packed: Value, group: int, parameters: Value) -> Value:
    """`parameters` is [groups, outputs, 2]: a scale, and an offset."""
    if packed.data is None:
        raise Unsupported("its weights must be constants")
    whole = _unpacked(to_tensor(packed.data, packed.dtype))
    by_group = c.cast(to_constant(whole.unflatten(1, (-1, group))), c.dtype)
    scale, offset = (c.transpose(c.slice(parameters, 2, part, 1), 0, 1) for part in range(2))
    weight = c.apply("add", c.apply("mul", by_group, scale), offset)
    return c.add(ops.Linear(), x, c.reshape(weight, whole.shape))


def _unpacked(packed: Tensor) -> Tensor:
    """The layout depends on the CPU, so PyTorch packs each weight's place, a nibble at a time."""

    def nibbles(pairs: Tensor) -> Tensor:
        return torch.stack([pairs & 15, pairs >> 4]).flatten()

    count = 2 * packed.numel()
    places = torch.arange(count, dtype=torch.int32).view(len(packed), -1)
    sources = torch.zeros(count, dtype=torch.int32)
    for shift in range(0, count.bit_length(), 4):
        moved = torch.ops.aten._convert_weight_to_int4pack_for_cpu(places >> shift & 15, 1)
        sources |= nibbles(moved).int() << shift
    whole = torch.empty(count, dtype=torch.int8)
    whole[sources] = nibbles(packed).to(torch.int8) - 8
    return whole.view(places.shape)
