"""The builder that capture uses. It enforces what each node needs of sizes not known yet."""

import itertools
from collections.abc import Hashable, Iterator
from typing import Any

from castiron._frontends.torch.converters.registry import Context
from castiron._frontends.torch.limits import LARGEST_SIZE, Limits, is_unbounded
from castiron._ir import dynamic
from castiron._ir.conditions import always
from castiron._ir.graph import Guard, Node, Value
from castiron._ir.requirements import Requirement, fits
from castiron._ir.sizes import Size, Symbol, symbols, upper
from castiron._reference.tensors import Unsupported
from castiron._support.dtypes import DType

UNBOUNDED = 2**63 - 1


class Frame(Context):
    """Builds a method's graph or, if it has a `parent`, a branch or a loop's part."""

    def __init__(self, parent: "Frame | None" = None) -> None:
        super().__init__()
        self.whole_resizes = bool(parent and parent.whole_resizes)
        self.calls_torch = bool(parent and parent.calls_torch)
        self.limits: Limits = parent.limits if parent else Limits()
        self.guards: list[Guard] = []
        self.guarded: set[Symbol] = set()  # those that are known before the first step
        self.made: dict[Hashable, Any] = {}  # what need not be computed twice
        self._required: set[tuple[Size, bool]] = set()
        self._numbers: Iterator[int] = parent._numbers if parent else itertools.count(1)

    def append(self, node: Node) -> tuple[Value, ...]:
        shapes = (value.shape for value in (*node.inputs, *node.outputs))
        sizes = (*itertools.chain(*shapes), getattr(node.op, "start", 0))
        if not all(isinstance(size, int) for size in sizes):
            too_large = [n for x in node.outputs for n in x.shape if upper(n) > LARGEST_SIZE]
            if not all(map(self.limits.excuses, too_large)):
                raise Unsupported(
                    "a size comes from data and has no upper bound; give it one, as in "
                    "torch._check(n <= 100)"
                )
            result = node.outputs[0].shape
            needs = node.op.requires(result, *node.types)
            for requirement in (*(fits(0, size) for size in result), *needs):
                self.need(requirement)
        return super().append(node)

    def need(self, requirement: Requirement) -> None:
        self.require(requirement[0], f"the exported graph needs {requirement[1]}")

    def require(self, holds: Size, message: str, is_traced: bool = False) -> None:
        """Refuse a call for which `holds` is zero: before it starts, where that can be known."""
        if (holds, is_traced) in self._required or always(holds):
            return
        self._required.add((holds, is_traced))
        if self.guarded and symbols(holds) <= self.guarded:
            self.guards.append(Guard(holds, message, self.origin, is_traced))
        else:
            self.add(dynamic.Check(holds, message))

    def symbol(self, stem: str, lowest: int, highest: int) -> Symbol:
        return Symbol(f"{stem}{next(self._numbers)}", lowest, highest)

    def bind(
        self, number: Value, lowest: int = -UNBOUNDED, highest: int = UNBOUNDED, name: str = ""
    ) -> Size:
        """A tensor's one element, as a size."""
        if number.data is not None:
            return int(number.data.item())
        stated = lowest, highest
        lowest, highest = self.limits.narrowed(*stated)
        is_default = (lowest, highest) != stated
        symbol = Symbol(name, lowest, highest) if name else self.symbol("item", lowest, highest)
        limits = [f"{lowest} <= "] * (lowest > -UNBOUNDED) + [str(symbol)]
        limits += [f" <= {highest}"] * (highest < UNBOUNDED)
        message = f"the model needs {''.join(limits)}"
        if is_default:
            message = f"a size from data is outside {max(lowest, 0)}..{highest}. "
            message += dynamic.STATE_A_BOUND
        elif is_unbounded(symbol) and self.limits.reader not in (None, *self.limits.chosen):
            self.limits.unbounded[symbol] = self.limits.reader
        number = self.cast(self.reshape(number, ()), DType.int64)
        self.add(dynamic.Bind(symbol, message, is_default), number)
        return symbol
