"""The line that ends a compile: the file's size, what it needs to run, and its error."""

from collections.abc import Sequence
from dataclasses import dataclass

from castiron._format.bundle import Build
from castiron._reference.answers import TOLERANCE
from castiron._runtime.program import Description
from castiron._support.units import quantity

_CPUS = {"x86_64": "x86-64 CPU", "aarch64": "Arm64 CPU"}
# As makers name them. The rest of a target's features come with these.
_FEATURES = {
    "avx2": "AVX2",
    "avx512f": "AVX-512",
    "avx_vnni": "AVX-VNNI",
    "avx512_vnni": "VNNI",
    "avx512_bf16": "BF16",
    "amx_tile": "AMX",
    "asimddp": "dotprod",
    "asimdfhm": "FHM",
    "i8mm": "I8MM",
    "bf16": "BF16",
}


@dataclass(frozen=True)
class Check:
    """Of one target's code, on the example."""

    target: str
    error: float  # the largest of any output
    proxy: str = ""  # how it was checked, if its own code could not run


def summarise(file: Description, checks: Sequence[Check], framework: str, rounding: str) -> str:
    """`rounding` names the quantisation, if there is any."""
    parts = [quantity(file.file_bytes, "B"), f"needs {_machines(file)}"]
    if delegates := list(dict.fromkeys(name for name, _ in file.bundle.regions)):
        parts.append(f"needs the delegate{'s' * (len(delegates) > 1)} {' and '.join(delegates)}")
    return "; ".join([*parts, *_accuracy(checks, framework, rounding)])


def _machines(file: Description) -> str:
    """The memory is for one thread, at the largest sizes, without inputs and outputs."""
    builds, state = file.bundle.builds, file.bundle.state.size
    choices = [
        f"an NVIDIA GPU (compute capability 8.0 or more) with "
        f"{quantity(x.weights.size + state + _working_bytes(x), 'B')} free, on an {_cpu(x)}"
        for x in builds
        if x.gpu
    ]
    if for_cpus := [x for x in builds if not x.gpu]:
        memory = (
            file.file_bytes + state + max(_working_bytes(x) + _packed_bytes(x) for x in for_cpus)
        )
        cpus = " or ".join(f"an {_cpu(x)} ({x.target})" for x in for_cpus)
        is_dynamic = any(routine.size_slots for x in for_cpus for routine in x.routines)
        choices.append(f"{cpus} and {'up to ' * is_dynamic}{quantity(memory, 'B')} of memory")
    return ", or ".join(choices)


def _cpu(build: Build) -> str:
    names = [name for feature, name in _FEATURES.items() if feature in build.features]
    names = names[1:] if "AVX-512" in names else names
    kind = _CPUS.get(build.architecture, build.architecture)
    return f"{kind} with {', '.join(names)}" if names else kind


def _working_bytes(build: Build) -> int:
    routines = build.routines
    return max(x.arena_bytes for x in routines) + max(x.scratch_bytes for x in routines)


def _packed_bytes(build: Build) -> int:
    """What packing at load adds to the file's own bytes."""
    return build.packer.bytes - sum(x.bytes for x in build.packer.releases) if build.packer else 0


def _accuracy(checks: Sequence[Check], framework: str, rounding: str) -> list[str]:
    if not checks:
        return [f"not checked against {framework}"]
    worst = max(check.error for check in checks)
    found = f"error {f'{worst:.1e}' if worst else 0} against {framework}"
    if rounding:
        found += f", with {rounding}"
    elif worst > TOLERANCE:
        found += ", which its own rounding or a near tie explains"
    return [found, *(f"{x.target} was checked {x.proxy}" for x in checks if x.proxy)]
