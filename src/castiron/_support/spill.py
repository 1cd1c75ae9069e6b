"""Keeps a large model's weights in unnamed temporary files, so that its copies need not all fit.

A spilled array is a view of such a file. Reading it brings its pages into memory, and
`release` lets them go again; neither changes what it holds.
"""

import mmap
import os
import tempfile
import weakref

import numpy as np

_KEPT_BYTES = 256 << 20  # so that most models never touch the disk
_FILE_BYTES = 256 << 20

_files: weakref.WeakSet[mmap.mmap] = weakref.WeakSet()


class SpillStore:
    def __init__(self) -> None:
        self._allowance = _KEPT_BYTES
        self._room = np.empty(0, np.uint8)

    def put(self, array: np.ndarray) -> np.ndarray:
        """An equal array. It is `array` itself at first, and if the disk has no room."""
        self._allowance -= array.nbytes
        if self._allowance >= 0 or array.nbytes < mmap.PAGESIZE:
            return array
        if array.nbytes > len(self._room):
            try:
                self._room = _new_file(max(array.nbytes, _FILE_BYTES))
            except (OSError, AttributeError):  # not every system can reserve space
                return array
        spilled = np.ndarray(array.shape, array.dtype, self._room)
        spilled[...] = array
        self._room = self._room[array.nbytes + -array.nbytes % mmap.PAGESIZE :]
        release()
        return spilled


def release() -> None:
    """Takes all spilled pages out of this process's memory, until they are next read."""
    for pages in list(_files):
        pages.madvise(mmap.MADV_DONTNEED)


def _new_file(size: int) -> np.ndarray:
    """Not in /tmp, which is often memory itself. A store to unreserved space could crash."""
    with tempfile.TemporaryFile(dir=os.environ.get("TMPDIR") or "/var/tmp") as file:
        os.posix_fallocate(file.fileno(), 0, size)
        _files.add(pages := mmap.mmap(file.fileno(), size))
    return np.frombuffer(pages, np.uint8)
