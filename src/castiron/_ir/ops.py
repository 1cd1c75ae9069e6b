"""The Graph's operators, each with its shape rule.

Axes are never negative. Operands have one dtype unless an operator says otherwise: capture makes
every promotion an explicit `Cast`. Images are [batch, channel, *space] as in PyTorch, whatever
their layout in memory turns out to be.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from castiron._ir.graph import Op, TensorType
from castiron._ir.sizes import Shape, Size
from castiron._support.dtypes import DType

PREDICATES = frozenset({"eq", "ne", "lt", "le", "gt", "ge"})
# Any function that is in neither of these takes floats only.
ANY_DTYPE_FUNCTIONS = PREDICATES | frozenset(
    """where add sub mul neg abs pow relu maximum minimum clamp_min clamp_max floor_divide remainder
    fmod""".split()
)
INTEGER_FUNCTIONS = frozenset(
    """bitwise_and bitwise_or bitwise_xor bitwise_left_shift bitwise_right_shift gcd
    trunc_divide""".split()
)


def broadcast(*shapes: Shape) -> Shape:
    rank = max(map(len, shapes))
    columns = zip(*((1,) * (rank - len(shape)) + shape for shape in shapes), strict=True)
    return tuple(next((size for size in column if size != 1), 1) for column in columns)


def with_axis(sizes: Sequence[Size], axis: int, size: Size) -> Shape:
    return (*sizes[:axis], size, *sizes[axis + 1 :])


@dataclass(frozen=True)
class SameType(Op):
    """The base of operators whose result is like their first input."""

    def result(self, *inputs: TensorType) -> TensorType:
        return inputs[0]


# One element at a time.


@dataclass(frozen=True)
class Pointwise(Op):
    """Applies `function`, named as in torch, to broadcast operands. `where` leads with a bool."""

    function: str = field(repr=False)

    @property
    def name(self) -> str:
        return self.function

    def result(self, *inputs: TensorType) -> TensorType:
        dtype = DType.bool if self.function in PREDICATES else inputs[-1].dtype
        return TensorType(dtype, broadcast(*(operand.shape for operand in inputs)))


@dataclass(frozen=True)
class Cast(Op):
    dtype: DType

    def result(self, *inputs: TensorType) -> TensorType:
        return TensorType(self.dtype, inputs[0].shape)


@dataclass(frozen=True)
class Bitcast(Op):
    """The same bits as another dtype of the same size."""

    dtype: DType

    def result(self, *inputs: TensorType) -> TensorType:
        return TensorType(self.dtype, inputs[0].shape)


@dataclass(frozen=True)
class Arange(Op):
    """The integers `start + i * step`. It is also how a size becomes a tensor."""

    start: Size
    length: Size
    step: Size

    def result(self, *inputs: TensorType) -> TensorType:
        return TensorType(DType.int64, (self.length,))


# The same elements in other places.


@dataclass(frozen=True)
class ViewOp(Op):
    """The base of operators that strides can usually stand for."""


@dataclass(frozen=True)
class Reshape(ViewOp):
    shape: Shape

    def result(self, *inputs: TensorType) -> TensorType:
        return replace(inputs[0], shape=self.shape)


@dataclass(frozen=True)
class Expand(ViewOp):
    """Repeats axes of size 1. The rank stays."""

    shape: Shape

    def result(self, *inputs: TensorType) -> TensorType:
        return replace(inputs[0], shape=self.shape)


@dataclass(frozen=True)
class Permute(ViewOp):
    order: tuple[int, ...]

    def result(self, *inputs: TensorType) -> TensorType:
        return replace(inputs[0], shape=tuple(inputs[0].shape[axis] for axis in self.order))


@dataclass(frozen=True)
class Slice(ViewOp):
    """Elements `start + i * step` along `axis`, all in range. The step may be negative."""

    axis: int
    start: Size
    length: Size
    step: int = 1

    def result(self, *inputs: TensorType) -> TensorType:
        return replace(inputs[0], shape=with_axis(inputs[0].shape, self.axis, self.length))


@dataclass(frozen=True)
class AsStrided(Op):
    """The elements `start + dot(index, strides)` of a vector, all in range. They may repeat."""

    start: Size
    shape: Shape
    strides: Shape

    def result(self, *inputs: TensorType) -> TensorType:
        return replace(inputs[0], shape=self.shape)


@dataclass(frozen=True)
class Concat(Op):
    axis: int

    def result(self, *inputs: TensorType) -> TensorType:
        length = sum(piece.shape[self.axis] for piece in inputs)
        return replace(inputs[0], shape=with_axis(inputs[0].shape, self.axis, length))


@dataclass(frozen=True)
class SliceScatter(SameType):
    """The first input, with the second in the places `start + i * step` along `axis`."""

    axis: int
    start: Size
    step: int


@dataclass(frozen=True)
class Pad(Op):
    """Pads every axis; a negative amount crops."""

    before: Shape
    after: Shape
    mode: Literal["constant", "reflect", "replicate", "circular"]
    fill: float = 0

    def result(self, *inputs: TensorType) -> TensorType:
        sides = zip(self.before, inputs[0].shape, self.after, strict=True)
        return replace(inputs[0], shape=tuple(a + size + b for a, size, b in sides))


@dataclass(frozen=True)
class Indexing(Op):
    """The base of operators that index `axes` of their first input, by int64 tensors of its rank.

    The index tensors broadcast with each other and with the remaining axes. An index out of range
    is a fault; a negative one counts from the end if `wraps`.
    """

    axes: tuple[int, ...]
    wraps: bool


@dataclass(frozen=True)
class Gather(Indexing):
    """Takes the source, and the indices."""

    def result(self, *inputs: TensorType) -> TensorType:
        source, *indices = inputs
        kept = tuple(1 if axis in self.axes else size for axis, size in enumerate(source.shape))
        return replace(source, shape=broadcast(kept, *(index.shape for index in indices)))


@dataclass(frozen=True)
class Scatter(Indexing):
    """Takes a base, updates and indices, and puts each update where a gather would have read it.

    Updates that meet are taken in row-major order: each replaces the element, or is combined with
    it. Along an axis that is not indexed, the updates may be fewer than the base's elements.
    """

    combine: Literal["add", "mul", "maximum", "minimum"] | None = None

    def result(self, *inputs: TensorType) -> TensorType:
        return inputs[0]


# Reductions and normalisation.


@dataclass(frozen=True)
class Scan(SameType):
    """Each element combined with all that come before it along `axis`."""

    function: Literal["add", "mul", "maximum", "minimum", "logaddexp"]
    axis: int


@dataclass(frozen=True)
class Argsort(Op):
    """The places of the first `count` elements in a stable sort, in which NaN is the greatest."""

    axis: int
    count: Size
    descending: bool

    def result(self, *inputs: TensorType) -> TensorType:
        return TensorType(DType.int64, with_axis(inputs[0].shape, self.axis, self.count))


@dataclass(frozen=True)
class Reduce(Op):
    """Reduced axes stay, with size 1. `argmax` and `argmin` take one axis."""

    kind: Literal["sum", "mean", "prod", "amax", "amin", "argmax", "argmin"] = field(repr=False)
    axes: tuple[int, ...]

    @property
    def name(self) -> str:
        return self.kind

    def result(self, *inputs: TensorType) -> TensorType:
        shape = tuple(1 if axis in self.axes else size for axis, size in enumerate(inputs[0].shape))
        return TensorType(DType.int64 if self.kind.startswith("arg") else inputs[0].dtype, shape)


@dataclass(frozen=True)
class Variance(Reduce):
    """The sum of squared deviations from the mean over `count - correction`, or its root."""

    kind: Literal["var", "std"] = field(repr=False)  # type: ignore[assignment]
    correction: float


@dataclass(frozen=True)
class Softmax(SameType):
    axis: int
    log: bool = False


@dataclass(frozen=True)
class BatchNorm(SameType):
    """Takes x, mean, variance, weight and bias."""

    epsilon: float


@dataclass(frozen=True)
class GroupNorm(SameType):
    """Takes x, weight and bias."""

    groups: int
    epsilon: float


@dataclass(frozen=True)
class LayerNorm(SameType):
    """Takes x, weight and bias, and normalises as many trailing axes as the weight has."""

    epsilon: float


# Windows over space.


@dataclass(frozen=True)
class Window:
    """How a kernel slides over each spatial axis. `before` and `after` pad, or crop if negative."""

    kernel: tuple[int, ...]
    stride: tuple[int, ...]
    dilation: tuple[int, ...]
    before: Shape
    after: Shape

    def span(self, axis: int) -> int:
        return self.dilation[axis] * (self.kernel[axis] - 1) + 1

    def positions(self, space: Shape) -> Shape:
        return tuple(
            (self.before[axis] + size + self.after[axis] - self.span(axis)) // self.stride[axis] + 1
            for axis, size in enumerate(space)
        )


@dataclass(frozen=True)
class Conv(Op):
    """Takes x, a weight [out, in / groups, *kernel] and perhaps a bias."""

    window: Window
    groups: int

    @property
    def is_pointwise(self) -> bool:
        """Whether it is a linear layer over the channels."""
        w = self.window
        return set(w.kernel + w.stride) == {1} and not any(w.before + w.after) and self.groups == 1

    def result(self, *inputs: TensorType) -> TensorType:
        x, weight = inputs[:2]
        return replace(x, shape=(x.shape[0], weight.shape[0], *self.window.positions(x.shape[2:])))


@dataclass(frozen=True)
class ConvTranspose(Op):
    """Takes x, a weight [in, out / groups, *kernel] and perhaps a bias. The padding crops."""

    window: Window
    groups: int

    def result(self, *inputs: TensorType) -> TensorType:
        x, weight = inputs[:2]
        w = self.window
        space = (
            (size - 1) * w.stride[axis] + w.span(axis) - w.before[axis] - w.after[axis]
            for axis, size in enumerate(x.shape[2:])
        )
        return replace(x, shape=(x.shape[0], weight.shape[1] * self.groups, *space))


@dataclass(frozen=True)
class Pool(Op):
    window: Window

    def result(self, *inputs: TensorType) -> TensorType:
        (x,) = inputs
        return replace(x, shape=(*x.shape[:2], *self.window.positions(x.shape[2:])))


@dataclass(frozen=True)
class MaxPool(Pool):
    """Padding counts as minus infinity."""


@dataclass(frozen=True)
class ArgmaxPool(Pool):
    """The row-major place in space of each window's first maximum, or of its last NaN."""

    def result(self, *inputs: TensorType) -> TensorType:
        return replace(super().result(*inputs), dtype=DType.int64)


@dataclass(frozen=True)
class AvgPool(Pool):
    """Divides by `divisor` or else by the cells within `counted` of the image on each axis."""

    counted: Shape
    divisor: int | None


@dataclass(frozen=True)
class Resample(Op):
    """The base of operators that give an image the spatial sizes `space`."""

    space: Shape

    def result(self, *inputs: TensorType) -> TensorType:
        return replace(inputs[0], shape=(*inputs[0].shape[:2], *self.space))


@dataclass(frozen=True)
class AdaptiveAvgPool(Resample):
    pass


@dataclass(frozen=True)
class AdaptiveMaxPool(Resample):
    pass


@dataclass(frozen=True)
class AdaptiveArgmaxPool(Resample):
    def result(self, *inputs: TensorType) -> TensorType:
        return replace(super().result(*inputs), dtype=DType.int64)


@dataclass(frozen=True)
class Resize(Resample):
    """`scales` are the factors that the user gave, if any: they differ from the sizes' ratio."""

    mode: Literal["nearest", "nearest-exact", "linear"]
    align_corners: bool
    scales: tuple[float, ...] | None


@dataclass(frozen=True)
class FilteredResize(Resample):
    """Cubic or antialiased resizing. It has no lowering: capture gives it only to exporters."""

    mode: Literal["linear", "cubic"]
    align_corners: bool
    scales: tuple[float, ...] | None
    antialias: bool


# Products.


@dataclass(frozen=True)
class Linear(Op):
    """Takes x [..., in], a weight [out, in] and perhaps a bias [out]."""

    def result(self, *inputs: TensorType) -> TensorType:
        x, weight = inputs[:2]
        return replace(x, shape=(*x.shape[:-1], weight.shape[0]))


@dataclass(frozen=True)
class Matmul(Op):
    """[*batch, m, k] times [*batch, k, n]."""

    def result(self, *inputs: TensorType) -> TensorType:
        left, right = inputs
        return replace(left, shape=(*left.shape[:-1], right.shape[-1]))
