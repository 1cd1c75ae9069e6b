"""The Graph's operators, each with its shape rule and the traits that `Op` describes.

Axes are never negative. Operands have one dtype unless an operator says otherwise: capture makes
every promotion an explicit `Cast`. Images are [batch, channel, *space] as in PyTorch, whatever
their layout in memory turns out to be.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import ClassVar, Literal

from castiron._ir.conditions import either, equal
from castiron._ir.graph import Op, TensorType, Value
from castiron._ir.requirements import Requirement, alike, broadcasts, fits, inside, same
from castiron._ir.sizes import Shape, Size, dot, product, upper
from castiron._support.dtypes import FLOATS, DType

MOST_DEPTHWISE_LINES = 64  # rows of taps in a depthwise filter
PREDICATES = frozenset({"eq", "ne", "lt", "le", "gt", "ge"})
# Any function that is in neither of these takes floats only.
_FOR_ANY_DTYPE = PREDICATES | frozenset(
    """where add sub mul neg abs pow relu maximum minimum clamp_min clamp_max floor_divide remainder
    fmod""".split()
)
_FOR_INTEGERS = frozenset(
    """bitwise_and bitwise_or bitwise_xor bitwise_left_shift bitwise_right_shift gcd
    trunc_divide""".split()
)
_FLOAT16_SAFE = frozenset(
    "add sub mul relu silu sigmoid tanh hardswish clamp_min clamp_max".split()
)
_WELL_CONDITIONED = _FLOAT16_SAFE | {*"neg abs maximum minimum gelu gelu_tanh hardsigmoid".split()}
_KEEP_FINITE = _WELL_CONDITIONED | {*"where erf sin cos floor ceil round trunc".split()}


def _is_defined(function: str, dtype: DType) -> bool:
    return function in _FOR_ANY_DTYPE or (dtype in FLOATS) != (function in _FOR_INTEGERS)


def broadcast(*shapes: Shape) -> Shape:
    rank = max(map(len, shapes))
    columns = zip(*((1,) * (rank - len(shape)) + shape for shape in shapes), strict=True)
    return tuple(next((size for size in column if size != 1), 1) for column in columns)


def broadcast_index(index: Shape, shape: Shape) -> Shape:
    """The place, in an operand of this shape, that the result reads at `index`."""
    own = index[len(index) - len(shape) :]
    return tuple(0 if size == 1 else at for at, size in zip(own, shape, strict=True))


def with_axis(sizes: Sequence[Size], axis: int, size: Size) -> Shape:
    return (*sizes[:axis], size, *sizes[axis + 1 :])


class AlongAxis(Op):
    """The base of operators that move or mix elements along one axis only."""

    axis: int

    def keeps_axis(self, axis: int, *inputs: TensorType) -> bool:
        return axis != self.axis


# One element at a time.


class Pointwise(Op):
    """Applies `function`, named as in torch, to broadcast operands. `where` leads with a bool."""

    is_elementwise = is_cheap = is_fusible = True

    function: str = field(repr=False)

    @property
    def name(self) -> str:
        return self.function

    def result(self, *inputs: TensorType) -> TensorType:
        dtype = DType.bool if self.function in PREDICATES else inputs[-1].dtype
        return TensorType(dtype, broadcast(*(operand.shape for operand in inputs)))

    def requires(self, result: Shape, *inputs: TensorType) -> Iterable[Requirement]:
        return (need for x in inputs for need in broadcasts(x.shape, result))

    def accepts(self, *inputs: TensorType) -> bool:
        return _is_defined(self.function, inputs[-1].dtype)

    @property
    def is_well_conditioned(self) -> bool:  # type: ignore[override]
        return self.function in _WELL_CONDITIONED

    @property
    def is_float16_safe(self) -> bool:  # type: ignore[override]
        return self.function in _FLOAT16_SAFE

    @property
    def makes_non_finite(self) -> bool:  # type: ignore[override]
        return self.function not in _KEEP_FINITE


class Cast(Op):
    is_elementwise = is_cheap = keeps_values = True
    torch_name = "to"

    dtype: DType


class Bitcast(Op):
    """The same bits as another dtype of the same size."""

    makes_non_finite = True
    torch_name = "view"

    dtype: DType


class Arange(Op):
    """The integers `start + i * step`. It is also how a size becomes a tensor."""

    is_cheap = True

    start: Size
    length: Size
    step: Size

    def result(self, *inputs: TensorType) -> TensorType:
        return TensorType(DType.int64, (self.length,))


# The same elements in other places.


class ViewOp(Op):
    is_view = is_cheap = keeps_values = selects_elements = True
    is_well_conditioned = is_float16_safe = True


class Reshape(ViewOp):
    shape: Shape

    def requires(self, result: Shape, *inputs: TensorType) -> Iterable[Requirement]:
        return [same(product(inputs[0].shape), product(result))]

    def keeps_axis(self, axis: int, *inputs: TensorType) -> bool:
        return self.shape[: axis + 1] == inputs[0].shape[: axis + 1]

    def keeps_order(self, *inputs: TensorType) -> bool:
        return True

    def source_index(self, index: Shape, *inputs: TensorType) -> Shape | None:
        before, after = ([n for n in shape if n != 1] for shape in (inputs[0].shape, self.shape))
        if before != after:
            return None
        moving = (at for at, size in zip(index, self.shape, strict=True) if size != 1)
        return tuple(0 if size == 1 else next(moving) for size in inputs[0].shape)


class Expand(ViewOp):
    """Repeats axes of size 1. The rank stays."""

    shape: Shape

    def requires(self, result: Shape, *inputs: TensorType) -> Iterable[Requirement]:
        return broadcasts(inputs[0].shape, result)

    def keeps_order(self, *inputs: TensorType) -> bool:
        return self.shape == inputs[0].shape

    def source_index(self, index: Shape, *inputs: TensorType) -> Shape:
        return broadcast_index(index, inputs[0].shape)


class Permute(ViewOp):
    order: tuple[int, ...]

    def result_shape(self, *inputs: TensorType) -> Shape:
        return tuple(inputs[0].shape[axis] for axis in self.order)

    def keeps_axis(self, axis: int, *inputs: TensorType) -> bool:
        return self.order[axis] == axis

    def keeps_order(self, *inputs: TensorType) -> bool:
        moving = [axis for axis in self.order if inputs[0].shape[axis] != 1]
        return moving == sorted(moving)

    def source_index(self, index: Shape, *inputs: TensorType) -> Shape:
        return tuple(index[self.order.index(axis)] for axis in range(len(index)))


class Slice(ViewOp, AlongAxis):
    """Elements `start + i * step` along `axis`, all in range. The step may be negative."""

    start: Size
    length: Size
    step: int = 1

    def result_shape(self, *inputs: TensorType) -> Shape:
        return with_axis(inputs[0].shape, self.axis, self.length)

    def requires(self, result: Shape, *inputs: TensorType) -> Iterable[Requirement]:
        return inside(self.start, self.length, self.step, inputs[0].shape[self.axis])

    def keeps_order(self, *inputs: TensorType) -> bool:
        return (self.start, self.length, self.step) == (0, inputs[0].shape[self.axis], 1)

    def source_index(self, index: Shape, *inputs: TensorType) -> Shape:
        return with_axis(index, self.axis, self.start + index[self.axis] * self.step)


class AsStrided(Op):
    """The elements `start + dot(index, strides)` of a vector, all in range. They may repeat."""

    start: Size
    shape: Shape
    strides: Shape

    def requires(self, result: Shape, *inputs: TensorType) -> Iterable[Requirement]:
        last = self.start + dot((size - 1 for size in result), self.strides)
        holds, text = fits(last + 1, inputs[0].shape[0])
        yield either(equal(product(result), 0), holds), text


class Concat(AlongAxis):
    selects_elements = is_well_conditioned = is_float16_safe = True
    onnx_name = "Concat"

    def result_shape(self, *inputs: TensorType) -> Shape:
        length = sum(piece.shape[self.axis] for piece in inputs)
        return with_axis(inputs[0].shape, self.axis, length)

    def requires(self, result: Shape, *inputs: TensorType) -> Iterable[Requirement]:
        return (need for x in inputs for need in alike(x.shape, result, but=self.axis))


class SliceScatter(AlongAxis):
    """The first input, with the second in the places `start + i * step` along `axis`."""

    is_fusible = updates_input = True

    start: Size
    step: int

    def requires(self, result: Shape, *inputs: TensorType) -> Iterable[Requirement]:
        yield from inside(self.start, inputs[1].shape[self.axis], self.step, result[self.axis])
        yield from alike(inputs[1].shape, result, but=self.axis)


class Pad(Op):
    """Pads every axis; a negative amount crops."""

    is_fusible = is_well_conditioned = is_float16_safe = True

    before: Shape
    after: Shape
    mode: Literal["constant", "reflect", "replicate", "circular"]
    fill: float = 0

    def result_shape(self, *inputs: TensorType) -> Shape:
        sides = zip(self.before, inputs[0].shape, self.after, strict=True)
        return tuple(a + size + b for a, size, b in sides)

    def requires(self, result: Shape, *inputs: TensorType) -> Iterable[Requirement]:
        for before, size, after in zip(self.before, inputs[0].shape, self.after, strict=True):
            if self.mode == "reflect" and (before or after):
                yield from (fits(before + 1, size), fits(after + 1, size))
            elif self.mode != "constant" and (before or after):
                yield fits(1, size)

    def keeps_axis(self, axis: int, *inputs: TensorType) -> bool:
        return self.before[axis] == self.after[axis] == 0

    @property
    def makes_non_finite(self) -> bool:  # type: ignore[override]
        return not math.isfinite(self.fill)


class Indexing(Op):
    """The base of operators that index `axes` of their first input, by int64 tensors of its rank.

    The index tensors broadcast with each other and with the remaining axes. An index out of range
    is a fault; a negative one counts from the end if `wraps`.
    """

    axes: tuple[int, ...]
    wraps: bool


class Gather(Indexing):
    """Takes the source, and the indices."""

    is_fusible = True

    def result_shape(self, *inputs: TensorType) -> Shape:
        source, *indices = inputs
        kept = tuple(1 if axis in self.axes else size for axis, size in enumerate(source.shape))
        return broadcast(kept, *(index.shape for index in indices))

    def requires(self, result: Shape, *inputs: TensorType) -> Iterable[Requirement]:
        return (need for index in inputs[1:] for need in broadcasts(index.shape, result))


class Scatter(Indexing):
    """Takes a base, updates and indices, and puts each update where a gather would have read it.

    Updates that meet are taken in row-major order: each replaces the element, or is combined with
    it. Along an axis that is not indexed, the updates may be fewer than the base's elements.
    """

    updates_input = True

    combine: Literal["add", "mul", "maximum", "minimum"] | None = None

    def requires(self, result: Shape, *inputs: TensorType) -> Iterable[Requirement]:
        for axis, size in enumerate(inputs[1].shape):
            if axis not in self.axes and result[axis] != 1:  # which broadcasts, as in a gather
                yield fits(size, result[axis])
        for index in inputs[2:]:
            yield from broadcasts(index.shape, inputs[1].shape)


# Reductions and normalisation.


class Scan(Op):
    """Each element combined with all that come before it along `axis`."""

    makes_non_finite = True

    function: Literal["add", "mul", "maximum", "minimum", "logaddexp"]
    axis: int

    def accepts(self, *inputs: TensorType) -> bool:
        return _is_defined(self.function, inputs[0].dtype)


class Argsort(Op):
    """The places of the first `count` elements in a stable sort, in which NaN is the greatest."""

    axis: int
    count: Size
    descending: bool

    def result(self, *inputs: TensorType) -> TensorType:
        return TensorType(DType.int64, with_axis(inputs[0].shape, self.axis, self.count))

    def requires(self, result: Shape, *inputs: TensorType) -> Iterable[Requirement]:
        return [fits(self.count, inputs[0].shape[self.axis])]

    @property
    def ranked_axis(self) -> int:
        return self.axis


class Reduce(Op):
    """Reduced axes stay, with size 1. `argmax` and `argmin` take one axis."""

    is_fusible = is_rowwise = True

    kind: Literal["sum", "mean", "prod", "amax", "amin", "argmax", "argmin"] = field(repr=False)
    axes: tuple[int, ...]

    @property
    def name(self) -> str:
        return self.kind

    def result(self, *inputs: TensorType) -> TensorType:
        shape = tuple(1 if axis in self.axes else size for axis, size in enumerate(inputs[0].shape))
        return TensorType(DType.int64 if self.kind.startswith("arg") else inputs[0].dtype, shape)

    def requires(self, result: Shape, *inputs: TensorType) -> Iterable[Requirement]:
        if self.kind.endswith(("max", "min")) and self.result(*inputs).dtype != DType.bool:
            yield from (fits(1, inputs[0].shape[axis]) for axis in self.axes)

    def accepts(self, *inputs: TensorType) -> bool:
        return self.kind != "mean" or inputs[0].dtype in FLOATS

    def keeps_axis(self, axis: int, *inputs: TensorType) -> bool:
        return axis not in self.axes

    @property
    def ranked_axis(self) -> int | None:
        return self.axes[0] if self.kind.startswith("arg") else None

    @property
    def is_well_conditioned(self) -> bool:  # type: ignore[override]
        return self.kind in ("sum", "mean", "amax", "amin")


class Variance(Reduce):
    """The sum of squared deviations from the mean over `count - correction`, or its root."""

    makes_non_finite = True

    kind: Literal["var", "std"] = field(repr=False)  # type: ignore[assignment]
    correction: float


class Softmax(AlongAxis):
    needs_floats = is_fusible = True

    log: bool = False


class BatchNorm(Op):
    """Takes x, mean, variance, weight and bias."""

    needs_floats = has_parameters = is_per_image = is_cheap = True
    is_well_conditioned = is_float16_safe = True

    epsilon: float


class GroupNorm(Op):
    """Takes x, weight and bias."""

    needs_floats = has_parameters = is_per_image = is_cheap = is_well_conditioned = True

    groups: int
    epsilon: float


class LayerNorm(Op):
    """Takes x, weight and bias, and normalises as many trailing axes as the weight has."""

    needs_floats = has_parameters = is_fusible = is_rowwise = True

    epsilon: float

    def keeps_axis(self, axis: int, *inputs: TensorType) -> bool:
        return axis < inputs[0].rank - inputs[1].rank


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


class ImageOp(Op):
    """The base of operators that neither take nor give an empty image."""

    is_per_image = True

    def requires(self, result: Shape, *inputs: TensorType) -> Iterable[Requirement]:
        return (fits(1, size) for size in (*inputs[0].shape[2:], *result[2:]))


class WindowOp(ImageOp):
    pad_value: ClassVar[float | None] = None  # what its padding acts as, if that is a number

    window: Window


class Conv(WindowOp):
    """Takes x, a weight [out, in / groups, *kernel] and perhaps a bias."""

    is_matmul = has_weights = has_parameters = True
    pad_value = 0

    groups: int

    @property
    def is_pointwise(self) -> bool:
        """Whether it is a linear layer over the channels."""
        w = self.window
        return set(w.kernel + w.stride) == {1} and not any(w.before + w.after) and self.groups == 1

    def result_shape(self, *inputs: TensorType) -> Shape:
        x, weight = inputs[:2]
        return (x.shape[0], weight.shape[0], *self.window.positions(x.shape[2:]))

    def multiply_adds(self, result: Shape, *inputs: TensorType) -> Size:
        return product((*result, *inputs[1].shape[1:]))


def is_depthwise(op: Op, weight: Value) -> bool:
    return isinstance(op, Conv) and op.groups > 1 and weight.shape[:2] == (op.groups, 1)


def has_few_lines(weight: Value) -> bool:
    """Whether the depthwise kernel can take filters of this shape."""
    return math.prod(map(upper, weight.shape[2:-1])) <= MOST_DEPTHWISE_LINES


class ConvTranspose(WindowOp):
    """Takes x, a weight [in, out / groups, *kernel] and perhaps a bias. The padding crops."""

    has_weights = has_parameters = True

    groups: int

    def result_shape(self, *inputs: TensorType) -> Shape:
        x, weight = inputs[:2]
        w = self.window
        space = (
            (size - 1) * w.stride[axis] + w.span(axis) - w.before[axis] - w.after[axis]
            for axis, size in enumerate(x.shape[2:])
        )
        return (x.shape[0], weight.shape[1] * self.groups, *space)


class Pool(WindowOp):
    is_fusible = True

    def result_shape(self, *inputs: TensorType) -> Shape:
        return (*inputs[0].shape[:2], *self.window.positions(inputs[0].shape[2:]))


class MaxPool(Pool):
    """Padding counts as minus infinity."""

    selects_elements = is_well_conditioned = is_float16_safe = True
    pad_value = -math.inf


class ArgmaxPool(Pool):
    """The row-major place in space of each window's first maximum, or of its last NaN."""

    dtype = DType.int64


class AvgPool(Pool):
    """Divides by `divisor` or else by the cells within `counted` of the image on each axis."""

    is_well_conditioned = is_float16_safe = True

    counted: Shape
    divisor: int | None


class Resample(ImageOp):
    """The base of operators that give an image the spatial sizes `space`."""

    is_fusible = True

    space: Shape

    def result_shape(self, *inputs: TensorType) -> Shape:
        return (*inputs[0].shape[:2], *self.space)


class AdaptiveAvgPool(Resample):
    needs_floats = is_well_conditioned = True


class AdaptiveMaxPool(Resample):
    pass


class AdaptiveArgmaxPool(Resample):
    dtype = DType.int64


class Resize(Resample):
    """`scales` are the factors that the user gave, if any: they differ from the sizes' ratio."""

    is_well_conditioned = is_float16_safe = True

    mode: Literal["nearest", "nearest-exact", "linear"]
    align_corners: bool
    scales: tuple[float, ...] | None

    @property
    def is_cheap(self) -> bool:  # type: ignore[override]
        return self.selects_elements

    @property
    def selects_elements(self) -> bool:  # type: ignore[override]
        return self.mode.startswith("nearest")


class FilteredResize(Resample):
    """Cubic or antialiased resizing. It has no lowering: capture gives it only to exporters."""

    mode: Literal["linear", "cubic"]
    align_corners: bool
    scales: tuple[float, ...] | None
    antialias: bool


# Matrix multiplication.


class Linear(Op):
    """Takes x [..., in], a weight [out, in] and perhaps a bias [out]."""

    is_matmul = has_weights = has_parameters = is_rowwise = True
    channel_axis, core_axes = -1, 1

    def result_shape(self, *inputs: TensorType) -> Shape:
        return (*inputs[0].shape[:-1], inputs[1].shape[0])

    def requires(self, result: Shape, *inputs: TensorType) -> Iterable[Requirement]:
        return [same(inputs[0].shape[-1], inputs[1].shape[1])]

    def multiply_adds(self, result: Shape, *inputs: TensorType) -> Size:
        return product((*result, *inputs[1].shape[1:]))


class Matmul(Op):
    """[*batch, m, k] times [*batch, k, n]."""

    is_matmul = True
    core_axes = 2
    onnx_name = "MatMul"

    def result_shape(self, *inputs: TensorType) -> Shape:
        return (*inputs[0].shape[:-1], inputs[1].shape[-1])

    def requires(self, result: Shape, *inputs: TensorType) -> Iterable[Requirement]:
        return [same(inputs[0].shape[-1], inputs[1].shape[-2])]

    def multiply_adds(self, result: Shape, *inputs: TensorType) -> Size:
        return product((*result, inputs[0].shape[-1]))
