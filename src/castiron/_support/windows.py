"""What Windows needs done in its own way. Nothing imports it on another system."""

import contextlib
import ctypes
import errno
import itertools
import os
import stat
import sys
import time
from pathlib import Path

assert sys.platform == "win32"

_PAUSES = (0, 0.02, 0.05, 0.1, 0.2, 0.4, 0.8)  # a virus scanner holds a new file for a moment


def replace_in_use(new: Path, target: Path) -> None:
    """Windows does not replace a file that is open or mapped, but may let it be renamed.

    If it does not, `new` is kept under a name like the target's, which the error gives.
    """
    for pause in _PAUSES:
        time.sleep(pause)
        with contextlib.suppress(PermissionError):
            try:
                os.replace(new, target)
            except PermissionError:
                _swap(new, target)
            _delete_replaced(target.parent)
            return
    names = (target.with_stem(f"{target.stem}.new{n if n > 1 else ''}") for n in itertools.count(1))
    kept = next(name for name in names if not name.exists())
    new.rename(kept)
    raise PermissionError(
        errno.EACCES,
        f"Another program has it open, or you may not replace it. It is unchanged, and the new "
        f"file is {kept}",
    )


def _swap(new: Path, target: Path) -> None:
    aside = target.with_name(f".castiron-{os.urandom(8).hex()}.tmp")
    with contextlib.suppress(FileNotFoundError):  # then it is `new` that is held
        target.rename(aside)
    try:
        new.rename(target)
    except BaseException:
        with contextlib.suppress(FileNotFoundError):
            aside.rename(target)
        raise
    with contextlib.suppress(OSError):
        aside.rename(aside.with_suffix(".old"))


def _delete_replaced(folder: Path) -> None:
    """One that is still mapped may stay until a later save into its folder."""
    for old in folder.glob(f".castiron-{'[0-9a-f]' * 16}.old"):
        with contextlib.suppress(OSError):
            old.chmod(stat.S_IWRITE)
            old.unlink()


class _MemoryCounters(ctypes.Structure):
    _fields_ = (
        ("size_and_faults", ctypes.c_uint32 * 2),
        ("peak_working_set", ctypes.c_size_t),
        ("working_set", ctypes.c_size_t),
        ("others", ctypes.c_size_t * 6),
    )


def working_set() -> tuple[int, int]:
    """This process's bytes in memory: now, and at most."""
    counters, this_process = _MemoryCounters(), ctypes.c_void_p(-1)
    read = ctypes.windll.kernel32.K32GetProcessMemoryInfo
    read(this_process, ctypes.byref(counters), ctypes.sizeof(counters))
    return counters.working_set, counters.peak_working_set
