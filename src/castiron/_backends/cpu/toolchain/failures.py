"""Tells why a program of the toolchain failed. Only what nothing else explains is our fault."""

import errno
import re
import signal
import sys

from castiron._support.child_process import with_signal
from castiron._support.distribution import reinstall_hint
from castiron._support.errors import CompileError, InternalError

_FREE_MEMORY = "Free some, raise the limit, or compile on fewer cores, as with Linux's taskset"
_MEMORY = f"The C compiler ran out of memory. {_FREE_MEMORY}"
_FILE_SIZE = "The C compiler passed the limit on a file's size. Raise `ulimit -f`"
_PROCESSES = "The C compiler cannot start a process or thread. Raise `ulimit -u`, or free memory"
_OPEN_FILES = "The C compiler cannot open more files. Raise `ulimit -n`"
_OTHER_COMPILER = "CC is set: it must name a clang, so unset it to use the one that castiron brings"

# As the C library and LLVM say it, and as zig does.
_BY_OUTPUT = {
    "[Nn]o space (left|on device)|not enough space|NoSpaceLeft|[Qq]uota exceeded|DiskQuota": (
        "Cannot write temporary files: the disk is full. Make room, or set TMPDIR to another folder"
    ),
    "File too large|FileTooBig": _FILE_SIZE,
    "[Oo]ut of memory|OutOfMemory|Cannot allocate memory|bad_alloc|ot enough memory": _MEMORY,
    "Resource temporarily unavailable|SystemResources|ThreadQuotaExceeded": _PROCESSES,
    "Too many open files|No file descriptors available|FdQuotaExceeded": _OPEN_FILES,
    "[Pp]ermission ?[Dd]enied|AccessDenied|Read-only file|ReadOnlyFileSystem|AppDataDir": (
        "The C compiler may not use a file or folder. Give it access, or set TMPDIR and "
        "ZIG_GLOBAL_CACHE_DIR to folders that it can write"
    ),
}
# By name, since Windows has few of them.
_BY_SIGNAL = {
    "SIGKILL": f"The C compiler was killed, as happens when memory runs out. {_FREE_MEMORY}",
    "SIGXCPU": "The C compiler passed the limit on CPU time. Raise `ulimit -t`",
    "SIGXFSZ": _FILE_SIZE,
}
_BY_ERRNO: dict[int | None, str] = {
    errno.ENOMEM: _MEMORY,
    errno.EAGAIN: _PROCESSES,
    errno.EMFILE: _OPEN_FILES,
    errno.ENFILE: _OPEN_FILES,
}
_CRASHES = ("SIGSEGV", "SIGBUS", "SIGILL", "SIGABRT", "SIGTRAP")
_CAUGHT_SIGNAL = re.compile(r"frontend command failed with exit code (129|1[3-5]\d)\b")
_MISSING_FILE = re.compile("file not found|FileNotFound|[Nn]o such file|installation directory")


def not_started(program: str, error: OSError, is_ours: bool) -> CompileError:
    if error.errno in _BY_ERRNO:
        return CompileError(f"{_BY_ERRNO[error.errno]}.")
    fix = reinstall_hint("ziglang") if is_ours else f"{_OTHER_COMPILER}."
    if is_ours and error.errno == errno.EACCES:
        fix = "Make it executable, on a file system that is not mounted noexec."
    return CompileError(f"Cannot run {program}: {error.strerror}. {fix}")


def failed(status: int, output: str, is_ours: bool = True) -> CompileError:
    """`status` is as `subprocess` gives it: a signal's number is negative."""
    if cause := _cause(with_signal(status), output, is_ours):
        return CompileError(f"{cause}\n{output[:2000]}".rstrip())
    return InternalError("The C compiler", output[:2000])


def _cause(status: int, output: str, is_ours: bool) -> str | None:
    for pattern, cause in _BY_OUTPUT.items():
        if re.search(pattern, output):
            return f"{cause}."
    if sys.platform != "win32" and (caught := _CAUGHT_SIGNAL.search(output)):
        status = 128 - int(caught[1])
    name = next((each.name for each in signal.Signals if each == -status), None)
    if name in _BY_SIGNAL:
        return f"{_BY_SIGNAL[name]}."
    if status < 0 and name not in _CRASHES:
        return f"Something stopped the C compiler: {signal.strsignal(-status)}. Try again."
    if not is_ours:
        return f"The C compiler failed. {_OTHER_COMPILER}."
    if _MISSING_FILE.search(output):
        return f"A file of the C compiler's is missing. {reinstall_hint('ziglang')}"
    if status > 0:
        return None
    crash = f"The C compiler crashed: {signal.strsignal(-status)}."
    damaged = f"Either it has a fault, or it is damaged. {reinstall_hint('ziglang')}"
    return f"{crash} {_memory_limit() or damaged}"


def _memory_limit() -> str | None:
    if sys.platform != "win32":
        import resource

        for kind, letter in ((resource.RLIMIT_AS, "v"), (resource.RLIMIT_DATA, "d")):
            if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
                return f"It may have only {limit >> 20} MiB of memory. Raise `ulimit -{letter}`."
    return None
