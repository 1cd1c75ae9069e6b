"""Translates PyTorch's symbolic sizes into the Graph's."""

from collections.abc import Mapping
from typing import Any

import sympy
import torch

from castiron._frontends.torch.frame import UNBOUNDED, Frame
from castiron._frontends.torch.scalars import calculate
from castiron._ir.graph import TensorType, Value
from castiron._ir.requirements import same
from castiron._ir.sizes import Size, Symbolic, ceil_div
from castiron._reference.tensors import Unsupported, part_dtype
from castiron._reference.torch_private import PythonPrinter, traced_expr

SymNumber = torch.SymInt | torch.SymFloat | torch.SymBool


class Sizes:
    """`ranges` are the program's. `known` says what each of PyTorch's symbols stands for."""

    def __init__(self, frame: Frame, ranges: Mapping[Any, Any], known: Mapping[Any, Any]) -> None:
        self.frame = frame
        self.ranges = ranges
        self.known = dict(known)

    def size(self, size: int | torch.SymInt) -> Size:
        if isinstance(size, int):
            return size
        # PyTorch may have renamed a symbol after one that only a later node makes.
        found = self.translate(size.node.expr if self.knows(size.node.expr) else traced_expr(size))
        if not isinstance(found, int | Symbolic):
            raise Unsupported(f"the size {size} is not supported")
        return found

    def type(self, example: Any) -> TensorType:
        if example.layout != torch.strided:
            raise Unsupported("sparse tensors are not supported")
        shape = (*map(self.size, example.shape), *[2] * example.is_complex())
        return TensorType(part_dtype(example.dtype), shape)

    def knows(self, expr: sympy.Basic) -> bool:
        return bool(expr.free_symbols <= self.known.keys())

    def is_new(self, size: int | torch.SymInt) -> bool:
        """Whether it comes from the data that the present node reads."""
        return not (isinstance(size, int) or self.knows(traced_expr(size)))

    def range_of(self, example: Any) -> tuple[int, int]:
        """What the program asserts of an integer that comes from data."""
        lowest, highest = -UNBOUNDED, UNBOUNDED
        if isinstance(example, torch.SymInt):
            # Decomposing renames symbols, and the program's ranges may keep either name.
            node: Any = example.node
            found = [self.ranges.get(traced_expr(example)), node.shape_env.bound_sympy(node.expr)]
            for low, high in (limits(stated) for stated in found if stated is not None):
                lowest, highest = max(lowest, low), min(highest, high)
        return lowest, highest

    def learn(self, example: Any, ours: Any) -> None:
        """Note what the symbols that first appear in `example` stand for."""
        if isinstance(example, torch.Tensor) and isinstance(ours, Value):
            example, ours = example.shape, ours.shape
        if isinstance(example, list | tuple) and isinstance(ours, list | tuple):
            for pair in zip(example, ours, strict=False):
                self.learn(*pair)
        elif isinstance(example, SymNumber):
            spellings: list[Any] = [traced_expr(example), example.node.expr]
            for expr in spellings:
                # A bool from data is `Eq(u, 1)`.
                is_bool = isinstance(expr, sympy.Eq) and expr.rhs == 1
                if (symbol := expr.lhs if is_bool else expr).is_Symbol:
                    self.known.setdefault(symbol, ours)

    def conformed(self, value: Value, wanted: TensorType) -> Value:
        """`value`, with its sizes written as PyTorch writes them. A call checks that they agree."""
        for axis, (ours, theirs) in enumerate(zip(value.shape, wanted.shape, strict=True)):
            if ours != theirs and not (isinstance(ours, int) and isinstance(theirs, int)):
                self.frame.need(same(ours, theirs))
                value = self.frame.slice(value, axis, 0, theirs)
        return value

    def translate(self, expr: Any) -> Any:
        if expr in self.known:
            return self.known[expr]
        if expr.is_Symbol:
            raise Unsupported("the size of its result depends on data")
        if expr in (sympy.true, sympy.false):
            return bool(expr)
        if expr.is_Number:
            return int(expr) if expr.is_Integer else float(expr)
        c, name = self.frame, type(expr).__name__
        if name == "Piecewise":
            *cases, (result, _) = ([*map(self.translate, case.args)] for case in expr.args)
            for value, condition in reversed(cases):
                result = calculate(c, "where", condition, value, result)
            return result
        call: list[Any] = [name, *map(self.translate, expr.args)]
        match call:
            case ["CeilDiv", left, right]:
                return ceil_div(left, right)
            case ["ModularIndexing", base, divisor, modulus]:
                return calculate(c, "mod", calculate(c, "floordiv", base, divisor), modulus)
            case ["TruncToFloat", x]:
                return calculate(c, "float", calculate(c, "trunc", x))
            case [_, *operands]:
                return calculate(c, name, *operands)

    def spell(self, expr: Any) -> str:
        """`expr` as Python, in the user's names."""
        names = {
            symbol: sympy.Symbol(str(ours))
            for symbol in expr.free_symbols
            if isinstance(ours := self.known.get(symbol), int | Symbolic)
        }
        return str(_Printer(names).doprint(expr))


class _Printer(PythonPrinter):
    def __init__(self, names: Mapping[Any, Any]) -> None:
        super().__init__()
        self._names = names

    def _print_Symbol(self, expr: Any) -> str:
        name = str(self._names.get(expr, expr))
        return f"({name})" if " " in name else name


def limits(stated: Any) -> tuple[int, int]:
    """A ValueRanges, whose ends may be infinite."""
    return int(max(stated.lower, -UNBOUNDED)), int(min(stated.upper, UNBOUNDED))
