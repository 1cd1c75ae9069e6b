"""Chooses a GEMM's tile, pipeline and split-K, by a model of their time in cycles."""

import itertools
from dataclasses import dataclass

from castiron._backends.cpu.kernels.tiles import typical
from castiron._backends.cuda.kernels.common import CHUNK, result_bytes, row_bytes
from castiron._backends.cuda.target import MOST_SHARED_BYTES, MULTIPROCESSORS, WARP
from castiron._ir.sizes import Size, ceil_div, upper

# Rows and columns of a block, and the warps along each.
SHAPES = (
    (128, 128, 2, 4),
    (128, 64, 2, 2),
    (64, 64, 2, 2),
    (128, 32, 4, 1),
    (64, 32, 2, 2),
    (32, 64, 2, 2),
    (32, 32, 2, 2),
    (128, 16, 4, 1),
    (64, 16, 4, 1),
    (16, 64, 1, 4),
)
_DEPTHS = (2, 4, 8)
_SPLITS = (1, 2, 3, 4, 6, 8, 12, 16)
_MOST_STAGES = 4

# For one multiprocessor, from NVIDIA's figures for the A100. None has been measured by us.
_GLOBAL_BYTES, _SHARED_BYTES = 40, 128  # in a cycle
_MULTIPLY_ADDS = {True: 1024, False: 64}  # in a cycle, of halves and of floats
_LATENCY, _TURN, _JOINING = 600, 100, 1500  # cycles
_SHARED_ROOM, _MOST_RESIDENT = 164 << 10, 4


@dataclass(frozen=True)
class Tile:
    rows: int
    columns: int
    warp_rows: int
    warp_columns: int
    depth: int  # in chunks
    stages: int
    splits: int

    @property
    def threads(self) -> int:
        return self.warp_rows * self.warp_columns * WARP

    @property
    def shared_bytes(self) -> int:
        stages = self.stages * (self.rows + self.columns) * row_bytes(self.depth)
        return max(stages, result_bytes(self.rows, self.columns) + CHUNK)

    def count(self, rows: Size, columns: Size) -> Size:
        return ceil_div(rows, self.rows) * ceil_div(columns, self.columns)


def choose_tile(matrices: Size, rows: Size, columns: Size, chunks: Size, halves: bool) -> Tile:
    def cycles(tile: Tile) -> float:
        tiles = upper(tile.count(typical(rows), typical(columns))) * typical(matrices)
        return _cycles(tile, tiles, typical(chunks), halves)

    candidates = []
    for shape, depth, splits in itertools.product(SHAPES, _DEPTHS, _SPLITS):
        steps = -(-upper(chunks) // (depth * splits))
        choices = range(min(max(steps + 1, 2), _MOST_STAGES), 1, -1)
        tiles = (Tile(*shape, depth, stages, splits) for stages in choices)
        tile = next(x for x in tiles if x.shared_bytes <= MOST_SHARED_BYTES)
        blocks = upper(tile.count(rows, columns) * matrices) * splits
        if splits == 1 or (steps > 1 and blocks <= 4 * MULTIPROCESSORS):
            candidates.append(tile)
    return min(candidates, key=cycles)


def _cycles(tile: Tile, tiles: int, chunks: int, halves: bool) -> float:
    area, depth = tile.rows * tile.columns, tile.depth * CHUNK
    loading = (tile.rows + tile.columns) * depth / _GLOBAL_BYTES
    reading = (tile.rows * tile.warp_columns + tile.columns * tile.warp_rows) * depth
    multiplying = area * depth / (2 if halves else 4) / _MULTIPLY_ADDS[halves]
    step = max(loading, reading * (1 if halves else 4) / _SHARED_BYTES, multiplying)
    steps = -(-chunks // (tile.depth * tile.splits))
    storing = 4 * area / _GLOBAL_BYTES
    joining = _JOINING + storing * tile.splits if tile.splits > 1 else 0

    # Blocks that share a multiprocessor hide each other's waits, but not each other's work.
    blocks = -(-tiles * tile.splits // MULTIPROCESSORS)
    resident = min(_SHARED_ROOM // tile.shared_bytes, _MOST_RESIDENT)
    alone = _LATENCY + steps * max(step + _TURN, _LATENCY / (tile.stages - 1)) + storing
    return max(blocks * (steps * step + storing), -(-blocks // resident) * alone) + joining
