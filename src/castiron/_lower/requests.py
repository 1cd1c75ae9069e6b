"""What lowering asks of a back end: loop nests, and kernels with their epilogues."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

from castiron._ir import dynamic, ops
from castiron._ir.attention import Attention
from castiron._ir.experts import IndexedLinear
from castiron._ir.fft import FFT
from castiron._ir.graph import Value
from castiron._ir.int16 import Int16Layer
from castiron._ir.matrices import MatrixFunction
from castiron._ir.quantised import (
    BlockQuantisedLinear,
    LowPrecisionConv,
    LowPrecisionLinear,
    WeightOnlyLinear,
)
from castiron._ir.recurrent import Operands, Recurrent
from castiron._ir.sizes import Shape, Size, Symbol
from castiron._lower.loops import Expr, Store
from castiron._lower.memory import View


@dataclass(frozen=True)
class Nest:
    counts: dict[Symbol, Size]  # of each loop's index, in the order of the memory written
    stores: tuple[Store, ...]
    # In a scan or scatter: the loops, outermost first, whose iterations depend on earlier ones.
    serial: tuple[Symbol, ...] | None = None


@dataclass(frozen=True)
class Epilogue:
    """What a kernel stores: the `value` of an index and the kernel's accumulator there."""

    value: Callable[[Shape, Expr], Expr]
    destination: View  # a kernel that cannot write there chooses other memory

    def after(self, first: Callable[[Shape, Expr], Expr]) -> Epilogue:
        return replace(self, value=lambda index, x: self.value(index, first(index, x)))


@dataclass(frozen=True)
class Gemm:
    """Multiplies `x` along `axis` by `weight`, which is [outputs, inputs] and perhaps some ones."""

    x: Value
    axis: int
    weight: Value


@dataclass(frozen=True)
class BatchedGemm:
    left: Value
    right: Value


@dataclass(frozen=True)
class Convolution:
    op: ops.Conv
    x: Value
    weight: Value
    result: Value


@dataclass(frozen=True)
class LowPrecisionLayer:
    op: LowPrecisionConv | LowPrecisionLinear
    x: Value
    weight: Value
    bias: Value
    scale: Value
    result: Value


@dataclass(frozen=True)
class Int16Gemm:
    op: Int16Layer
    x: Value
    weight: Value
    scales: Value
    gains: Value


@dataclass(frozen=True)
class BlockQuantisedGemm:
    op: BlockQuantisedLinear
    x: Value
    weight: Value
    scales: Value


@dataclass(frozen=True)
class WeightOnlyGemm:
    op: WeightOnlyLinear
    x: Value
    weight: Value
    scales: Value
    shifts: Value


@dataclass(frozen=True)
class IndexedGemm:
    op: IndexedLinear
    x: Value
    stored: tuple[Value, ...]  # the weights, and any scales
    experts: View  # dense int32, all in range
    destination: View  # a kernel that cannot write there chooses other memory


@dataclass(frozen=True)
class FusedAttention:
    op: Attention
    operands: tuple[Value, ...]


@dataclass(frozen=True)
class Recurrence:
    op: Recurrent
    operands: Operands[Value]
    destination: View  # of its first result; a kernel that cannot write there chooses other memory


@dataclass(frozen=True)
class FourierTransform:
    op: FFT
    operands: tuple[Value, ...]
    destination: View  # a kernel that cannot write there chooses other memory


@dataclass(frozen=True)
class Sort:
    """Gives the places of the `count` smallest int64 keys in each dense row. Ties keep order."""

    keys: View
    count: Size


@dataclass(frozen=True)
class Select:
    """Nonzero or NMS, on dense operands. Gives how many places it keeps, and then those."""

    op: dynamic.Selection
    operands: tuple[View, ...]


@dataclass(frozen=True)
class Matrices:
    """A factorisation or a solve, from dense operands into a dense result."""

    op: MatrixFunction
    operands: tuple[View, ...]
    result: View


Request = (
    Gemm
    | BatchedGemm
    | Convolution
    | LowPrecisionLayer
    | Int16Gemm
    | BlockQuantisedGemm
    | WeightOnlyGemm
    | FusedAttention
)
