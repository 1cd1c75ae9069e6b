"""Decides what a file stores of each weight, and what each build packs from that at load."""

import copy
import itertools
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import xxhash

from castiron._format.bundle import Blob
from castiron._lower.arena import aligned
from castiron._lower.memory import Buffer
from castiron._lower.packing import Packing, Part, indices, pack
from castiron._lower.reorder import packed_bytes
from castiron._support import spill
from castiron._support.dtypes import DType

_MOST_PADDING = 1 / 16  # of a packing that is stored as it is
_FEW_BYTES = 256  # about what it takes to describe a reorder


@dataclass(frozen=True, eq=False)
class Stored:
    """Some channels of a weight. Its `offsets` are as in a `Part`, and count from `offset`."""

    offset: int
    offsets: tuple[np.ndarray, ...]
    channels: range


@dataclass(frozen=True)
class Move:
    """Fills some channels of a part of the packing that is made at `offset`."""

    stored: Stored
    part: Part
    channels: range
    offset: int


@dataclass
class Placement:
    """Where one build finds its weights."""

    offsets: dict[Buffer, int] = field(default_factory=dict)
    made: set[Buffer] = field(default_factory=set)  # those that it packs at load
    made_bytes: int = 0
    moves: list[Move] = field(default_factory=list)
    unread: list[range] = field(default_factory=list)  # stored bytes that no call reads


class WeightStore:
    """The weights of all of a file's builds, in the order of their first use.

    The first packing of a weight is stored as it is, unless that would be much larger than the
    weight. So the first build reads most of its weights in place.

    Kernels take float32 weights even from a model in `halves`. Those are stored as the model has
    them, and widened at load.
    """

    def __init__(self, packs_at_load: bool = True, halves: Collection[DType] = ()) -> None:
        self.packs_at_load, self.halves = packs_at_load, halves
        self.blob = Blob(0)
        self._offsets: dict[bytes, int] = {}  # by the digest of the bytes, and of their packing
        self._stored: dict[bytes, tuple[Stored, ...]] = {}  # by the digest of a weight
        self._digests: dict[int, bytes] = {}  # of one build's weights, by their identity
        self._narrowed: dict[int, np.ndarray] = {}  # likewise
        self._spill = spill.SpillStore()

    def copy(self) -> "WeightStore":
        other = copy.copy(self)
        other._offsets, other._stored = dict(self._offsets), dict(self._stored)
        return other

    def place(self, buffers: Sequence[Buffer], can_pack: bool = True) -> Placement:
        """Stores what is new. For a build that cannot pack at load, that is all that it reads."""
        self._digests, self._narrowed = {}, {}
        must_store = not (can_pack and self.packs_at_load)
        placement, lacking = Placement(), defaultdict[bytes, list[Buffer]](list)
        for buffer in buffers:
            if (packing := buffer.packing) is None:
                placement.offsets[buffer] = self._add(bytes_of(buffer))
                continue
            key = self._key(packing)
            if key not in self._offsets and (must_store or self._is_worth_storing(packing)):
                self._add_packing(packing)
            if key in self._offsets:
                placement.offsets[buffer] = self._offsets[key]
            else:
                lacking[key].append(buffer)
        read = set(placement.offsets.values())

        # What only they need is stored last, where releasing it breaks no other weights' pages.
        for alike in lacking.values():
            packing, offset = alike[0].packing, placement.made_bytes
            assert packing
            placement.made_bytes += aligned(packing.bytes)
            for part in map(self._narrowest, packing.parts):
                placement.moves += self._moves(part, offset)
            placement.offsets |= dict.fromkeys(alike, offset)
            placement.made.update(alike)
        pieces = ((at, data) for at, data in self.blob.pieces if at not in read)
        placement.unread = [range(at, at + aligned(data.nbytes)) for at, data in pieces]
        return placement

    def _is_worth_storing(self, packing: Packing) -> bool:
        # A transform may read only some taps, and so be smaller than the weight that it needs.
        parts = (self._narrowest(part) for part in packing.parts if part.transform is None)
        new = sum(part.source_bytes for part in parts if not self._holding(part))
        return packing.bytes <= new * (1 + _MOST_PADDING) + _FEW_BYTES

    def _narrowest(self, part: Part) -> Part:
        weight = part.source
        if not self.halves or weight.dtype != np.float32 or self._holding(part):
            return part
        if id(weight) not in self._narrowed:
            exact = (x for x in (_exactly(weight, half) for half in self.halves) if x is not None)
            self._narrowed[id(weight)] = next(map(self._spill.put, exact), weight)
        return replace(part, source=self._narrowed[id(weight)])

    def _holding(self, part: Part) -> list[Stored]:
        stored = self._stored.get(self._digest(part.source), ())
        return [x for x in stored if _overlap(x.channels, part.channels)]

    def _moves(self, part: Part, offset: int) -> Iterator[Move]:
        for gap in _gaps(part.channels, [x.channels for x in self._holding(part)]):
            # With the outputs innermost, it shares whole runs with a panel of any width.
            outputs, channels, *taps = indices((len(part.source), len(gap), *part.source.shape[2:]))
            self._add_packing(pack(part.source, *taps, channels, outputs, first=gap.start))
        for stored in self._holding(part):
            yield Move(stored, part, _overlap(stored.channels, part.channels), offset)

    def _add_packing(self, packing: Packing) -> None:
        offset = self._offsets[self._key(packing)] = self._add(
            self._spill.put(packed_bytes(packing))
        )
        for part in packing.parts:
            if part.is_copy and not self._holding(part):
                key, stored = self._digest(part.source), Stored(offset, part.offsets, part.channels)
                self._stored[key] = (*self._stored.get(key, ()), stored)

    def _add(self, data: np.ndarray) -> int:
        key, blob = xxhash.xxh3_128_digest(data.data), self.blob
        if key not in self._offsets:
            self._offsets[key] = blob.size
            self.blob = Blob(blob.size + aligned(data.nbytes), (*blob.pieces, (blob.size, data)))
        return self._offsets[key]

    def _key(self, packing: Packing) -> bytes:
        hashed = xxhash.xxh3_128(b"packing %d" % packing.bytes)
        for part in packing.parts:
            hashed.update(self._digest(part.source) + f"{part.first} {part.dtype}".encode())
            for array in (*part.offsets, *([] if part.transform is None else [part.transform])):
                hashed.update(_digest_of(array))
        return hashed.digest()

    def _digest(self, weight: np.ndarray) -> bytes:
        if id(weight) not in self._digests:
            self._digests[id(weight)] = _digest_of(weight)
            spill.release()
        return self._digests[id(weight)]


def bytes_of(buffer: Buffer) -> np.ndarray:
    assert buffer.data is not None
    return np.ascontiguousarray(buffer.data).reshape(-1).view(np.uint8)


def _exactly(weight: np.ndarray, half: DType) -> np.ndarray | None:
    if not np.isfinite(weight).all():
        return None
    if half is DType.bfloat16:
        bits = weight.view(np.uint32)
        return None if (bits & 0xFFFF).any() else (bits >> 16).astype(half.numpy)
    with np.errstate(over="ignore"):
        halves = weight.astype(half.numpy)
    return halves if np.array_equal(halves, weight) else None


def _digest_of(array: np.ndarray) -> bytes:
    hashed = xxhash.xxh3_128(f"{array.shape} {array.dtype}".encode())
    hashed.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
    return hashed.digest()


def _overlap(a: range, b: range) -> range:
    return range(max(a.start, b.start), min(a.stop, b.stop))


def _gaps(whole: range, taken: Iterable[range]) -> list[range]:
    ends = [whole.start, *sorted(end for x in taken for end in (x.start, x.stop)), whole.stop]
    return [x for x in itertools.starmap(range, zip(ends[::2], ends[1::2], strict=True)) if x]
