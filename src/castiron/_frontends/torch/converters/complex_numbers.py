"""Complex tensors. Between operators, each is a Value with a last axis for its two parts, as
`view_as_real` gives it. A converter sees the parts apart, and what it joins is usually never read.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, TypeAlias

import torch
from torch import fx

from castiron._frontends.torch.converters.registry import (
    CONVERTERS,
    Context,
    Converter,
    F,
    overloads,
)
from castiron._ir import ops
from castiron._ir.fft import join_pairs, split_pairs
from castiron._ir.graph import Value, constant
from castiron._ir.sizes import Shape
from castiron._reference.tensors import Unsupported
from castiron._reference.torch_private import pytree
from castiron._support.dtypes import DType

Operand: TypeAlias = "Complex | Value | float"


@dataclasses.dataclass(frozen=True)
class Complex:
    """Its arithmetic adds nodes to `c`. The other operand may be real, and must have its dtype."""

    c: Context
    real: Value
    imag: Value

    @property
    def dtype(self) -> DType:
        return self.real.dtype

    @property
    def shape(self) -> Shape:
        return self.real.shape

    @property
    def rank(self) -> int:
        return self.real.rank

    def map(self, function: Callable[[Value], Value]) -> "Complex":
        return Complex(self.c, function(self.real), function(self.imag))

    def conj(self) -> "Complex":
        return Complex(self.c, self.real, self.c.apply("neg", self.imag))

    def __neg__(self) -> "Complex":
        return self.map(functools.partial(self.c.apply, "neg"))

    def __add__(self, other: Operand) -> "Complex":
        return self._by_parts("add", other)

    def __sub__(self, other: Operand) -> "Complex":
        return self._by_parts("sub", other)

    def __mul__(self, other: Operand) -> "Complex":
        return product(functools.partial(self.c.apply, "mul"), self, other)

    def __truediv__(self, other: Operand) -> "Complex":
        c = self.c
        if not isinstance(other, Complex):
            return self.map(lambda part: c.apply("div", part, other))
        # Smith's method, in which no square overflows. Zero divides each part, as in PyTorch.
        is_flat = c.apply("ge", c.apply("abs", other.real), c.apply("abs", other.imag))
        larger = c.apply("where", is_flat, other.real, other.imag)
        smaller = c.apply("where", is_flat, other.imag, other.real)
        ratio = c.apply("div", smaller, one_for_zero(c, larger))
        unit = Complex(c, c.apply("where", is_flat, 1, ratio), c.apply("where", is_flat, ratio, 1))
        return self * unit.conj() / (other * unit.conj()).real

    def _by_parts(self, function: str, other: Operand) -> "Complex":
        c = self.c
        if isinstance(other, Complex):
            imag = c.apply(function, self.imag, other.imag)
            return Complex(c, c.apply(function, self.real, other.real), imag)
        real = c.apply(function, self.real, other)
        return Complex(c, real, c.expand(self.imag, real.shape))


def one_for_zero(c: Context, x: Value) -> Value:
    return c.apply("where", c.apply("eq", x, 0), 1, x)


def product(multiply: Callable[[Any, Any], Value], left: Operand, right: Operand) -> Complex:
    """For any `multiply` that is linear in each operand. One of them may be real."""
    if not isinstance(left, Complex):
        assert isinstance(right, Complex)
        return right.map(lambda part: multiply(left, part))
    if not isinstance(right, Complex):
        return left.map(lambda part: multiply(part, right))
    c = left.c
    real = c.apply("sub", multiply(left.real, right.real), multiply(left.imag, right.imag))
    imag = c.apply("add", multiply(left.real, right.imag), multiply(left.imag, right.real))
    return Complex(c, real, imag)


def operand(c: Context, x: Any, dtype: DType) -> Complex | Value:
    """A tensor or a number, whose parts have `dtype`. A real one stays real."""
    if isinstance(x, Complex | complex):
        return Complex(c, c.tensor(x.real, dtype), c.tensor(x.imag, dtype))
    return c.tensor(x, dtype)


def promoted(c: Context, x: Any, dtype: DType | None = None) -> Complex:
    """By default, with the dtype of the result's parts."""
    z = operand(c, x, dtype or c.dtype)
    return z if isinstance(z, Complex) else Complex(c, z, c.expand(c.scalar(0, z.dtype), z.shape))


def split(c: Context, pairs: Value) -> Complex:
    if pairs.data is not None:
        return Complex(c, *(constant(pairs.data[..., part]) for part in (0, 1)))
    joined = c.source(pairs, ops.Concat)
    if joined and [x.shape[-1] for x in joined.inputs] == [1, 1]:
        return Complex(c, *(c.reshape(part, pairs.shape[:-1]) for part in joined.inputs))
    return Complex(c, *split_pairs(c, pairs))


def join(z: Complex) -> Value:
    """Parts that were split from one tensor give that tensor again."""
    c, wholes = z.c, []
    for place, part in enumerate((z.real, z.imag)):
        reshaped = c.source(part, ops.Reshape)
        cut = reshaped and c.source(reshaped.inputs[0], ops.Slice)
        if cut and cut.op == ops.Slice(cut.output.rank - 1, place, 1):
            wholes += [x for x in cut.inputs if x.shape == (*z.shape, 2)]
    if len(wholes) == 2 and wholes[0] is wholes[1]:
        return wholes[0]
    return join_pairs(c, z.real, z.imag)


def is_complex(item: Any) -> bool:
    """Of an argument of an fx node, or of its example."""
    example = item.meta.get("val") if isinstance(item, fx.Node) else item
    return example.is_complex() if torch.is_tensor(example) else isinstance(example, complex)


def involves_complex(node: fx.Node) -> bool:
    return any(map(is_complex, pytree.tree_leaves((node.args, node.kwargs, node.meta.get("val")))))


def map_complex(node: fx.Node, function: Callable[[Any], Any], args: Any, kwargs: Any) -> Any:
    """`args` and `kwargs` stand for the node's. Those for complex tensors go through `function`."""

    def each(traced: Any, ours: Any) -> Any:
        if isinstance(traced, list | tuple):
            return type(ours)(map(each, traced, ours))
        return function(ours) if isinstance(traced, fx.Node) and is_complex(traced) else ours

    return each(node.args, args), {name: each(node.kwargs[name], x) for name, x in kwargs.items()}


_CONVERTERS: dict[Any, Callable[..., Any]] = {}


def converts_complex(names: str, *, whole: bool = False) -> Callable[[F], F]:
    """Register for the calls that take or give complex numbers.

    Complex tensors come and go as `Complex`, and the Context expects the types of their parts. An
    operator that is kept `whole` is never decomposed, so its real calls come here too.
    """

    def register(convert: F) -> F:
        for target in overloads(names):
            _CONVERTERS[target] = convert
            if whole:
                CONVERTERS[target] = complex_converter(target)
        return convert

    return register


def complex_converter(target: Any) -> Converter:
    if target not in _CONVERTERS:
        raise Unsupported("it is not supported for complex tensors")
    return Converter(functools.partial(_convert, _CONVERTERS[target]), computes=False)


def _convert(convert: Callable[..., Any], c: Context, *args: Any, **kwargs: Any) -> Any:
    examples, expected = c.traced.meta["val"], c.expected
    several = isinstance(examples, list | tuple)
    are_complex = list(map(is_complex, examples if several else [examples]))
    c.expected = [
        dataclasses.replace(x, shape=x.shape[:-1]) if x and has_parts else x
        for x, has_parts in zip(expected, are_complex, strict=True)
    ]
    made = convert(c, *args, **kwargs)
    results = [
        join(promoted(c, x, wanted.dtype)) if wanted and has_parts else x
        for x, wanted, has_parts in zip(
            made if several else [made], expected, are_complex, strict=True
        )
    ]
    c.expected = expected
    return results if several else results[0]
