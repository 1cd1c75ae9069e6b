"""Runs Windows programs, with what scripts/install-windows has put into the environment."""

import contextlib
import os
import subprocess
import sys
from pathlib import Path

_FOLDER = Path(sys.prefix, "windows")
PYTHON = _FOLDER / "python" / "python.exe"
COMPILER = _FOLDER / "compiler"
_SETTINGS = {
    "WINEPREFIX": str(_FOLDER / "prefix"),
    "WINEDEBUG": "-all",
    # Microsoft's C library where it lies beside the program, and no debugger to wait in a crash.
    "WINEDLLOVERRIDES": "ucrtbase=n,b;winedbg.exe,mscoree,mshtml,winemenubuilder.exe=",
    "LC_ALL": "C.UTF-8",
    "DISPLAY": "",
    "KMP_AFFINITY": "disabled",  # PyTorch's OpenMP would call a function that wine lacks
}


def path(file):
    """As a Windows program names it."""
    return "Z:" + str(Path(file).absolute()).replace("/", "\\")


def environment(**variables):
    inherited = {name: x for name, x in os.environ.items() if not name.startswith("PYTHON")}
    return inherited | _SETTINGS | variables


def command(program, *arguments):
    return ["wine", str(program), *(path(x) if isinstance(x, Path) else x for x in arguments)]


@contextlib.contextmanager
def booted():
    """wine boots for its first program, which takes a second, and shuts down after its last."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(command("cmd", "/k", "echo up"), env=environment(), **pipes) as shell:
        assert shell.stdout.readline(), "wine does not start: run scripts/install-windows"
        try:
            yield
        finally:
            shell.stdin.write(b"exit\r\n")


def finished(*words, cwd=None, **variables):
    streams = {"input": "", "capture_output": True, "encoding": "utf-8", "errors": "replace"}
    options = {"cwd": cwd, "env": environment(**variables), "timeout": 1800}
    return subprocess.run(command(*words), **streams, **options)


def output_of(*words, **options):
    done = finished(*words, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout
