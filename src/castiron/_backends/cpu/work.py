"""What a step does on a CPU: a tiled loop nest, a kernel's call, or several fused by lines."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import TypeAlias

from castiron._ir.sizes import Size, Symbol, ceil_div, product
from castiron._lower.loops import Load, Store, walk
from castiron._lower.memory import Buffer, Memory, View

Parameters: TypeAlias = Mapping[str, "Size | float | str | Parameters"]  # a str is a name in C


@dataclass(frozen=True)
class Loop:
    index: Symbol
    count: Size
    chunk: int  # iterations in one task


@dataclass(frozen=True)
class TiledNest:
    """Loops, outermost first, around stores. A task runs one chunk of each loop."""

    loops: tuple[Loop, ...]
    stores: tuple[Store, ...]
    vectorised: bool  # whether the last loop steps by vectors
    transposing: bool  # whether the one before it steps by squares, to feed loads that run along it
    ordered: bool = False  # whether iterations depend on earlier ones, so that its chunks must stay
    scratch_bytes = 0

    @property
    def tasks(self) -> Size:
        return product(ceil_div(loop.count, loop.chunk) for loop in self.loops)

    def __str__(self) -> str:
        return ", ".join(f"{x.count} by {x.chunk}" for x in self.loops)

    def memories(self) -> Iterator[Memory]:
        return (x.memory for x in walk(self.stores) if isinstance(x, Load))


@dataclass(frozen=True)
class KernelEpilogue:
    group: Symbol
    pixel: Symbol
    channel: Symbol
    store: Store
    to: View
    prefetched: frozenset[Buffer]
    is_rough: bool = False  # whether SiLU may have only 12 bits


@dataclass(frozen=True)
class RowWindow:
    """Which input rows each output row reads."""

    images: int
    input_height: int
    output_height: int
    span: int = 1
    stride: int = 1
    padding: int = 0

    @property
    def input_rows(self) -> int:
        return self.images * self.input_height

    @property
    def output_rows(self) -> int:
        return self.images * self.output_height


@dataclass(frozen=True)
class ByRows:
    """How a kernel can be line-buffered."""

    pixels: int
    # Whether the first operand's n-th part is all that the n-th pixel, or input row, stands for.
    reads_evenly: bool
    # The parameters to change, from the pixels in a row and the rows in the input's ring, if any.
    parameters: Callable[[int, int], Parameters]
    window: RowWindow | None = None


@dataclass(frozen=True)
class Kernel:
    """A call of `<name>_task` in `<name>.h`, with a `<name>` struct of `parameters`."""

    name: str
    parameters: Parameters
    operands: tuple[Memory, ...]  # its input first
    epilogue: KernelEpilogue | None  # without one, it writes its last operands itself
    tasks: Size
    scratch_bytes: int = 0
    by_rows: ByRows | None = None
    written: int = 1  # how many operands that is
    takes_context: bool = False  # after its scratch, in place of the previous task

    def __str__(self) -> str:
        return str(self.parameters)

    def memories(self) -> Iterator[Memory]:
        yield from self.operands
        if self.epilogue:
            yield from (x.memory for x in walk([self.epilogue.store]) if isinstance(x, Load))


@dataclass(frozen=True)
class RowBuffer:
    """Where in scratch a step keeps `rows` rows of a tensor, each of `length` elements."""

    offset: int
    length: int
    rows: int
    is_ring: bool  # whether the window reads it, and so finds its rows by itself


@dataclass(frozen=True)
class LineBuffered:
    """Stages with one task for each row: `before` the window, and the window and those `after`."""

    before: tuple[TiledNest | Kernel, ...]
    after: tuple[TiledNest | Kernel, ...]
    window: RowWindow
    buffers: Mapping[Buffer, RowBuffer]
    scratch_bytes: int

    @property
    def tasks(self) -> Size:
        return self.window.output_rows

    def __str__(self) -> str:
        return f"{self.window}, {self.scratch_bytes} bytes of scratch"

    def memories(self) -> Iterator[Memory]:
        used = (memory for work in self.before + self.after for memory in work.memories())
        return (memory for memory in used if memory.buffer not in self.buffers)
