"""Chooses the register tile of a GEMM, from a simple model of a core."""

from dataclasses import dataclass

from castiron._backends.cpu.kernels.microkernels import FLOAT32, Microkernel
from castiron._backends.cpu.targets import Target
from castiron._backends.cpu.work import Parameters
from castiron._ir.sizes import Size, lower, substitute, symbols, upper

_FEWEST_DYNAMIC_ROWS = 4
_MOST_STRIDED_ROWS_BY_LANE = 5  # each takes a register for every element, and two for its address
_LOAD_PORTS = 2
# What loads cost even when ports are free. Vectors stream from L2; rows mostly stay in L1.
_CYCLES_PER_ROW = {4: 0.08, 8: 0.08, 16: 0.2}  # by lanes
_CYCLES_PER_VECTOR = 0.25


@dataclass(frozen=True)
class Tile:
    rows: int
    vectors: int
    lanes: int
    by_lane: bool = False  # whether each row keeps its next four elements in a register
    microkernel: Microkernel = FLOAT32
    slides: bool = False  # whether neighbouring taps of a convolution share their loads

    @property
    def registers(self) -> int:
        others = self.microkernel.spare_registers + (self.rows if self.by_lane else 1)
        return (self.rows + self.microkernel.vector_registers) * self.vectors + others

    @property
    def width(self) -> int:
        return self.vectors * self.lanes

    def cycles(self, rows: int, columns: int) -> float:
        """For one step along the depth of a GEMM with this many rows and columns."""
        vectors = -(-columns // self.lanes)
        return sum(
            row_count * panel_count * self._step_cycles(m, n)
            for m, row_count in ((self.rows, rows // self.rows), (rows % self.rows, 1))
            for n, panel_count in (
                (self.vectors, vectors // self.vectors),
                (vectors % self.vectors, 1),
            )
            if m and n
        )

    def waste(self, rows: Size, columns: int) -> float:
        """Cycles for each row, summed over sizes that stand for all that `rows` can be."""
        if isinstance(rows, int):
            return self.cycles(rows, columns) / rows
        total = 0.0
        for count in _samples(rows):
            pairs, single = divmod(count % self.rows, 2)
            rest = pairs * self.cycles(2, columns) + self.cycles(single, columns)
            total += (self.cycles(count - count % self.rows, columns) + rest) / count
        return total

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

    def _step_cycles(self, rows: int, vectors: int) -> float:
        rows += -rows % self.microkernel.side
        vectors += -vectors % self.microkernel.vectors_together
        row_loads = rows / 4 if self.by_lane else rows
        loading = (row_loads + vectors) / _LOAD_PORTS
        cost = self.microkernel.cost
        unpacking = vectors * cost.vector + rows * cost.row
        busiest = max(rows * vectors * cost.product + unpacking, loading, cost.latency)
        return busiest + _CYCLES_PER_ROW[self.lanes] * rows + _CYCLES_PER_VECTOR * vectors


def choose_tile(
    rows: Size,
    columns: Size,
    target: Target,
    width: int | None = None,
    strided: bool = False,
    microkernel: Microkernel = FLOAT32,
) -> Tile:
    """`strided` says that the elements of a row do not lie side by side."""
    by_lane = target.multiplies_by_lane and microkernel is FLOAT32
    most_rows = _MOST_STRIDED_ROWS_BY_LANE if strided and by_lane else microkernel.most_rows
    vectors = -(-upper(columns) // target.lanes)
    most_vectors = microkernel.most_vectors
    # The widest panel of the widest vectors pays only where it is the whole width.
    most_vectors -= target.lanes == 16 and vectors > most_vectors and not width
    tiles = [
        Tile(m, n, target.lanes, by_lane, microkernel)
        for n in range(1, min(most_vectors, vectors) + 1)
        for m in range(min(most_rows, upper(rows)), 0, -1)
        if width in (None, n * target.lanes)
    ]
    tiles = [tile for tile in tiles if _fits(tile, target)]
    if not isinstance(rows, int):  # a low tile leaves no remainder, but loads too many weights
        tiles = [tile for tile in tiles if tile.rows >= _FEWEST_DYNAMIC_ROWS] or tiles
    return min(tiles, key=lambda tile: tile.waste(rows, upper(columns)))


def _fits(tile: Tile, target: Target) -> bool:
    """Where loads come first, each row holds its element, beside a product and the engine's own
    scratch register."""
    return tile.registers + target.loads_first * (tile.rows + 1) <= target.registers


def widest_panel(target: Target) -> int:
    """About the most outputs that a tile has, for what must be decided before it is chosen."""
    return target.lanes * target.registers // 8


def typical(size: Size) -> int:
    """A size to plan for. It is a small one, since there a poor choice costs the largest share."""
    return max(lower(size), upper(size) // 4, 1)


def _samples(size: Size) -> list[int]:
    """Its values near the lower bounds, where remainders weigh most, and on the way up."""
    found = []
    for share, offset in ((0, 0), (0, 1), (0, 2), (0.1, 0), (0.3, 0), (0.6, 0), (1, 0)):
        at = {
            s: min(s.lower + int(share * (s.upper - s.lower)) + offset, s.upper)
            for s in symbols(size)
        }
        found.append(max(upper(substitute(size, at)), 1))
    return found


def even_blocks(count: int, wanted: float, unit: int = 1) -> int:
    """A block size near `wanted`, in whole units, that leaves the last block nearly full."""
    units = -(-count // unit)
    blocks = max(round(units / max(wanted / unit, 1)), 1)
    return -(-units // blocks) * unit
