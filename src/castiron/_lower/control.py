"""Steps with no loops of their own: they bind sizes, check them, jump, or call a delegate."""

from collections.abc import Iterator
from dataclasses import dataclass

from castiron._ir.sizes import Size
from castiron._lower.memory import Memory, View


class Control:
    tasks: Size = 1
    scratch_bytes = 0

    def __str__(self) -> str:
        return type(self).__name__

    def memories(self) -> Iterator[Memory]:
        return iter(())


@dataclass(frozen=True)
class Assign(Control):
    """Gives `symbol` a size, or the number in memory. With a `message`, its bounds are checked."""

    symbol: Size
    source: Memory | Size
    message: str = ""
    blames_inputs: bool = True  # rather than the layer

    def memories(self) -> Iterator[Memory]:
        return iter([self.source] if isinstance(self.source, Memory) else [])


@dataclass(frozen=True)
class Assert(Control):
    holds: Size
    message: str
    blames_inputs: bool = True


@dataclass(frozen=True, eq=False)
class Label(Control):
    """A place to jump to. Steps are joined after lowering, so their numbers are not known yet."""

    tasks = 0


@dataclass(frozen=True)
class Jump(Control):
    target: Label
    unless: Memory | Size = 0  # a bool, or a size that is not 0

    def memories(self) -> Iterator[Memory]:
        return iter([self.unless] if isinstance(self.unless, Memory) else [])


@dataclass(frozen=True, kw_only=True)
class Next(Jump):
    """Ends a counted loop's turn: adds 1 to `index`, and jumps back while that is below `count`."""

    index: Size
    count: Size


@dataclass(frozen=True)
class DelegateCall(Control):
    """Has a delegate run a region, on dense operands."""

    region: tuple[str, bytes]
    inputs: tuple[View, ...]
    outputs: tuple[View, ...]

    def memories(self) -> Iterator[Memory]:
        return (view.memory for view in self.inputs + self.outputs)
