"""The table of converters, and what each one is given."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import fx

from castiron._ir.dynamic import CheckFinite
from castiron._ir.graph import Node, TensorType, Value
from castiron._ir.requirements import Requirement
from castiron._ir.sizes import Size, Symbolic
from castiron._reference.interpreter import FoldingBuilder
from castiron._reference.tensors import Unsupported, dtype_of, torch_dtype
from castiron._support.dtypes import HALVES, DType

F = TypeVar("F", bound=Callable[..., Any])


class Context(FoldingBuilder):
    """A builder that also knows what PyTorch expects of the operator being converted."""

    expected: Sequence[TensorType | None] = ()
    traced: fx.Node  # the call itself, whose operands have strides
    whole_resizes = False  # whether it may add a FilteredResize
    calls_torch = False  # whether it may leave an operator to PyTorch itself

    @property
    def result(self) -> TensorType:
        assert self.expected[0] is not None
        return self.expected[0]

    @property
    def dtype(self) -> DType:
        """The type to compute the result in."""
        return widened(self.result.dtype)

    def append(self, node: Node) -> tuple[Value, ...]:
        """Tracing accepts some dtypes that eager PyTorch rejects, and those have no code."""
        if not node.op.accepts(*node.types):
            raise Unsupported(f"it is not defined for {node.inputs[0].dtype}")
        return super().append(node)

    def need(self, requirement: Requirement) -> None:
        """Refuse a call whose sizes break it."""
        raise NotImplementedError

    def fail_if_any(self, is_wrong: Value, message: str) -> None:
        """Fail a call in which any element is true, as PyTorch's operator would."""
        if is_wrong.data is None or is_wrong.data.any():
            marked = self.apply("where", is_wrong, self.scalar(math.nan, DType.float32), 0)
            self.add(CheckFinite(message), marked)

    def tensor(self, operand: Value | float | Size, dtype: DType) -> Value:
        if isinstance(operand, Value):
            return self.cast(operand, dtype)
        return self.scalar(operand, dtype)

    def common_dtype(self, left: Any, right: Any) -> DType:
        """The type that PyTorch promotes two tensors or numbers to."""

        def example(operand: Any) -> Any:
            if isinstance(operand, Value):
                return torch.empty((1,) * min(operand.rank, 1), dtype=torch_dtype(operand.dtype))
            return 1 if isinstance(operand, Symbolic) else operand

        return dtype_of(torch.result_type(example(left), example(right)))


@dataclass(frozen=True)
class Converter:
    """`convert` takes a Context and the schema's arguments, with defaults filled in.

    Tensors arrive as Values, and sizes as Sizes. It returns a Value for each result, which is then
    cast to the dtype that PyTorch expects, or None for a result that it cannot give. If it
    `computes`, half precision arrives as float32.
    """

    convert: Callable[..., Any]
    computes: bool


CONVERTERS: dict[Any, Converter] = {}
_OPTIONAL: dict[str, Converter] = {}


def overloads(names: str) -> Iterator[Any]:
    """The operators in `names`, written as `relu add.Tensor prims::view_of`."""
    for name in names.split():
        namespace, _, name = name.rpartition("::")
        packet, _, overload = name.partition(".")
        operators = getattr(getattr(torch.ops, namespace or "aten"), packet)
        yield getattr(operators, overload or "default")


def converts(names: str, *, computes: bool = True) -> Callable[[F], F]:
    def register(convert: F) -> F:
        CONVERTERS.update(dict.fromkeys(overloads(names), Converter(convert, computes)))
        return convert

    return register


def converts_optional(name: str, *, computes: bool = True) -> Callable[[F], F]:
    """Register for an operator that may not be loaded, written as `torchvision::nms`."""

    def register(convert: F) -> F:
        _OPTIONAL[f"{name.replace('::', '.')}.default"] = Converter(convert, computes)
        return convert

    return register


def register_optional(targets: Iterable[Any]) -> None:
    """Call it with a graph's operators before asking `CONVERTERS` about them."""
    CONVERTERS.update({x: _OPTIONAL[str(x)] for x in targets if str(x) in _OPTIONAL})


def moves(names: str) -> Callable[[F], F]:
    """Register for operators that do no arithmetic."""
    return converts(names, computes=False)


def widened(dtype: DType) -> DType:
    return DType.float32 if dtype in HALVES else dtype


def axis_of(x: Value, dim: int) -> int:
    return dim % max(x.rank, 1)
