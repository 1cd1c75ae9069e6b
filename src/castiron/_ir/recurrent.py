"""One layer of an LSTM, a GRU or a plain RNN, after its input has been projected."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Generic, Literal, TypeVar

from castiron._ir.builder import Builder
from castiron._ir.graph import Op, TensorType, Value
from castiron._ir.requirements import Requirement, fits, same
from castiron._ir.sizes import Shape, Size, product
from castiron._support.dtypes import DType

T = TypeVar("T")

# PyTorch's GRU resets the product of its state and weights. "gru_reset_first" resets the state.
Kind = Literal["lstm", "gru", "gru_reset_first", "rnn_tanh", "rnn_relu"]
GATES = {"lstm": 4, "gru": 3, "gru_reset_first": 3, "rnn_tanh": 1, "rnn_relu": 1}


@dataclass(frozen=True)
class Operands(Generic[T]):
    """Gates are in PyTorch's order. The state's `width` is `units`, unless it is projected."""

    gates: T  # [time, batch, directions * gates * units]: the input's share of each, with biases
    weight: T  # [directions, gates * units, width]; it may be float16, or int8 with a `scale`
    hidden: T  # [directions, batch, width]
    cell: T | None = None  # [directions, batch, units], of an LSTM
    bias: T | None = None  # [directions, units]: what a "gru" adds to the product that it resets
    projection: T | None = None  # [directions, width, units], of an LSTM
    lengths: T | None = None  # [batch], int64. Past its length a row keeps its state, and gives 0.
    scale: T | None = None  # [directions, gates * units, 1]


class Recurrent(Op):
    """Gives each step's state, [time, batch, directions * width], the last, and any last cell."""

    needs_floats = True

    kind: Kind = field(repr=False)
    reverse: tuple[bool, ...]  # for each direction
    names: tuple[str, ...] = field(repr=False)  # of its inputs, among the fields of Operands

    @property
    def name(self) -> str:
        return self.kind

    @property
    def is_quantised(self) -> bool:  # type: ignore[override]
        return "scale" in self.names

    def operands(self, inputs: Sequence[T]) -> Operands[T]:
        return Operands(**dict(zip(self.names, inputs, strict=True)))

    def results(self, *inputs: TensorType) -> tuple[TensorType, ...]:
        x = self.operands(inputs)
        shape = (*x.gates.shape[:2], len(self.reverse) * x.hidden.shape[2])
        return TensorType(x.gates.dtype, shape), x.hidden, *([x.cell] if x.cell else [])

    def requires(self, result: Shape, *inputs: TensorType) -> Iterable[Requirement]:
        x, (time, batch, _) = self.operands(inputs), result
        yield fits(1, time)
        yield from (same(state.shape[1], batch) for state in (x.hidden, x.cell) if state)
        if x.lengths:
            yield same(x.lengths.shape[0], batch)

    def multiply_adds(self, result: Shape, *inputs: TensorType) -> Size:
        x = self.operands(inputs)
        weights = sum(product(matrix.shape) for matrix in (x.weight, x.projection) if matrix)
        return product(result[:2]) * weights


def add_recurrent(
    b: Builder, kind: Kind, reverse: Sequence[bool], operands: Operands[Value]
) -> tuple[Value, ...]:
    given = {name: value for name, value in vars(operands).items() if value}
    return b.add_many(Recurrent(kind, tuple(reverse), tuple(given)), *given.values())


def suits_kernel(x: Operands[Value]) -> bool:
    """Whether it is in float32, with weights that can be packed now."""
    is_known = all(each.data is not None for each in (x.weight, x.bias, x.projection) if each)
    return is_known and x.gates.dtype == DType.float32
