"""Decides which tensors a kernel should fetch ahead, and how fast."""

import math

from castiron._backends.cpu.kernels.tiles import Tile
from castiron._backends.cpu.targets import Target
from castiron._backends.cpu.work import Parameters
from castiron._ir.sizes import Size, ceil_div, maximum, upper
from castiron._lower.memory import Buffer

NOTHING: Parameters = {"prefetch_count": 0, "prefetch_pitch": 0}


def exceeds_l2(buffer: Buffer, target: Target) -> bool:
    """Whether it has probably left L2, which it shares with other tensors."""
    return buffer.bytes >= target.l2_bytes // 2


def far_exceeds_l2(buffer: Buffer, target: Target) -> bool:
    """Whether it is sure to have, and so repays even prefetching that has loops of its own."""
    return buffer.bytes >= 2 * target.l2_bytes


def weights(tile: Tile, rows: Size, share: float = 1) -> Parameters:
    """Fetch weights as fast as they are used up, when each serves this many rows.

    `share` is the part of them that is read from memory.
    """
    used = math.ceil(tile.microkernel.unroll * tile.microkernel.weight_bytes * tile.width * share)
    return at_rate(ceil_div(used, maximum(rows // tile.rows, 1)))


def at_rate(bytes_per_turn: Size) -> Parameters:
    count = min(-(-upper(bytes_per_turn) // 64), 4)
    return {"prefetch_count": count, "prefetch_pitch": ceil_div(bytes_per_turn, count)}
