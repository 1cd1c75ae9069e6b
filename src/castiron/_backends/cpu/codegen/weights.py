"""Decides what a file stores of each weight, and what each build packs from that at load."""

import copy
import itertools
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
import xxhash

from castiron._format.bundle import Blob
from castiron._lower.arena import aligned
from castiron._lower.memory import Buffer
from castiron._lower.packing import Packing, Part, indices, pack
from castiron._lower.reorder import packed_bytes
from castiron._support import spill

_MOST_PADDING = 1 / 16  # of a packing that is stored as it is
_FEW_BYTES = 256  # about what it takes to describe a reorder


@dataclass(frozen=True, eq=False)
class Block:
    """A packing among the stored weights."""

    offset: int
    bytes: int
    parts: int


@dataclass(frozen=True, eq=False)
class Stored:
    """Some channels of a weight. Its `offsets` are as in a `Part`, and count from the block."""

    block: Block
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
    spent: set[Block] = field(default_factory=set)  # no call reads them, and moves copy them whole


class WeightStore:
    """The weights of all of a file's builds, in the order of their first use.

    The first packing of a weight is stored as it is, unless that would be much larger than the
    weight. So the first build reads most of its weights in place.
    """

    def __init__(self, packs_at_load: bool = True) -> None:
        self.packs_at_load = packs_at_load
        self.blob = Blob(0)
        self._offsets: dict[bytes, int] = {}  # by the digest of the bytes, and of their packing
        self._stored: dict[bytes, tuple[Stored, ...]] = {}  # by the digest of a weight
        self._digests: dict[int, bytes] = {}  # of one build's weights, by their identity
        self._spill = spill.SpillStore()

    def copy(self) -> "WeightStore":
        other = copy.copy(self)
        other._offsets, other._stored = dict(self._offsets), dict(self._stored)
        return other

    def place(self, buffers: Sequence[Buffer], can_pack: bool = True) -> Placement:
        """Stores what is new. For a build that cannot pack at load, that is all that it reads."""
        self._digests = {}
        placement, made = Placement(), dict[bytes, int]()
        for buffer in buffers:
            if (packing := buffer.packing) is None:
                placement.offsets[buffer] = self._add(bytes_of(buffer))
                continue
            key = self._key(packing)
            must_store = not (can_pack and self.packs_at_load)
            if key not in self._offsets and (must_store or self._is_worth_storing(packing)):
                self._add_packing(packing)
            if key in self._offsets:
                placement.offsets[buffer] = self._offsets[key]
                continue
            if key not in made:
                made[key] = placement.made_bytes
                placement.made_bytes += aligned(packing.bytes)
                placement.moves += (
                    x for part in packing.parts for x in self._moves(part, made[key])
                )
            placement.offsets[buffer] = made[key]
            placement.made.add(buffer)
        read = {at for buffer, at in placement.offsets.items() if buffer not in placement.made}
        # Different packings can have the same bytes, and then share an offset.
        users = Counter([*read, *(x.offset for x in {x.stored.block for x in placement.moves})])
        placement.spent = {x for x in _copied_whole(placement.moves) if users[x.offset] == 1}
        return placement

    def _is_worth_storing(self, packing: Packing) -> bool:
        new = sum(part.source_bytes for part in packing.parts if not self._holding(part))
        return packing.bytes <= new * (1 + _MOST_PADDING) + _FEW_BYTES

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
        block = Block(offset, packing.bytes, len(packing.parts))
        for part in packing.parts:
            if part.is_copy and not self._holding(part):
                key, stored = self._digest(part.source), Stored(block, part.offsets, part.channels)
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


def _digest_of(array: np.ndarray) -> bytes:
    hashed = xxhash.xxh3_128(f"{array.shape} {array.dtype}".encode())
    hashed.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
    return hashed.digest()


def _overlap(a: range, b: range) -> range:
    return range(max(a.start, b.start), min(a.stop, b.stop))


def _gaps(whole: range, taken: Iterable[range]) -> list[range]:
    ends = [whole.start, *sorted(end for x in taken for end in (x.start, x.stop)), whole.stop]
    return [x for x in itertools.starmap(range, zip(ends[::2], ends[1::2], strict=True)) if x]


def _copied_whole(moves: Iterable[Move]) -> list[Block]:
    copied: defaultdict[Stored, set[int]] = defaultdict(set)
    for move in (x for x in moves if x.part.is_copy):
        copied[move.stored].update(move.channels)
    parts = Counter(x.block for x, channels in copied.items() if len(channels) == len(x.channels))
    return [block for block, count in parts.items() if count == block.parts]
