"""Marks where a graph computes one turn of a loop. The pass `form_loops` leaves none of these."""

from castiron._ir.graph import Op, TensorType
from castiron._ir.sizes import Shape, Size


class Turn(Op):
    """The entry of a sequence, along its first axis, that this turn reads."""

    folds = False

    def result_shape(self, *inputs: TensorType) -> Shape:
        return inputs[0].shape[1:]


class Carried(Op):
    """Its input in the first turn. In later ones, what the turn before gave to its `Final`."""

    folds = False


class Stacked(Op):
    """What its input is in each of the `count` turns."""

    count: Size

    def result_shape(self, *inputs: TensorType) -> Shape:
        return (self.count, *inputs[0].shape)


class Final(Op):
    """Takes what a turn passes on, and the `Carried` that this becomes. Gives the last turn's."""
