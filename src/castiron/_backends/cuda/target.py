"""The target `cuda`: NVIDIA GPUs from sm_80 on, and the CPU that launches their kernels."""

from castiron._backends.cpu.targets import Target
from castiron._runtime import machine

NAMES = ("cuda", "cuda-x86_64", "cuda-aarch64")

# What plans count on: about an A100 or an H100. The machine that compiles has no say.
MULTIPROCESSORS = 128
MOST_SHARED_BYTES = 99 << 10  # in one block; sm_86 and sm_89 have no more
THREADS = 256  # the most in a block, so that each may have all 255 registers
WARP = 32


def named(name: str) -> Target:
    """As a CPU target, that of the launcher, which needs no more than its architecture has."""
    architecture = name.partition("-")[2] or machine.ARCHITECTURE
    return Target("cuda", architecture, (), lanes=4, registers=16, l2_bytes=0)


def is_cuda(target: Target) -> bool:
    return target.name == "cuda"
