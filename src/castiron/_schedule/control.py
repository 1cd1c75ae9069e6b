"""Steps that compute no tensor: they bind sizes, check them, and choose the step that runs next."""

from collections.abc import Iterator
from dataclasses import dataclass

from castiron._graph.sizes import Size
from castiron._schedule.memory import Memory


class Control:
    scratch_bytes = 0

    @property
    def tasks(self) -> Size:
        return 1

    def memories(self) -> Iterator[Memory]:
        return iter(())


@dataclass(frozen=True)
class Assign(Control):
    """Gives `symbol` a size, or the number in memory. With a `message`, its bounds are checked."""

    symbol: Size
    source: Memory | Size
    message: str = ""

    def memories(self) -> Iterator[Memory]:
        return iter([self.source] if isinstance(self.source, Memory) else [])


@dataclass(frozen=True)
class Demand(Control):
    holds: Size
    message: str


@dataclass(frozen=True, eq=False)
class Label(Control):
    """A place to jump to. Steps are joined after lowering, so their numbers are not known yet."""

    @property
    def tasks(self) -> Size:
        return 0


@dataclass(frozen=True)
class Jump(Control):
    target: Label
    unless: Memory | None = None  # a bool

    def memories(self) -> Iterator[Memory]:
        return iter([self.unless] if self.unless else [])
