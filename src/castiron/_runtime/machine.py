"""The machine that Python runs on, in the names that files and targets use."""

import os
import platform
import sys

# The architectures for which each system has a runtime.
SYSTEMS = {"linux": ("x86_64", "aarch64"), "windows": ("x86_64",), "macos": ("x86_64", "aarch64")}

SYSTEM = {"win32": "windows", "darwin": "macos"}.get(sys.platform, sys.platform)
ARCHITECTURE = {"AMD64": "x86_64", "arm64": "aarch64"}.get(platform.machine(), platform.machine())
IS_SUPPORTED = ARCHITECTURE in SYSTEMS.get(SYSTEM, ())


def why_unsupported() -> str:
    listed = "; ".join(f"{system} on {' or '.join(each)}" for system, each in SYSTEMS.items())
    return f"castiron runs on {listed}. This is {SYSTEM} on {ARCHITECTURE}."


def usable_cpus() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
