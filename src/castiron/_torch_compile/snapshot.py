"""Tells whether tensors still hold what they held, however they were written.

PyTorch's version counters miss a write through `.data` or NumPy, so this goes by the memory itself.
It hashes small tensors each time, and a large one only after a write to its pages.
"""

import ctypes
from collections.abc import Iterable
from typing import Any

from torch import Tensor
from xxhash import xxh3_128_digest

from castiron._torch_compile.write_watch import PAGE, WriteWatch

_LEAST_WATCHED_BYTES = 32 << 10  # fewer are hashed sooner than the kernel answers


class Snapshot:
    """It keeps no tensor alive, so it may be asked only while they are all in their places."""

    def __init__(self, tensors: Iterable[tuple[int, Tensor]]) -> None:
        """Each tensor comes with a label."""
        self._labels: list[int] = []
        self._pieces: list[Any] = []
        self._watched: list[tuple[int, _Pages]] = []
        for label, tensor in tensors:
            start, end = _span(tensor)
            first, last = start + -start % PAGE, end - end % PAGE
            spans = [(start, end)]
            # A device writes to pinned memory behind the page tables' back.
            if last - first >= _LEAST_WATCHED_BYTES and not tensor.is_pinned():
                self._watched.append((label, _Pages(first, last)))
                spans = [(start, first), (last, end)]
            pieces = [_memory(*span) for span in spans if span[0] < span[1]]
            self._pieces += pieces
            self._labels += [label] * len(pieces)
        self._digests = list(map(xxh3_128_digest, self._pieces))

    def changed(self) -> set[int]:
        """The labels of the tensors that differ now."""
        found = {label for label, pages in self._watched if pages.differ()}
        if (digests := list(map(xxh3_128_digest, self._pieces))) != self._digests:
            pieces = zip(self._labels, digests, self._digests, strict=True)
            found.update(label for label, now, then in pieces if now != then)
        return found


class _Pages:
    def __init__(self, start: int, end: int) -> None:
        self._watch, self._memory = WriteWatch(start, end), _memory(start, end)
        self._first = self._latest = self._hashed()

    def differ(self) -> bool:
        if self._watch.is_written():
            self._latest = b""  # in case the hashing is interrupted
        self._latest = self._latest or self._hashed()
        return self._latest != self._first

    def _hashed(self) -> bytes:
        self._watch.reset()  # first, so that no write falls between the two
        return xxh3_128_digest(self._memory)


def _span(tensor: Tensor) -> tuple[int, int]:
    last = sum(
        (size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True)
    )
    start = tensor.data_ptr()
    return start, start + ((last + 1) * tensor.element_size() if tensor.numel() else 0)


def _memory(start: int, end: int) -> Any:
    return (ctypes.c_char * (end - start)).from_address(start)
