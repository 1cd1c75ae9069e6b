"""Which layers gain from AMX. The cycles are estimates for Sapphire Rapids, not measurements."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from castiron._backends.cpu.kernels.constants import LIMITS
from castiron._backends.cpu.targets import Feature, Target
from castiron._ir import ops
from castiron._ir.graph import Node, Op, Value
from castiron._ir.quantised import LowPrecision
from castiron._ir.sizes import Size, product, upper
from castiron._support.dtypes import DType

SIDE, BLOCK = 16, LIMITS["AMX_BLOCK"]

_PRODUCT_CYCLES = 24  # 16 at best, but one operand comes from L2
_STORE_CYCLES = 32  # for a tile of sums
_EPILOGUE_CYCLES = 8  # for a vector, with an activation
_TASK_CYCLES = 500  # to fill and drain the pipeline
_LEAST_GAIN = 1.3  # since the vector kernels' speed is known, and they can be line-buffered
_FEWEST_PIXELS = 8  # fewer only wait for their weights


@dataclass(frozen=True)
class Arithmetic:
    name: str  # as profiles show it
    enumerator: str  # in amx_operands.h
    per_word: int  # inputs in 32 bits
    parts: int
    products: int  # of tiles, for each chunk
    staging_cycles: float  # for one row of a chunk
    vector_cycles: float  # to multiply a word with a vector, without AMX


# By the input's type.
_ARITHMETIC = {
    DType.uint8: Arithmetic("int8", "AMX_BYTES", 4, 1, 1, 3, 0.5),
    DType.bfloat16: Arithmetic("bfloat16", "AMX_BFLOATS", 2, 1, 1, 3, 1),
    DType.float32: Arithmetic("split bfloat16", "AMX_SPLIT", 1, 2, 3, 8, 0.5),
}


@dataclass(frozen=True)
class Layer:
    """One group of a layer, on one slice of an image, in the terms of amx_operands.h."""

    arithmetic: Arithmetic
    words: int  # of a pixel
    outputs: int
    pixels: int
    columns: int = 0  # pixels in a line
    kernel: tuple[int, ...] = (1, 1, 1)
    stride: int = 1  # along y
    dilation: int = 1  # along y

    @property
    def run_words(self) -> int:
        return self.words * (1 if self.arithmetic.parts > 1 else self.kernel[2])

    @property
    def line_chunks(self) -> int:
        runs = self.words * self.kernel[2] // self.run_words
        return runs * -(-self.run_words // (SIDE * self.arithmetic.parts))

    @property
    def steps(self) -> int:
        return self.kernel[0] * self.kernel[1] * self.line_chunks

    @property
    def stages_weights(self) -> bool:
        return self.arithmetic.parts > 1 or self.run_words % SIDE > 0

    @property
    def halo(self) -> int:
        """The rows that a task stages below its own pixels."""
        return self._reach // self.stride * self.columns

    @property
    def row_chunks(self) -> int:
        """In all planes."""
        return self.kernel[0] * min(self.stride, self._reach + 1) * self.line_chunks

    @property
    def row_bytes(self) -> int:
        return 64 * self.arithmetic.parts * self.row_chunks

    @property
    def block_weight_bytes(self) -> int:
        return 64 * self.arithmetic.parts * self.steps * BLOCK

    def most_pixels(self, target: Target) -> int:
        """In a task. CPUs with AMX have twice the target's L2, so the input may fill that."""
        return max((target.l2_bytes // self.row_bytes - self.halo) // BLOCK, 1) * BLOCK

    def product_cycles(self, pixels: int, outputs: int) -> float:
        rows, columns = -(-pixels // SIDE), -(-outputs // SIDE)
        tile = self.steps * self.arithmetic.products * _PRODUCT_CYCLES + _STORE_CYCLES
        staging = self.stages_weights * self.steps * SIDE * self.arithmetic.staging_cycles / 2
        return columns * (max(rows * tile, pixels * _EPILOGUE_CYCLES) + staging)

    def gain(self, target: Target) -> float:
        """Over the direct kernel on vectors."""
        pixels, kind = min(self.pixels, self.most_pixels(target)), self.arithmetic
        staging = (pixels + self.halo) * self.row_chunks * kind.staging_cycles
        each = self.words * math.prod(self.kernel) * kind.vector_cycles + _EPILOGUE_CYCLES
        on_vectors = pixels * -(-self.outputs // SIDE) * each
        return on_vectors / (self.product_cycles(pixels, self.outputs) + staging + _TASK_CYCLES)

    @property
    def _reach(self) -> int:
        return (self.kernel[1] - 1) * self.dilation


def amx_speed(layer: Node, precision: str, target: Target) -> float:
    """What a float32 layer can count on in `precision`, against its direct kernel; 0 off AMX."""
    dtype = DType.bfloat16 if precision == "bfloat16" else DType.float32
    found = on_amx(layer.op, layer.inputs, target, dtype)
    return found.gain(target) / _LEAST_GAIN if found else 0


def on_amx(
    op: Op, inputs: Sequence[Value], target: Target, dtype: DType | None = None
) -> Layer | None:
    """A linear layer or convolution, if it gains with an input of `dtype`, or else of its own."""
    x, weight, *_ = inputs
    kind, is_exact = _ARITHMETIC.get(dtype or x.dtype), isinstance(op, LowPrecision) and op.is_exact
    if not (kind and target.has(Feature.TILES)) or is_exact or ops.is_depthwise(op, weight):
        return None
    outputs, channels = map(upper, weight.shape[:2])
    words, outputs = -(-channels // kind.per_word), outputs // getattr(op, "groups", 1)
    if isinstance(op, ops.Conv) and not op.is_pointwise:
        w = op.window
        sizes: tuple[Size, ...] = (1, *w.positions(x.shape[2:]))
        height, width = map(upper, sizes[-2:])
        along = (1, 1, *w.kernel)[-3:], (1, *w.stride)[-2], (1, *w.dilation)[-2]
        layer = Layer(kind, words, outputs, height * width, width, *along)
    else:
        axis = 1 if isinstance(op, ops.Conv) else x.rank - 1
        layer = Layer(kind, words, outputs, upper(product(ops.with_axis(x.shape, axis, 1))))
    gains = words and layer.pixels >= _FEWEST_PIXELS and layer.gain(target) >= _LEAST_GAIN
    return layer if gains else None
