"""Chooses the register tile of a matrix product, from a simple model of a core."""

from dataclasses import dataclass

from castiron._graph.sizes import Size, upper
from castiron._schedule.plan import Parameters
from castiron._toolchain.targets import Target

_MOST_ROWS, _MOST_VECTORS = 12, 5
_FMA_PORTS = _LOAD_PORTS = 2
_FMA_LATENCY = 4
# What loads cost even when ports are free. Vectors stream from the second cache; rows mostly stay
# in the first.
_CYCLES_PER_ROW, _CYCLES_PER_VECTOR = 0.08, 0.25


@dataclass(frozen=True)
class Tile:
    rows: int
    vectors: int
    lanes: int

    @property
    def width(self) -> int:
        return self.vectors * self.lanes

    def cycles(self, rows: int, columns: int) -> float:
        """For one step along the depth of a product with this many rows and columns."""
        vectors = -(-columns // self.lanes)
        return sum(
            row_count * panel_count * _step_cycles(m, n)
            for m, row_count in ((self.rows, rows // self.rows), (rows % self.rows, 1))
            for n, panel_count in (
                (self.vectors, vectors // self.vectors),
                (vectors % self.vectors, 1),
            )
            if m and n
        )

    def parameters(self, rows: Size, columns: Size) -> Parameters:
        """The kernels' fields for this tile and its remainders."""
        spare = columns % self.width
        is_static = isinstance(rows, int)
        return {
            "rows": self.rows,
            "vectors": self.vectors,
            "short_rows": rows % self.rows if is_static else 2 * (self.rows > 2),
            "single_rows": not is_static,
            "short_vectors": -(-spare // self.lanes) if isinstance(spare, int) else self.vectors,
        }


def choose_tile(rows: Size, columns: Size, target: Target, width: int | None = None) -> Tile:
    tiles = [
        Tile(m, n, target.lanes)
        for n in range(1, min(_MOST_VECTORS, -(-upper(columns) // target.lanes)) + 1)
        for m in range(min(_MOST_ROWS, upper(rows)), 0, -1)
        if m * n + n + 1 <= target.registers and width in (None, n * target.lanes)
    ]
    return min(tiles, key=lambda tile: tile.cycles(upper(rows), upper(columns)))


def prefetching(row_bytes: int, reuses: int) -> Parameters:
    """Fetch weights as fast as they are used up, when each row serves `reuses` tiles."""
    per_four_rows = -(-4 * row_bytes // reuses)
    count = min(-(-per_four_rows // 64), 4)
    return {"prefetch_count": count, "prefetch_pitch": -(-per_four_rows // count)}


NO_PREFETCHING: Parameters = {"prefetch_count": 0, "prefetch_pitch": 0}


def even_blocks(count: int, wanted: float, unit: int = 1) -> int:
    """A block size near `wanted`, in whole units, that leaves the last block nearly full."""
    units = -(-count // unit)
    blocks = max(round(units / max(wanted / unit, 1)), 1)
    return -(-units // blocks) * unit


def _step_cycles(rows: int, vectors: int) -> float:
    busiest = max(rows * vectors / _FMA_PORTS, (rows + vectors) / _LOAD_PORTS, _FMA_LATENCY)
    return busiest + _CYCLES_PER_ROW * rows + _CYCLES_PER_VECTOR * vectors
