"""The CPUs that castiron writes code for."""

import platform
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from castiron._errors import CompileError


@dataclass(frozen=True)
class Target:
    name: str
    architecture: str
    cpu: str  # as zig spells it
    features: tuple[str, ...]  # as /proc/cpuinfo spells them
    lanes: int  # floats in a vector
    registers: int  # vector registers
    # What the schedule counts on for each core. It is the same for every CPU of a target, so that
    # the machine that compiles has no say in the result.
    l2_bytes: int
    multiplies_by_lane: bool = False  # rather than by a broadcast from memory

    def carried_by(self, host: "Target") -> "Target":
        """This target's plans, in instructions that `host` has."""
        return replace(self, architecture=host.architecture, cpu=host.cpu, features=host.features)


_AVX2 = ("avx", "avx2", "fma", "f16c", "bmi1", "bmi2", "movbe", "abm")
_AVX512 = (*_AVX2, "avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl")

# Best first.
_TARGETS = (
    Target("x86_64-v4", "x86_64", "x86_64_v4", _AVX512, 16, 32, 1 << 20),
    Target("x86_64-v3", "x86_64", "x86_64_v3", _AVX2, 8, 16, 1 << 19),
    Target("aarch64", "aarch64", "generic", (), 4, 32, 1 << 19, multiplies_by_lane=True),
    Target("generic", platform.machine(), "baseline", (), 4, 16, 1 << 18),
)

# No runtime loads its code, so it is for `export` alone.
WASM32 = Target("wasm32", "wasm32", "generic", ("simd128",), 4, 16, 1 << 18)


def runs_here(target: Target) -> bool:
    present = set(Path("/proc/cpuinfo").read_text().split())
    return target.architecture == platform.machine() and present.issuperset(target.features)


def native() -> Target:
    if platform.system() != "Linux" or platform.machine() not in ("x86_64", "aarch64"):
        raise CompileError(
            f"castiron needs Linux on x86-64 or aarch64; this is {platform.system()} on "
            f"{platform.machine()}."
        )
    return next(filter(runs_here, _TARGETS))


def resolve(names: str | Sequence[str]) -> list[Target]:
    """The distinct targets that `names` stand for, best first."""
    known = {"native": native()} | {target.name: target for target in _TARGETS}
    names = [names] if isinstance(names, str) else list(names)
    for name in names or [""]:
        if name == WASM32.name:
            raise CompileError(
                "A .iron file cannot hold WebAssembly. Export the model as C instead: "
                "castiron export MODEL.pt2 --to c --target wasm32 -o FOLDER"
            )
        if name not in known:
            raise CompileError(f"There is no target {name!r}. Choose from: {', '.join(known)}.")
    return [target for target in _TARGETS if target in map(known.get, names)]
