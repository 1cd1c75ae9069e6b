"""Sets up the kernels of batch.h, which take one row from each call of a batch."""

from dataclasses import replace

from castiron._backends.cpu.kernels.common import CpuScheduler
from castiron._backends.cpu.work import Kernel
from castiron._ir.sizes import Size
from castiron._lower.memory import Memory, Space

MOST_CALLS = 16  # as in call.h
TILE_ROWS = 4  # it divides that, which block_quantised_batch.h relies on


def suits(s: CpuScheduler, x: Memory, rows: Size) -> bool:
    """Only a method with state gets the code: any other can take a batch as its input."""
    is_placed_alike = x.buffer.space == Space.arena and isinstance(x.offset, int)
    return bool(s.graph.state) and rows == 1 and is_placed_alike


def wrapped(single: Kernel, rows: int, scratch_bytes_per_call: int) -> Kernel:
    """It is `single` still, for a call that is alone."""
    calls = -(-MOST_CALLS // rows) * rows
    return replace(
        single,
        name=f"{single.name}_batch",
        parameters={"single": single.parameters, "rows": rows},
        scratch_bytes=max(single.scratch_bytes, calls * scratch_bytes_per_call),
        by_rows=None,
        takes_context=True,
    )
