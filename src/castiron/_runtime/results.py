"""Memory for a method's results."""

import contextlib
import math
import sys
import weakref
from collections import deque

import numpy as np

_LEAST_RECYCLED_BYTES = 256 << 10
_CACHE_LINE = 64
_MAP_NORESERVE = 0x4000  # `mmap` names it from Python 3.13


def aligned_memory(size: int) -> np.ndarray:
    """Room for an upper bound, which may be more than the machine has if less of it is written."""
    try:
        wide = np.empty(size + _CACHE_LINE, np.uint8)
    except MemoryError:
        if sys.platform == "linux":
            import mmap

            with contextlib.suppress(OSError):
                pages = mmap.mmap(-1, size, mmap.MAP_PRIVATE | _MAP_NORESERVE)
                return np.frombuffer(pages, np.uint8)
        raise
    return wide[-wide.ctypes.data % _CACHE_LINE :][:size]


class Results:
    """Gives one output's arrays. Fresh pages must be mapped and cleared, which takes longer than
    filling them, so a large array's memory is used again once the caller has let go of it."""

    def __init__(self, dtype: np.dtype) -> None:
        self._dtype = dtype
        self._spare: deque[memoryview] = deque(maxlen=1)

    def empty(self, shape: tuple[int, ...]) -> np.ndarray:
        size = math.prod(shape) * self._dtype.itemsize
        if size < _LEAST_RECYCLED_BYTES:
            return np.empty(shape, self._dtype)
        memory = self._spare.pop() if self._spare else None
        if memory is None or len(memory) != size:
            memory = aligned_memory(size).data
        # Every view of the result keeps this array alive, since its base is not an array.
        lease = np.frombuffer(memory, self._dtype)
        weakref.finalize(lease, self._spare.append, memory).atexit = False
        return lease.reshape(shape)
