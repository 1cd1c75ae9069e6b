"""The product in a mixture of experts, which reads only the weights that its rows choose."""

from collections.abc import Iterable

from castiron._ir.graph import Op, TensorType
from castiron._ir.quantised import BlockQuantisedLinear
from castiron._ir.requirements import Requirement, same
from castiron._ir.sizes import Shape, Size, product


class IndexedLinear(Op):
    """Takes x [rows, in], constant weights [experts, out, in], and each row's int64 expert.

    All floats are float32. An expert out of range is a fault; a negative one counts from the end if
    `wraps`.
    """

    wraps: bool

    def result_shape(self, *inputs: TensorType) -> Shape:
        return (inputs[0].shape[0], inputs[1].shape[1])

    def requires(self, result: Shape, *inputs: TensorType) -> Iterable[Requirement]:
        (rows, channels), weights, experts = (x.shape for x in inputs[:3])
        return [same(channels, weights[2]), same(rows, experts[0])]

    def multiply_adds(self, result: Shape, *inputs: TensorType) -> Size:
        return product((*result, inputs[1].shape[2]))


class LowPrecisionIndexedLinear(IndexedLinear):
    """Its weights are float16 or bfloat16."""

    is_quantised = True


class BlockQuantisedIndexedLinear(IndexedLinear):
    """Each expert is a `layer` with no bias. It also takes scales [experts, out, in / GROUP]."""

    is_quantised = rounds_input = True

    bits: int

    @property
    def layer(self) -> BlockQuantisedLinear:
        return BlockQuantisedLinear(self.bits)
