"""Keeps compiled objects between compiles. It only saves time, so a cache that is missing, damaged
or full costs nothing else."""

import contextlib
import hashlib
import os
import re
from collections.abc import Callable
from pathlib import Path

from castiron._runtime import machine

MOST_BYTES = 256 << 20

_ENTRY = re.compile(r"[0-9a-f]{64}\.o")  # the folder may hold other files of the user's
_room: dict[Path, int] = {}  # what this process may add to a folder before it measures again


def cached(recipe: bytes, make: Callable[[], bytes]) -> bytes:
    """The object that `make` gives. `recipe` holds all that it depends on."""
    path = _folder() / f"{hashlib.sha256(recipe).hexdigest()}.o"
    with contextlib.suppress(OSError):
        entry = path.read_bytes()
        if hashlib.sha256(entry[32:]).digest() == entry[:32]:
            with contextlib.suppress(OSError):
                os.utime(path)  # many mounts do not record reads
            return entry[32:]
    made = make()
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(hashlib.sha256(made).digest() + made)
        _account_for(path)
    except OSError:
        with contextlib.suppress(OSError):
            path.unlink()
    return made


def _folder() -> Path:
    caches = os.environ.get("XDG_CACHE_HOME") or _usual_caches()
    return Path(os.environ.get("CASTIRON_CACHE") or Path(caches, "castiron", "objects"))


def _usual_caches() -> str:
    if machine.SYSTEM == "windows":
        return os.environ.get("LOCALAPPDATA") or os.path.expanduser("~/AppData/Local")
    return os.path.expanduser("~/Library/Caches" if machine.SYSTEM == "macos" else "~/.cache")


def _account_for(added: Path) -> None:
    """Measuring takes a system call for each entry, so it leaves room for many more."""
    folder, headroom = added.parent, MOST_BYTES // 8
    size = _bytes_on_disk(added.stat())
    _room[folder] = _room.get(folder, 0) - size
    if _room[folder] < 0:
        _room[folder] = headroom
        _evict(folder, MOST_BYTES - headroom)


def _evict(folder: Path, kept_bytes: int) -> None:
    """Removes the least recently used entries. Other processes may be doing the same."""
    entries = []
    for name in filter(_ENTRY.fullmatch, os.listdir(folder)):
        with contextlib.suppress(OSError):
            status = (folder / name).stat()
            entries.append((status.st_mtime_ns, _bytes_on_disk(status), name))
    for _, size, name in sorted(entries, reverse=True):
        kept_bytes -= size
        if kept_bytes < 0:
            with contextlib.suppress(OSError):
                (folder / name).unlink()


def _bytes_on_disk(status: os.stat_result) -> int:
    return max(status.st_size, getattr(status, "st_blocks", 0) * 512)  # Windows counts none
