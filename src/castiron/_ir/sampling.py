"""Operators that read an image at places that come from data, as detectors do."""

from collections.abc import Iterable

from castiron._ir.graph import Op, TensorType
from castiron._ir.requirements import Requirement, fits, same
from castiron._ir.sizes import Shape
from castiron._support.dtypes import DType


class RoiOp(Op):
    """The base of operators that cut boxes out of images, each into the bins `space`.

    They take images, and [n, 5] of an image's number and its box's corners, which `scale` turns
    into cells. If `position_sensitive`, each bin has channels of its own.
    """

    needs_floats = True

    space: tuple[int, int]
    scale: float
    position_sensitive: bool

    def result_shape(self, *inputs: TensorType) -> Shape:
        sharing = self.space[0] * self.space[1] if self.position_sensitive else 1
        return (inputs[1].shape[0], inputs[0].shape[1] // sharing, *self.space)

    def requires(self, result: Shape, *inputs: TensorType) -> Iterable[Requirement]:
        return (fits(1, size) for size in inputs[0].shape[2:])


class RoiAlign(RoiOp):
    """The mean of `ratio` by `ratio` bilinear samples in a bin, or with 0, of one for each cell."""

    ratio: int
    aligned: bool


class RoiPool(RoiOp):
    """The maximum of the whole cells in a bin or, if it is position-sensitive, their mean."""


class BilinearSample(Op):
    """Takes images [n, groups, channels, height, width], and rows, columns and gains.

    Those three are [n, groups, 1, *places]. All that lies outside an image counts as zero.
    """

    needs_floats = True

    def result_shape(self, *inputs: TensorType) -> Shape:
        return (*inputs[0].shape[:3], *inputs[1].shape[3:])

    def requires(self, result: Shape, *inputs: TensorType) -> Iterable[Requirement]:
        yield from (fits(1, size) for size in inputs[0].shape[3:])
        yield same(inputs[0].shape[0], inputs[1].shape[0])


class ResizedPeak(Op):
    """Takes maps [n, channels, height, width], and an int64 height and width for each, as [n, 2].

    Gives the row-major place of each channel's first maximum after bicubic resizing, and its value.
    """

    needs_floats = True

    def results(self, *inputs: TensorType) -> tuple[TensorType, ...]:
        shape = inputs[0].shape[:2]
        return TensorType(DType.int64, shape), TensorType(inputs[0].dtype, shape)

    def requires(self, result: Shape, *inputs: TensorType) -> Iterable[Requirement]:
        yield from (fits(1, size) for size in inputs[0].shape[2:])
        yield same(inputs[0].shape[0], inputs[1].shape[0])
