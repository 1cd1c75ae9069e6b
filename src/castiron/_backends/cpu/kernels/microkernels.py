"""The GEMM microkernels: one record for each way to multiply a register tile."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from castiron._backends.cpu.kernels.amx_costs import on_amx
from castiron._backends.cpu.kernels.constants import LIMITS
from castiron._backends.cpu.targets import Feature, Target
from castiron._ir.attention import Bfloat16Attention
from castiron._ir.experts import BlockQuantisedIndexedLinear
from castiron._ir.graph import Graph
from castiron._ir.int16 import Int16Layer
from castiron._ir.quantised import BlockQuantisedLinear, LowPrecision, fits_16_bits
from castiron._support.dtypes import DType


@dataclass(frozen=True)
class Cost:
    """In cycles, for one word of depth."""

    product: float = 0.5  # to multiply and add one vector
    vector: float = 0  # to unpack one vector of weights
    row: float = 0  # to unpack one row's word
    latency: int = 4


@dataclass(frozen=True)
class Microkernel:
    name: str  # as profiles show it
    enumerator: str  # in microkernel.h
    input: DType
    weight_bits: int
    cost: Cost
    feature: Feature | None = None
    headroom: int = 0  # the words whose products it adds in 16 bits, which the weights must allow
    input_offset: int = 0  # what it takes from each input
    # The shapes that its tile can have.
    most_rows: int = 12
    most_vectors: int = LIMITS["MOST_VECTORS"]
    vector_registers: int = 1  # for each vector of weights
    spare_registers: int = 0
    unroll: int = 2  # words of depth in one turn of its loop
    side: int = 1  # the rows that one instruction takes, and the words of each
    vectors_together: int = 1  # of sums, that one instruction adds to

    @property
    def per_word(self) -> int:
        """Inputs in 32 bits."""
        return 4 // self.input.itemsize

    @property
    def weight_bytes(self) -> int:
        """For each word and output."""
        return self.per_word * self.weight_bits // 8

    def is_exact_for(self, weight: np.ndarray) -> bool:
        if -(-weight.shape[1] // self.per_word) % self.side:
            return False
        if self.headroom > 1 and weight.shape[1] % (self.headroom * self.per_word):
            return False
        return not self.headroom or fits_16_bits(weight, self.headroom)


FLOAT32 = Microkernel("float32", "FLOATS", DType.float32, 32, Cost(), unroll=4)
# For bytes that were widened beforehand.
SHORTS_BY_BYTES = Microkernel(
    "int16 by int8", "SHORTS_BY_BYTES", DType.int16, 8, Cost(0.7, 0.1, latency=1), spare_registers=1
)
BFLOAT16_SPEED = 1.9  # of a direct convolution by `vdpbf16ps` against float32, as measured

# For each type of input, the fastest comes first.
# fmt: off
LOW_PRECISION = (
    Microkernel("float16", "HALF_WEIGHTS", DType.float32, 16, Cost()),
    Microkernel("bfloat16 mmla", "BFLOAT_SQUARES", DType.bfloat16, 16, Cost(0.25, row=0.125),
                Feature.BF16_MMLA, most_rows=8, vector_registers=0, spare_registers=7, side=2),
    Microkernel("bfloat16", "BFLOATS", DType.bfloat16, 16, Cost(latency=6), Feature.BF16_DOT),
    Microkernel("bfloat16", "BFLOATS", DType.bfloat16, 16, Cost(1, 0.5, 0.5, 8),
                vector_registers=2, spare_registers=2),
    Microkernel("int8 mmla", "BYTE_SQUARES", DType.uint8, 8, Cost(0.25, row=0.125, latency=2),
                Feature.U8S8_MMLA, most_rows=8, vector_registers=0, spare_registers=7, side=2),
    Microkernel("int8", "BYTES", DType.uint8, 8, Cost(), Feature.U8S8_DOT),
    Microkernel("int8", "SIGNED_BYTES", DType.uint8, 8, Cost(row=0.5), Feature.S8S8_DOT,
                input_offset=128, spare_registers=2),
    Microkernel("int8", "SIGNED_BYTES", DType.uint8, 8, Cost(2, 0.5, 1), Feature.S8S8_WIDENING,
                input_offset=128, most_rows=5, spare_registers=4),
    Microkernel("int8 in fours", "BYTES_IN_FOURS", DType.uint8, 8, Cost(0.9, latency=1),
                headroom=2, vector_registers=2, spare_registers=3),
    Microkernel("int8 in pairs", "BYTES_IN_PAIRS", DType.uint8, 8, Cost(1, latency=1),
                headroom=1, spare_registers=1),
    Microkernel("widened int8", "BYTES", DType.uint8, 8, Cost(1.2, 0.8, 0.5, 1),
                vector_registers=2, spare_registers=2),
    Microkernel("int16 by int4", "NIBBLES", DType.int16, 4, Cost(0.65, 1.5, latency=1),
                spare_registers=1),
)
# fmt: on


def choose_microkernel(dtype: DType, weight: np.ndarray, target: Target) -> Microkernel:
    return next(x for x in _available(dtype, target) if x.is_exact_for(weight))


def needs_headroom(targets: Iterable[Target]) -> bool:
    """Whether any of them multiplies bytes fastest if it may add products in 16 bits."""
    return any(next(_available(DType.uint8, target)).headroom for target in targets)


def bfloat16_dots_gain(targets: Iterable[Target]) -> bool:
    """`vdpbf16ps` is as fast as an FMA on AMD's cores, but not on Intel's, which have AMX."""
    return all(x.has(Feature.BF16_DOT) and not x.has(Feature.TILES) for x in targets)


def without_idle_extensions(target: Target, graphs: Iterable[Graph]) -> Target:
    """A file should not ask for instructions that its code never uses."""
    nodes = [node for graph in graphs for node in graph.nodes]
    inputs = {node.inputs[0].dtype for node in nodes if isinstance(node.op, LowPrecision)}
    layers = [x.op.layer if isinstance(x.op, BlockQuantisedIndexedLinear) else x.op for x in nodes]
    inputs |= {DType.bfloat16 for op in layers if isinstance(op, Bfloat16Attention)}
    used = {x.feature for x in LOW_PRECISION if x.input in inputs}
    if any(isinstance(x, LowPrecision) and x.sums_in_halves for x in layers):
        used.add(Feature.F16_FMA)
    if BlockQuantisedLinear(4) in layers:
        used.add(Feature.S8S8_DOT)
    if any(isinstance(x, BlockQuantisedLinear) for x in layers):
        used.add(Feature.U8S8_MMLA)
    if DType.int16 in inputs or any(
        isinstance(x, Int16Layer | BlockQuantisedLinear) for x in layers
    ):
        used.add(Feature.U8S8_DOT)  # VNNI multiplies 16-bit integers too
    if any(isinstance(x.op, LowPrecision) and on_amx(x.op, x.inputs[:2], target) for x in nodes):
        used.add(Feature.TILES)
    return target.extended(x for x in target.extensions if x.feature in used)


def _available(dtype: DType, target: Target) -> Iterator[Microkernel]:
    kernels = (x for x in LOW_PRECISION if x.input == dtype)
    return (x for x in kernels if x.feature is None or target.has(x.feature))
