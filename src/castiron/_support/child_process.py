"""Runs another project's native code in a child process, where a crash or a hang is a message."""

import faulthandler
import os
import re
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

MOST_MINUTES = 60  # for one stage of a child's work

_HUNG = -14  # as SIGALRM ends a process
_WATCHDOG = re.compile(r"Timeout \([\d:.]+\)!\r?\n")  # what faulthandler says as it ends one
_WINDOWS_FAILURES = 0xC0000000  # and above
_WINDOWS_SIGNALS = {
    0xC0000005: signal.SIGSEGV,
    0xC000001D: signal.SIGILL,
    0xC000013A: signal.SIGINT,
}


def run_main(module: str, file: Path, **defaults: str) -> tuple[int, str]:
    """Calls the module's `main(file)`. Returns the exit status, and what it wrote to stderr.

    `defaults` are for variables that the environment lacks.
    """
    # It skips Python's clean-up, which would wait for any thread that a library has left running.
    script = f"import os, sys, {module} as child; child.main(sys.argv[1]); os._exit(0)"
    path = os.pathsep.join(map(os.path.abspath, sys.path))
    with (
        tempfile.TemporaryFile() as log
    ):  # a pipe stays open while any process that it starts lives
        status = subprocess.call(
            [sys.executable, "-P", "-c", script, file],
            env={**defaults, **os.environ, "PYTHONPATH": path},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=log,
        )
        log.seek(0)
        said, *after_watchdog = _WATCHDOG.split(log.read().decode(errors="replace"))
    return _HUNG if after_watchdog else with_signal(status), said


def with_signal(status: int) -> int:
    """Gives a crash on Windows the status that it would have elsewhere: minus a signal's number."""
    return -_WINDOWS_SIGNALS.get(status, signal.SIGABRT) if status >= _WINDOWS_FAILURES else status


def start_stage() -> None:
    """In the child. The alarm ends it even in native code, and even if its parent has gone."""
    if sys.platform == "win32":
        faulthandler.dump_traceback_later(60 * MOST_MINUTES, exit=True)
    else:
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(60 * MOST_MINUTES)


def ending(status: int) -> tuple[str, str]:
    """What a child with this status did, and why."""
    if status == _HUNG:
        return "hung", f"no result in {MOST_MINUTES} minutes"
    if status < 0:
        return "crashed", signal.strsignal(-status) or f"signal {-status}"
    return "failed", f"exit status {status}"
