"""Operators on quantised and low-precision numbers.

A quantised graph first says what it means: float layers between `Quantize` and `Dequantize`. A
pass then swaps each such layer for one that multiplies the integers themselves.
"""

import math
from dataclasses import replace

import numpy as np

from castiron._ir import ops
from castiron._ir.builder import Builder
from castiron._ir.graph import Graph, Node, Op, TensorType, Value
from castiron._ir.ops import has_few_lines, is_depthwise
from castiron._support.dtypes import FLOATS, DType

GROUP = 32  # neighbouring weights that share a scale
HALF_RUN = 4  # neighbouring products that may be summed in halves
HALF_SUMS = "half sums"  # in the name of a step that does so
MOST_IN_16_BITS = 128  # times 255
_FEWEST_WEIGHTS = 256  # fewer bytes are not worth keeping as integers
_MOST_PARTS = 128
_SHORTEST_PART = 8  # so that a part fills a vector
_LARGEST_INPUT = {DType.uint8: 255, DType.int16: 32768}


class Quantize(Op):
    """clamp(round(x * (1 / scale)) + zero_point, low, high), with ties to even and NaN as `low`.

    It takes x, the scale and the zero point, all float32. The last two broadcast.
    """

    is_elementwise = is_cheap = is_qdq = is_quantised = True

    dtype: DType
    low: int
    high: int


class Dequantize(Op):
    """(q - zero_point) * scale. It takes q, and the float32 scale and zero point."""

    is_elementwise = is_cheap = is_qdq = True
    folds = False  # quantised weights must stay integers
    dtype = DType.float32


class LowPrecision(Op, kw_only=True):
    """The base of layers that give scale * layer(x - zero_point, weight) + bias in float32.

    They take x, a constant weight, and a float32 bias and scale for each output. The pairs of
    types are uint8 and int8, int16 and int8 within -8..7, two bfloat16s, and float32 and float16.
    On a GPU, x may be float16.
    """

    is_quantised = True
    dtype = DType.float32

    zero_point: int = 0
    is_exact: bool = False  # whether a float32 x must keep every bit, and not just float16's
    sums_in_halves: bool = False  # whether a CPU may round x, and each run's sums, to 11 bits

    @property
    def name(self) -> str:
        return super().name.removeprefix("low_precision_")


class LowPrecisionConv(ops.Conv, LowPrecision):
    pass


class LowPrecisionLinear(ops.Linear, LowPrecision):
    pass


class BlockQuantisedLinear(ops.Linear):
    """Takes x, an int8 weight that fits `bits`, a bias, and bfloat16 scales [out, in / GROUP].

    Each group of x is scaled to fill `input_limit`, and rounded, so that the sums are of integers.
    """

    is_quantised = rounds_input = True

    bits: int

    @property
    def input_limit(self) -> int:
        return 127 if self.bits == 4 else 32767


class BlockQuantisedGather(ops.Gather):
    """Looks up rows of an 8-bit weight [rows, in]. It takes that, indices [n, 1] and the scales."""

    is_quantised = True

    def result(self, *inputs: TensorType) -> TensorType:
        return replace(super().result(*inputs[:2]), dtype=DType.float32)


class WeightOnlyLinear(ops.Linear):
    """Multiplies in float32 by weights that it dequantises, and then rounds to `rounding`.

    It takes x, an int8 weight, a bias, and scales and shifts [out, groups], where the groups divide
    a row evenly. int8 shifts are zero points; float32 ones are added after scaling.
    """

    is_qdq = True

    rounding: DType

    @property
    def is_quantisable(self) -> bool:
        return False


class Rotate(Op):
    """Cuts the last axis into equal parts, and multiplies the column of them by `matrix`.

    That spreads an outlier over many channels. A linear layer's weights must be rotated alike.
    """

    core_axes = 1

    parts: int  # a power of two

    @property
    def signs(self) -> list[int]:
        """Rudin and Shapiro's. Without them, a row's mean would all go to the first part."""
        return [(-1) ** (i & i >> 1).bit_count() for i in range(self.parts)]

    @property
    def matrix(self) -> np.ndarray:
        """Hadamard's, with `signs` on its columns. It lengthens a row by the root of `parts`."""
        places = range(self.parts)
        plain = [[(-1) ** (i & j).bit_count() for j in places] for i in places]
        return np.array(plain, np.float32) * np.array(self.signs, np.float32)


def rotation_for(channels: int) -> Rotate:
    parts = math.gcd(channels, _MOST_PARTS)
    while parts > 1 and channels < parts * _SHORTEST_PART:
        parts //= 2
    return Rotate(parts)


def by_16_bit_sums(weight: np.ndarray, words: int) -> np.ndarray:
    """[out, in, *taps] as [out, *taps, run, word, half, pair], with zeros to fill the last run.

    AVX2 multiplies bytes fastest if it may add a half's products, for all `words`, in 16 bits.
    """
    by_tap = np.moveaxis(weight, 1, -1)
    spare = [(0, 0)] * (weight.ndim - 1) + [(0, -weight.shape[1] % (4 * words))]
    return np.pad(by_tap, spare).reshape(*by_tap.shape[:-1], -1, words, 2, 2)


def fits_16_bits(weight: np.ndarray, words: int) -> bool:
    """Whether no unsigned bytes can make one of those sums overflow."""
    terms = by_16_bit_sums(weight, words).astype(np.int16)
    sides = (np.maximum(terms, 0), np.maximum(-terms, 0))
    pairs = (side[..., 0] + side[..., 1] for side in sides)
    return all(np.max(sum(np.moveaxis(pair, -2, 0))) <= MOST_IN_16_BITS for pair in pairs)


def affine_parameters(
    b: Builder, x: Value, axes: tuple[int, ...], low: int, high: int, least_scale: float
) -> tuple[Value, Value]:
    """The scale and zero point that spread zero and the values along `axes` over low..high."""
    least = b.apply("clamp_max", b.add(ops.Reduce("amin", axes), x), 0)
    most = b.apply("clamp_min", b.add(ops.Reduce("amax", axes), x), 0)
    scale = b.apply("div", b.apply("sub", most, least), high - low)
    scale = b.apply("clamp_min", scale, least_scale)
    zero = b.apply("sub", low, b.apply("round", b.apply("div", least, scale)))
    return scale, b.apply("clamp_max", zero, high)


def is_quantised(graph: Graph) -> bool:
    return any(node.op.is_quantised for node in graph.nodes)


def may_be_weights(value: Value) -> bool:
    """Whether it is constant bytes, which must not be widened before the passes have seen them."""
    is_bytes = value.dtype in (DType.int8, DType.uint8) and value.rank >= 2
    return is_bytes and value.data is not None and value.data.size >= _FEWEST_WEIGHTS


def widens_weights(node: Node) -> bool:
    is_widening = isinstance(node.op, ops.Cast) and node.op.dtype.itemsize > 1
    return is_widening and may_be_weights(node.inputs[0])


def fits_nibbles(weight: np.ndarray) -> bool:
    return bool(weight.min(initial=0) >= -8 and weight.max(initial=0) <= 7)


def in_low_precision(layer: Op, zero_point: int = 0, is_exact: bool = False) -> LowPrecision:
    if isinstance(layer, ops.Conv):
        return LowPrecisionConv(
            layer.window, layer.groups, zero_point=zero_point, is_exact=is_exact
        )
    return LowPrecisionLinear(zero_point=zero_point, is_exact=is_exact)


def has_low_precision_kernel(layer: Node, dtype: DType) -> bool:
    """Whether a convolution or linear layer can take an input of this type."""
    op, weight = layer.op, layer.inputs[1]
    if any(0 in value.shape for value in (*layer.inputs, layer.output)):
        return False
    if is_depthwise(op, weight):
        return dtype not in FLOATS and has_few_lines(weight)
    # Only integers may be multiplied by a zero weight: what lies beside a float may be a NaN.
    fills_words = weight.shape[1] * dtype.itemsize % 4 == 0
    return fills_words or (dtype not in FLOATS and getattr(op, "groups", 1) == 1)


def sums_fit(dtype: DType, weight: np.ndarray) -> bool:
    """Whether a kernel takes these integers, and no input can overflow its 32-bit sums."""
    lowest = -128 if dtype == DType.uint8 else -8
    if dtype not in _LARGEST_INPUT or not lowest <= weight.min() <= weight.max() < -lowest:
        return False
    sizes = np.abs(weight.reshape(len(weight), -1), dtype=np.int16).sum(axis=1, dtype=np.int64)
    return bool(sizes.max() * _LARGEST_INPUT[dtype] < 2**31)
