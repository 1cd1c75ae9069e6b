"""The machine that a figure comes from: its CPU, its packages and its peak speed right now."""

import ctypes
import functools
import os
import platform
import re
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

from harness.process import run

_PROBE_SECONDS = 0.15
_PROBE_STEPS = 2_000_000


@dataclass(frozen=True)
class Setup:
    """What every report starts with."""

    cpu: str
    target: str
    versions: dict[str, str | None]

    def __str__(self) -> str:
        installed = ", ".join(f"{name} {found}" for name, found in self.versions.items() if found)
        return f"{self.cpu}; castiron's target: {self.target}. {installed}."


def describe(target: str, packages: Iterable[str]) -> Setup:
    return Setup(cpu_name(), target, {package: version(package) for package in packages})


def version(package: str) -> str | None:
    """Return the installed version of a distribution, if any."""
    try:
        return metadata.version("castiron-compiler" if package == "castiron" else package)
    except metadata.PackageNotFoundError:
        return None


def cpu_name() -> str:
    """Return the CPU's name, with its family and model, since a virtual machine's name is vague."""
    fields = dict(re.findall(r"^(.+?)\s*: (.+)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE))
    if "model name" not in fields or "cpu family" not in fields:
        return fields.get("model name", platform.machine())
    flags = fields["flags"].split()
    vectors = "AVX-512" if "avx512f" in flags else "AVX2" if "avx2" in flags else "no AVX2"
    model = f"family {fields['cpu family']}, model {fields['model']}"
    return f"{fields['model name']} ({model}, {vectors})"


def has_bfloat16() -> bool:
    flags = Path("/proc/cpuinfo").read_text().split()
    return any(flag in flags for flag in ("avx512_bf16", "amx_bf16", "bf16"))


def cpu_count() -> int:
    return len(os.sched_getaffinity(0))


def pick_cpus(count: int) -> list[int]:
    """Return `count` of this process's CPUs, on as many physical cores as possible."""
    taken: Counter[str] = Counter()
    ranked = []
    for cpu in sorted(os.sched_getaffinity(0)):
        siblings = Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")
        core = siblings.read_text() if siblings.exists() else str(cpu)
        ranked.append((taken[core], cpu))
        taken[core] += 1
    return [cpu for _, cpu in sorted(ranked)[:count]]


def fma_peak(cpus: list[int]) -> float:
    """Return the GFLOPS that `cpus` reach together."""
    multiply_add = _probe()

    def measure(cpu: int) -> float:
        os.sched_setaffinity(0, [cpu])  # On Linux this moves only the calling thread.
        operations, start = 0.0, time.perf_counter()
        while (elapsed := time.perf_counter() - start) < _PROBE_SECONDS:
            operations += multiply_add(_PROBE_STEPS)
        return operations / elapsed / 1e9

    with ThreadPoolExecutor(len(cpus)) as pool:
        return sum(pool.map(measure, cpus))


@functools.cache
def c_library(*sources: Path) -> ctypes.CDLL:
    """Build for this CPU what they mark as visible. Each finds the headers beside any of them."""
    flags = ["-O2", "-mcpu=native", "-ffp-contract=fast", "-fno-stack-protector", "-nostdlib"]
    flags += ["-fvisibility=hidden", "-ffunction-sections", "-Wl,--gc-sections"]
    flags += [f"-I{source.parent}" for source in sources]
    with tempfile.TemporaryDirectory() as folder:
        library = f"{folder}/library.so"
        run(sys.executable, "-m", "ziglang", "cc", *flags, "-shared", *sources, "-o", library)
        return ctypes.CDLL(library)


def _probe() -> Callable[[int], float]:
    function = c_library(Path(__file__).with_name("fma_peak.c")).multiply_add
    function.argtypes, function.restype = [ctypes.c_long], ctypes.c_double
    return function
