"""The machine that Python runs on, in the names that files and targets use."""

import os
import platform
import sys


def _architecture() -> str:
    # On Windows, `platform` names the CPU, which may be emulating the one that Python needs.
    if os.name == "nt":
        built_for = sys.version.upper()
        return "x86_64" if "AMD64" in built_for else "aarch64" if "ARM64" in built_for else "x86"
    return platform.machine().replace("arm64", "aarch64")


# The architectures for which each system has a runtime.
SYSTEMS = {"linux": ("x86_64", "aarch64"), "windows": ("x86_64",), "macos": ("x86_64", "aarch64")}

SYSTEM = {"win32": "windows", "darwin": "macos"}.get(sys.platform, sys.platform)
ARCHITECTURE = _architecture()
IS_SUPPORTED = ARCHITECTURE in SYSTEMS.get(SYSTEM, ())


def why_unsupported() -> str:
    listed = "; ".join(f"{system} on {' or '.join(each)}" for system, each in SYSTEMS.items())
    return f"castiron runs on {listed}. This is {SYSTEM} on {ARCHITECTURE}."


def usable_cpus() -> int:
    if sys.platform == "linux":
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1
