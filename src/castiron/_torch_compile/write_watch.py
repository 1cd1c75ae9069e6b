"""Asks Linux whether any of some pages has been written, without reading them.

From 6.7 on, userfaultfd can protect pages so that the first write to one, by any thread or system
call, only clears a bit in its page table entry. PAGEMAP_SCAN reads those bits. The numbers here are
from linux/userfaultfd.h and linux/fs.h.
"""

import contextlib
import ctypes
import functools
import mmap
import os
import platform
import sys
import threading
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

PAGE = mmap.PAGESIZE

_SYS_USERFAULTFD = {"x86_64": 323, "aarch64": 282}
_USER_MODE_ONLY = 1  # which needs no privilege
_UFFD_API, _WP_UNPOPULATED, _WP_ASYNC, _REGISTER_MODE_WP = 0xAA, 1 << 13, 1 << 15, 1 << 1
_UFFDIO_API, _UFFDIO_REGISTER, _PAGEMAP_SCAN = 0xC018AA3F, 0xC020AA00, 0xC0606610
_WP_MATCHING, _CHECK_WPASYNC = 1 << 0, 1 << 1
_PAGE_IS_WRITTEN, _PAGE_IS_FILE, _PAGE_IS_PRESENT = 1 << 1, 1 << 2, 1 << 3
_MADV_POPULATE_READ, _MADV_POPULATE_WRITE = 22, 23


class _Scan(ctypes.Structure):
    _fields_ = tuple(
        (name, ctypes.c_uint64)
        for name in """size flags start end walk_end vec vec_len max_pages category_inverted
        category_mask category_anyof_mask return_mask""".split()
    )


class _Kernel(NamedTuple):
    faults: int
    pagemap: int
    ioctl: Callable[..., int]
    madvise: Callable[..., int]


class WriteWatch:
    """Of whole pages. They count as written until `reset`, and always if they cannot be watched."""

    def __init__(self, start: int, end: int) -> None:
        self._start, self._end = start, end
        self._region = _words(0, 0, 0)  # where a scan reports what it finds
        self._find_written = self._scan(_PAGE_IS_WRITTEN, flags=_CHECK_WPASYNC)
        # Truncating a mapped file, as saving over it does, drops the copies of its pages and leaves
        # them protected. That always takes the last page.
        self._find_dropped = self._scan(
            start=end - PAGE,
            category_anyof_mask=_PAGE_IS_FILE | _PAGE_IS_PRESENT,
            category_inverted=_PAGE_IS_PRESENT,
        )
        self._missed_a_write, self._is_watchable = True, True
        with _lock:
            _watches.add(self)

    def is_written(self) -> bool:
        with _lock:
            return self._missed_a_write or self._may_differ()

    def reset(self) -> None:
        with _lock:
            if self._is_watchable and self._may_differ():
                for other in _watches:  # the bits are theirs too
                    other._missed_a_write |= other._start < self._end and self._start < other._end
                self._is_watchable = self._protect()
            self._missed_a_write = not self._is_watchable

    def _may_differ(self) -> bool:
        return self._finds(self._find_written) or self._finds(self._find_dropped)

    def _protect(self) -> bool:
        if not (kernel := _kernel()) or not self._make_anonymous(kernel):
            return False
        pages = _words(self._start, self._end - self._start, _REGISTER_MODE_WP, 0)
        if kernel.ioctl(kernel.faults, _UFFDIO_REGISTER, pages):
            return False
        protect = _Scan(ctypes.sizeof(_Scan), _WP_MATCHING | _CHECK_WPASYNC, self._start, self._end)
        protect.category_mask = protect.return_mask = _PAGE_IS_WRITTEN
        return not self._finds(ctypes.byref(protect))

    def _make_anonymous(self, kernel: _Kernel) -> bool:
        """A file's pages, and shared ones, can change without this process writing to them."""
        find_files, size = self._scan(_PAGE_IS_FILE), self._end - self._start
        if kernel.madvise(self._start, size, _MADV_POPULATE_READ):
            return False
        if self._finds(find_files) and _is_private(self._start, self._end):
            kernel.madvise(self._start, size, _MADV_POPULATE_WRITE)  # it copies them
        return not self._finds(find_files)

    def _scan(self, category: int = 0, **fields: int) -> Any:
        """For the first page that matches."""
        fields = {"start": self._start, "end": self._end} | fields
        scan = _Scan(size=ctypes.sizeof(_Scan), **fields)
        scan.vec, scan.vec_len, scan.max_pages = ctypes.addressof(self._region), 1, 1
        scan.category_mask = scan.return_mask = category
        return ctypes.byref(scan)

    def _finds(self, scan: Any) -> bool:
        """A failure counts too, as where the pages have been mapped anew."""
        return not (kernel := _kernel()) or kernel.ioctl(kernel.pagemap, _PAGEMAP_SCAN, scan) != 0


def _words(*numbers: int) -> Any:
    return (ctypes.c_uint64 * len(numbers))(*numbers)


@functools.cache
def _kernel() -> _Kernel | None:
    """None on other systems, on older kernels, and in containers that forbid userfaultfd."""
    if sys.platform != "linux" or platform.machine() not in _SYS_USERFAULTFD:
        return None
    libc = ctypes.PyDLL(None)  # the calls are too short to be worth letting go of the GIL
    libc.ioctl.argtypes = (ctypes.c_int, ctypes.c_ulong, ctypes.c_void_p)
    libc.madvise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)
    faults = libc.syscall(_SYS_USERFAULTFD[platform.machine()], os.O_CLOEXEC | _USER_MODE_ONLY)
    if faults < 0:
        return None
    if not libc.ioctl(faults, _UFFDIO_API, _words(_UFFD_API, _WP_ASYNC | _WP_UNPOPULATED, 0)):
        with contextlib.suppress(OSError):
            pagemap = os.open("/proc/self/pagemap", os.O_RDONLY)
            return _Kernel(faults, pagemap, libc.ioctl, libc.madvise)
    os.close(faults)
    return None


def _is_private(start: int, end: int) -> bool:
    for line in Path("/proc/self/maps").read_bytes().splitlines():
        addresses, permissions = line.split()[:2]
        first, last = (int(x, 16) for x in addresses.split(b"-"))
        if first < end and start < last and not permissions.endswith(b"p"):
            return False
    return True


_watches: weakref.WeakSet[WriteWatch] = weakref.WeakSet()
_lock = threading.RLock()


def _forget_parent() -> None:
    """The descriptors that a child inherits speak of its parent's memory."""
    global _lock
    _lock = threading.RLock()
    _kernel.cache_clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_parent)
