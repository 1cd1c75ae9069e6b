"""A rehearsal, in which the emulator is the `libcuda` of every child process."""

import contextlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from gpu_check import primitives

_FOLDER = "emulator"
_MARK = "CASTIRON_EMULATED_GPU"  # the stand-in has no device without it


@contextlib.contextmanager
def recording(folder: Path) -> Iterator[None]:
    """Keeps the stand-in driver in `folder`, with its twin of each module compiled meanwhile."""
    from castiron._backends.cuda import emulator

    with emulator.running() as driver:
        yield
        ptx = (folder / primitives.PTX).read_bytes()
        emulator.add_twins([primitives.SOURCE.read_text()], [ptx], lambda *_: None)
    shutil.copytree(driver.parent, folder / _FOLDER)
    (folder / _FOLDER / _MARK).write_text(emulator.environment()[_MARK])


def environment(folder: Path) -> dict[str, str]:
    """For the children of a run of `folder`. It is empty if that is for a real GPU."""
    if not (drivers := (folder / _FOLDER).absolute()).exists():
        return {}
    searched = [str(drivers), *filter(None, [os.environ.get("LD_LIBRARY_PATH")])]
    return {"LD_LIBRARY_PATH": os.pathsep.join(searched), _MARK: (drivers / _MARK).read_text()}


def is_emulated() -> bool:
    """In a child."""
    return _MARK in os.environ
