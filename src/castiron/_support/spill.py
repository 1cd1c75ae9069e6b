"""Keeps a large model's weights in unnamed temporary files, so that its copies need not all fit.

A spilled array is a view of such a file. Reading it brings its pages into memory, and
`release` lets them go again; neither changes what it holds.
"""

import mmap
import os
import sys
import tempfile
import weakref

import numpy as np

_KEPT_BYTES = 256 << 20  # so that most models never touch the disk
_FILE_BYTES = 256 << 20
# A store to unreserved space could crash. Windows reserves it for every file that is mapped.
_CAN_RESERVE = sys.platform in ("linux", "win32")

_files: weakref.WeakSet[mmap.mmap] = weakref.WeakSet()


class SpillStore:
    def __init__(self) -> None:
        self._allowance = _KEPT_BYTES
        self._room = np.empty(0, np.uint8)

    def put(self, array: np.ndarray) -> np.ndarray:
        """An equal array. It is `array` itself at first, and if the disk has no room."""
        self._allowance -= array.nbytes
        if self._allowance >= 0 or not _CAN_RESERVE or array.nbytes < mmap.PAGESIZE:
            return array
        if array.nbytes > len(self._room):
            try:
                self._room = _new_file(max(array.nbytes, _FILE_BYTES))
            except OSError:
                return array
        spilled = np.ndarray(array.shape, array.dtype, self._room)
        spilled[...] = array
        self._room = self._room[array.nbytes + -array.nbytes % mmap.PAGESIZE :]
        release()
        return spilled


def release() -> None:
    """Takes all spilled pages out of this process's memory, until they are next read."""
    if sys.platform == "linux":  # Windows takes them when it needs the room
        for pages in list(_files):
            pages.madvise(mmap.MADV_DONTNEED)


def _new_file(size: int) -> np.ndarray:
    usual = "/var/tmp" if sys.platform == "linux" else None  # /tmp is often memory itself
    with tempfile.TemporaryFile(dir=os.environ.get("TMPDIR") or usual) as file:
        if sys.platform == "linux":
            os.posix_fallocate(file.fileno(), 0, size)
        _files.add(pages := mmap.mmap(file.fileno(), size))
    return np.frombuffer(pages, np.uint8)
