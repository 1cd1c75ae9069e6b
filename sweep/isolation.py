"""Runs a job in a forked child, so that a crash or a hang costs one row and not the sweep."""

import contextlib
import multiprocessing
import os
import signal
from collections.abc import Callable
from pathlib import Path


def in_child(job: Callable[[], None], log: Path, timeout: float) -> str | None:
    """Return what went wrong, if anything. The child's output is added to `log`."""
    child = multiprocessing.get_context("fork").Process(target=_logged, args=(job, log))
    child.start()
    assert child.pid is not None
    try:
        child.join(timeout)
        code = child.exitcode
    finally:
        if child.is_alive():
            # The group holds any C compiler that the child started.
            with contextlib.suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)
            child.kill()
            child.join()
    if code is None:
        return f"It did not finish in {timeout:g} s."
    if code < 0:
        return f"It was killed by {signal.Signals(-code).name}."
    if code > 0:
        return log.read_text(errors="replace").rstrip().rpartition("\n")[2] or f"Exit code {code}."
    return None


def _logged(job: Callable[[], None], log: Path) -> None:
    os.setpgid(0, 0)
    with log.open("a") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    job()
