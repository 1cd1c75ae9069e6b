"""What a `.iron` file holds, as plain values: the compiler's result and the writer's input."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from castiron._format.methods import Dim as Dim
from castiron._format.methods import Method as Method
from castiron._format.methods import Parameter as Parameter
from castiron._format.methods import Port as Port
from castiron._format.methods import Tree as Tree


@dataclass(frozen=True)
class Layer:
    """What one step computes, and where that came from."""

    kernel: str  # as "winograd F(4,3)"
    operators: tuple[str, ...]  # as ("conv", "silu", "add")
    module: str  # as "layer1.0.conv2"; empty for the root module
    source: str  # as "resnet.py:154"; may be empty
    flops: int  # of the plain algorithm, at the upper bound of each size


@dataclass(frozen=True)
class Routine:
    """One method in one target's code."""

    first_step: int  # the number by which the image's entry knows `layers[0]`, the binding step
    layers: tuple[Layer, ...]  # one for each step
    faults: tuple[str, ...]
    size_slots: int  # in `sizes`, beyond the ports' dimensions
    arena_bytes: int
    scratch_bytes: int  # for each worker
    live_bytes: int  # the most that is alive at one step: a lower bound on any arena


@dataclass(frozen=True)
class Blob:
    """A run of bytes, kept as pieces so that large weights are not copied before they are written.

    Each piece is an offset and a C-contiguous array. What lies between the pieces is zero.
    """

    size: int
    pieces: tuple[tuple[int, np.ndarray], ...] = ()


@dataclass(frozen=True)
class GpuCode:
    """The kernels that a build's image launches."""

    modules: tuple[bytes, ...]  # PTX
    counter_count: int  # in `castiron_device_flags`


@dataclass(frozen=True)
class Release:
    """Stored weights that a build needs no more after one of its packer's steps."""

    step: int  # counted from the packer's first
    offset: int
    bytes: int


@dataclass(frozen=True)
class Packer:
    """The steps that pack stored weights for a build's kernels, once, at load."""

    bytes: int  # that they fill
    first_step: int
    step_count: int
    releases: tuple[Release, ...] = ()


@dataclass(frozen=True)
class Build:
    """The model's code and weights for one target."""

    target: str  # as "x86_64-v4+vnni"
    architecture: str  # "x86_64", "aarch64" or "wasm32"
    features: tuple[str, ...]  # what the CPU must have, as /proc/cpuinfo spells it
    image: bytes
    weights: Blob  # a file stores equal ones once
    routines: tuple[Routine, ...]  # one for each method, in the same order
    strict_math: bool = False  # unless set, the runtime flushes denormals to zero during a call
    gpu: GpuCode | None = None
    portable: bool = True  # if not, the image keeps only to the calling convention of Linux
    packer: Packer | None = None


@dataclass(frozen=True)
class Bundle:
    methods: tuple[Method, ...]  # a plain call runs the first
    builds: tuple[Build, ...]  # best first: the runtime takes the first that can run
    state: Blob  # as `reset` leaves it
    producer: str  # as "castiron 0.1.0, torch 2.14.1"
    # What travels with the code, by name: a tokenizer, say. No call needs any of it.
    attachments: Mapping[str, bytes] = field(default_factory=dict)
    # What delegates have compiled: each one's name, and a payload that only it understands.
    regions: tuple[tuple[str, bytes | memoryview], ...] = ()
