"""What a step does in a GPU's plan: it launches loops or a kernel, or else works on the host."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from castiron._backends.cpu import work as cpu
from castiron._ir.sizes import Size, Symbol, ceil_div, product, round_up, upper
from castiron._lower.arena import ALIGNMENT
from castiron._lower.control import DelegateCall
from castiron._lower.loops import Expr, Load, Loops, Number, Store, walk
from castiron._lower.memory import Memory, View
from castiron._lower.requests import Nest
from castiron._support.dtypes import DType


def loads_of(stores: Sequence[Store]) -> Iterator[Load]:
    roots = (x for store in stores for x in (store.value, Number(DType.int64, store.index)))
    return (x for x in walk(roots) if isinstance(x, Load))


class Launch:
    tasks: Size = 1
    scratch_bytes = 0
    stores: tuple[Store, ...]

    def reads(self) -> Iterator[Memory]:
        return (load.memory for load in loads_of(self.stores))

    def writes(self) -> Iterator[Memory]:
        return (store.memory for store in self.stores)

    def memories(self) -> Iterator[Memory]:
        yield from (*self.reads(), *self.writes())


@dataclass(frozen=True)
class Grid(Launch):
    """A team of threads for each point of the `outer` loops.

    Its members share the `inner` loops, and the reductions outside those. A team of one walks the
    inner loops in order.
    """

    outer: Loops
    inner: Loops
    stores: tuple[Store, ...]
    threads: int = 0
    team: int = 1
    is_interleaved: bool = False  # whether neighbouring threads are in neighbouring teams
    is_ordered: bool = False

    @staticmethod
    def of(nest: Nest) -> "Grid":
        """It has yet to be mapped to threads."""
        serial = nest.serial or ()
        outer = [loop for loop in nest.counts.items() if loop[0] not in serial]
        inner = [(index, nest.counts[index]) for index in serial]
        return Grid(outer, inner, nest.stores, is_ordered=nest.serial is not None)

    @property
    def points(self) -> Size:
        return product(count for _, count in self.outer)

    @property
    def blocks(self) -> Size:
        return ceil_div(self.points, self.threads // self.team)

    @property
    def shared_bytes(self) -> int:
        return 8 * self.threads * (self.team > 1)  # for `exchange`

    def __str__(self) -> str:
        return f"{self.blocks} blocks of {self.threads} threads, in teams of {self.team}"


@dataclass(frozen=True)
class Pointer:
    memory: Memory
    offset: Size = 0  # it may depend on the kernel's `matrix`


@dataclass(frozen=True)
class KernelEpilogue:
    """Stores a strip: the results at neighbouring columns of one row."""

    matrix: Symbol
    row: Symbol
    strip: Symbol
    accumulators: tuple[Expr, ...]
    stores: tuple[Store, ...]
    by_rows: bool

    @property
    def width(self) -> int:
        return len(self.accumulators)

    @property
    def parameters(self) -> cpu.Parameters:
        return {"width": self.width, "by_rows": self.by_rows}


@dataclass(frozen=True)
class SplitK:
    """The memory in which the blocks of a tile join their sums."""

    partials: Pointer
    tiles: Size  # of one matrix


@dataclass(frozen=True)
class Kernel(Launch):
    """Calls of `<name>_block` in `<name>.h`, with a `<name>` struct of `parameters`."""

    name: str
    parameters: cpu.Parameters
    operands: tuple[Pointer | SplitK | None, ...]
    epilogue: KernelEpilogue
    matrices: Size
    blocks_each: Size
    threads: int
    shared_bytes: int = 0

    @property
    def stores(self) -> tuple[Store, ...]:  # type: ignore[override]
        return self.epilogue.stores

    @property
    def blocks(self) -> Size:
        return self.matrices * self.blocks_each

    @property
    def counters(self) -> int:
        return sum(upper(self.matrices * x.tiles) for x in self.operands if isinstance(x, SplitK))

    def reads(self) -> Iterator[Memory]:
        yield from (x.memory for x in self.operands if isinstance(x, Pointer))
        yield from super().reads()

    def writes(self) -> Iterator[Memory]:
        yield from (x.partials.memory for x in self.operands if isinstance(x, SplitK))
        yield from super().writes()

    def __str__(self) -> str:
        return f"{self.blocks} blocks of {self.threads} threads: {self.parameters}"


@dataclass(frozen=True)
class OnHost:
    """Work on copies of dense operands, which lie in the host's scratch."""

    work: cpu.Kernel | DelegateCall
    inputs: tuple[View, ...]
    outputs: tuple[View, ...]
    tasks = 1

    @property
    def rooms(self) -> dict[Memory, int]:
        """The bytes of each copy, in order."""
        views = sorted(self.inputs + self.outputs, key=lambda view: upper(bytes_of(view)))
        return {view.memory: upper(round_up(bytes_of(view), ALIGNMENT)) for view in views}

    @property
    def first_room(self) -> int:
        """Where the copies start, after the work's own scratch."""
        return upper(round_up(self.work.scratch_bytes, ALIGNMENT))

    @property
    def scratch_bytes(self) -> int:
        return self.first_room + sum(self.rooms.values())

    def memories(self) -> Iterator[Memory]:
        return self.work.memories()


def bytes_of(view: View) -> Size:
    return product(view.shape) * view.dtype.itemsize
