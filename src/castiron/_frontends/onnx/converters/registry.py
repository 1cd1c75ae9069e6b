"""The table of converters, and what they share."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from castiron._frontends.onnx.context import Context, Numbers
from castiron._ir.graph import TensorType, Value
from castiron._ir.sizes import Shape, Size, product
from castiron._reference.tensors import Unsupported

F = TypeVar("F", bound=Callable[..., Any])


@dataclass(frozen=True)
class Converter:
    """`convert` takes a Context, the node's inputs by position, and its attributes by name.

    An absent input is None, and a sequence is usually a tuple. Attributes have the defaults of
    the operator's version, and one that `convert` does not name is refused. It returns a Value, or
    a list of results, or NotImplemented to leave the node to the function that ONNX defines it by.
    If it `computes`, half precision arrives as float32, and the results are rounded back.
    """

    convert: Callable[..., Any]
    computes: bool
    takes_widened: bool


CONVERTERS: dict[tuple[str, str], Converter] = {}  # by domain and name


def converts(names: str, *, computes: bool = True, takes_widened: bool = False) -> Callable[[F], F]:
    """Register for the operators in `names`, written as `Relu com.microsoft.Gelu`."""

    def register(convert: F) -> F:
        for name in names.split():
            domain, _, name = name.rpartition(".")
            CONVERTERS[domain, name] = Converter(convert, computes, takes_widened)
        return convert

    return register


def moves(names: str) -> Callable[[F], F]:
    """Register for operators that do no arithmetic."""
    return converts(names, computes=False)


def with_absent(operands: Sequence[Any], count: int) -> list[Any]:
    """With None for each of the last ones that the node leaves out."""
    if len(operands) > count:
        raise Unsupported(f"it is not supported with more than {count} inputs")
    return [*operands, *[None] * (count - len(operands))]


def axis_of(rank: int, axis: int) -> int:
    if not -rank <= axis < rank:
        raise Unsupported(f"there is no axis {axis} among {rank}")
    return axis % rank


def axes_of(c: Context, rank: int, axes: Numbers | None) -> list[int]:
    """None means all of them."""
    return (
        list(range(rank)) if axes is None else [axis_of(rank, x) for x in c.numbers(axes, "axes")]
    )


def fixed(sizes: Sequence[Size], what: str) -> tuple[int, ...]:
    if not all(isinstance(size, int) for size in sizes):
        raise Unsupported(f"its {what} must not be dynamic")
    return tuple(size for size in sizes if isinstance(size, int))


def flat(c: Context, x: Value) -> Value:
    return c.reshape(x, (product(x.shape),))


def along(c: Context, vector: Value, axis: int, rank: int) -> Value:
    """Shaped to broadcast along `axis` of a tensor of this rank."""
    return c.reshape(vector, (product(vector.shape), *(1,) * (rank - axis - 1)))


def expecting(c: Context, like: Value, shape: Shape) -> Context:
    """For a call of one of ATen's converters, which are told their result's type."""
    c.expected = [TensorType(like.dtype, shape)]
    return c
