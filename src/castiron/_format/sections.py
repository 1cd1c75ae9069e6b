"""The outer layer of a file: a header, a directory, and tagged sections with their checksums."""

import mmap
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import xxhash

from castiron._format import records
from castiron._format.bundle import Blob
from castiron._format.tables import directory
from castiron._support import spill

_HUGE_PAGE = 2 << 20


@dataclass(frozen=True)
class Section:
    tag: bytes
    contents: Blob
    required: bool = True  # a runtime that does not know the tag must refuse the file


def blob_of(data: bytes | memoryview) -> Blob:
    return Blob(len(data), ((0, np.frombuffer(data, np.uint8)),))


def allocate(size: int) -> memoryview:
    """Zeroed memory that the runtime can borrow: aligned, and in huge pages if it can fill one."""
    if sys.platform != "linux" or size < _HUGE_PAGE // 2:
        # Windows has no fork to keep it from, and would count a private copy twice.
        access = mmap.ACCESS_WRITE if sys.platform == "win32" else mmap.ACCESS_COPY
        return memoryview(mmap.mmap(-1, max(size, 1), access=access))[:size]
    pages = mmap.mmap(-1, _round_up(size, _HUGE_PAGE) + _HUGE_PAGE, access=mmap.ACCESS_COPY)
    try:
        pages.madvise(mmap.MADV_HUGEPAGE)
    except OSError:
        return memoryview(pages)[:size]  # this kernel has none
    lead = -np.frombuffer(pages, np.uint8).ctypes.data % _HUGE_PAGE
    return memoryview(pages)[lead : lead + size]


def join_sections(sections: Sequence[Section]) -> memoryview:
    """The file that holds `sections`. Each piece is copied once, straight to its place."""
    end = records.HEADER.size + len(sections) * records.SECTION.size
    offsets = []
    for section in sections:
        offsets.append(_round_up(end, records.SECTION_ALIGNMENT))
        end = offsets[-1] + section.contents.size
    offsets.append(_round_up(end, records.SECTION_ALIGNMENT))
    file = allocate(offsets[-1])

    entries = b""
    for section, offset, next_offset in zip(sections, offsets, offsets[1:], strict=False):
        _fill(file[offset : offset + section.contents.size], section.contents)
        entries += records.SECTION.pack(
            tag=section.tag,
            flags=records.SECTION_REQUIRED * section.required,
            offset=offset,
            bytes=section.contents.size,
            hash=xxhash.xxh64_intdigest(file[offset:next_offset]),
        )
    file[records.HEADER.size : records.HEADER.size + len(entries)] = entries
    file[: records.HEADER.size] = pack_header(
        version=records.VERSION,
        section_count=len(sections),
        file_bytes=len(file),
        directory_hash=xxhash.xxh64_intdigest(file[records.HEADER.size : offsets[0]]),
    )
    return file


def pack_header(**fields: int) -> bytes:
    hashed = records.HEADER.pack(magic=records.MAGIC, header_hash=0, **fields)[:-8]
    checksum = xxhash.xxh64_intdigest(hashed)
    return records.HEADER.pack(magic=records.MAGIC, header_hash=checksum, **fields)


def split_sections(file: memoryview) -> list[Section]:
    """The sections of a file that the runtime has checked, as views of it."""
    return [
        Section(entry.tag, blob_of(contents), required=bool(entry.flags & records.SECTION_REQUIRED))
        for entry, contents in directory(file)
    ]


def digest(blob: Blob) -> bytes:
    hashed = xxhash.xxh3_128(b"%d" % blob.size)
    for offset, piece in _each_piece(blob):
        hashed.update(b" %d %d " % (offset, len(piece)))
        hashed.update(piece)
    return hashed.digest()


def _fill(target: memoryview, blob: Blob) -> None:
    for offset, piece in _each_piece(blob):
        target[offset : offset + len(piece)] = piece


def _each_piece(blob: Blob) -> Iterator[tuple[int, memoryview]]:
    """Of those on a spill, only one is in memory at a time."""
    for offset, array in blob.pieces:
        if not 0 <= offset <= blob.size - array.nbytes:
            raise ValueError(f"{array.nbytes} bytes at {offset} lie outside a blob of {blob.size}")
        yield offset, array.reshape(-1).view(np.uint8).data
        spill.release()


def _round_up(value: int, unit: int) -> int:
    return -(-value // unit) * unit
