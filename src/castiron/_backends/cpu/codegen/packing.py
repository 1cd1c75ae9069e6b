"""Writes the steps that pack a build's weights at load, as tables for reorder.h."""

import functools
import math
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from castiron._backends.cpu.codegen.spelling import block
from castiron._backends.cpu.codegen.weights import Move, Placement
from castiron._backends.cpu.kernels.constants import LIMITS
from castiron._format.bundle import Packer, Release
from castiron._lower.reorder import Reorder, reorders
from castiron._support.dtypes import DType

SOURCE = (Path(__file__).parents[1] / "kernels" / "reorder.c").read_text("utf-8")

_TASK_BYTES = 64 << 10
_STEP_BYTES = 8 << 20  # so that little is in memory twice
_LEAST_RELEASED = 256 << 10  # as `system_zero` has it
_DTYPES = {dtype.numpy: dtype for dtype in DType}


def write_packer(placement: Placement, first_step: int) -> tuple[Packer, list[str]]:
    """Returns the body of a C function too, which runs a `task` of these steps."""
    tables, steps, written = _Tables(), [0], 0
    last_readers = {}
    for move in placement.moves:
        if written >= _STEP_BYTES:
            steps.append(tables.task_count)
            written = 0
        last_readers[move.stored.offset] = len(steps) - 1
        written += tables.add(move)
    releases = _releases(placement.unread, last_readers)
    packer = Packer(placement.made_bytes, first_step, len(steps), releases)
    body = [
        *tables.definitions(),
        *_array("int64_t first_tasks", [*steps, tables.task_count]),
        "const reorder_tables tables = {context, reorders, loops, offsets, matrices, first_tasks, "
        f"{len(tables.reorders)}}};",
        f"return reorder_step(&tables, step - {first_step}, task);",
    ]
    return packer, body


def _releases(unread: Iterable[range], last_readers: Mapping[int, int]) -> tuple[Release, ...]:
    joined: list[Release] = []
    for span in unread:
        release = Release(last_readers.get(span.start, 0), span.start, len(span))
        if (
            joined
            and (last := joined[-1]).step == release.step
            and last.offset + last.bytes == span.start
        ):
            release = replace(joined.pop(), bytes=span.stop - last.offset)
        joined.append(release)
    return tuple(x for x in joined if x.bytes >= _LEAST_RELEASED)


class _Pool(list[object]):
    """An array in which equal runs of entries stand once."""

    def __init__(self) -> None:
        self._starts: dict[Hashable, int] = {}

    def add(self, entries: Iterable[object]) -> int:
        if (run := tuple(entries)) not in self._starts:
            self._starts[run] = len(self)
            self.extend(run)
        return self._starts[run]


class _Tables:
    def __init__(self) -> None:
        self.reorders: list[str] = []
        self.loops, self.offsets, self.matrices = _Pool(), _Pool(), _Pool()
        self.task_count = 0

    def add(self, move: Move) -> int:
        """Returns about how many bytes it writes."""
        part = move.part
        old = _window(move.stored.offsets, move.stored.channels, move.channels)
        new = _window(part.offsets, part.channels, move.channels)
        fields: dict[str, object] = {}
        if part.is_copy:
            nests, item_bytes = reorders(old, new, part.dtype.itemsize), 1
        else:
            if part.transform is None:
                matrix, taps, points = np.ones((1, 1)), np.zeros(1, int), np.zeros(1, int)
            else:
                matrix, points, new = part.transform, new[-1], new[:-1]
                taps, old = functools.reduce(np.add.outer, old[len(new) :]), old[: len(new)]
            assert taps.size <= LIMITS["MOST_TRANSFORMED_TAPS"]
            nests, item_bytes = reorders(old, new), len(points) * part.dtype.itemsize
            fields |= {
                "conversion": f"{_DTYPES[part.source.dtype]}_TO_{part.dtype}".upper(),
                "taps": taps.size,
                "points": points.size,
                "places": self.offsets.add([*taps.reshape(-1).tolist(), *points.tolist()]),
                "matrix": self.matrices.add(float(x).hex() for x in matrix.flat),
            }
        return sum(self._add_reorder(nest, move, item_bytes, fields) for nest in nests)

    def definitions(self) -> Iterator[str]:
        yield from _array("reorder reorders", self.reorders)
        yield from _array("reorder_loop loops", self.loops)
        yield from _array("int64_t offsets", self.offsets)
        yield from _array("double matrices", self.matrices)

    def _add_reorder(
        self, nest: Reorder, move: Move, item_bytes: int, fields: dict[str, object]
    ) -> int:
        size, turns = math.prod(x.count for x in nest.loops) * item_bytes, nest.loops[0].count
        task_turns = -(-turns * _TASK_BYTES // size)
        loops = [
            f"{{{x.count}, {x.from_pitch}, {x.to_pitch}, "
            f"{self.offsets.add(n for pair in x.offsets for n in pair) if x.offsets else -1}}}"
            for x in nest.loops
        ]
        fields = fields | {
            "from": move.stored.offset + nest.start[0],
            "to": move.offset + nest.start[1],
            "first_task": self.task_count,
            "task_turns": task_turns,
            "first_loop": self.loops.add(loops),
            "depth": len(loops),
        }
        self.reorders.append("{" + ", ".join(f".{k} = {v}" for k, v in fields.items()) + "}")
        self.task_count += -(-turns // task_turns)
        return size


def _window(offsets: Sequence[np.ndarray], has: range, wanted: range) -> list[np.ndarray]:
    channels = offsets[1][wanted.start - has.start : wanted.stop - has.start]
    return [offsets[0], channels, *offsets[2:]]


def _array(declaration: str, entries: Sequence[object]) -> list[str]:
    """C has no empty arrays."""
    *lines, _ = block(f"static const {declaration}[] =", (f"{x}," for x in entries or [0]))
    return [*lines, "};"]
