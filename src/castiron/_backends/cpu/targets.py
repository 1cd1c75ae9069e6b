"""The CPUs that castiron writes code for."""

import enum
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from castiron._runtime import machine
from castiron._runtime.library import cpu_has
from castiron._support.errors import CompileError


class Feature(enum.Enum):
    """A kind of instruction that a microkernel needs, whatever each CPU calls it."""

    U8S8_DOT = enum.auto()
    S8S8_DOT = enum.auto()
    S8S8_WIDENING = enum.auto()  # to 16-bit products, which are then added in pairs
    S16_PAIRS = enum.auto()  # two products of 16-bit integers, added in 32 bits
    BF16_DOT = enum.auto()
    U8S8_MMLA = enum.auto()  # two rows times two columns, in one vector
    BF16_MMLA = enum.auto()
    F16_FMA = enum.auto()  # of halves, both into halves and into floats
    TILES = enum.auto()  # AMX's registers of 16 rows, and their products of bytes and of bfloat16


@dataclass(frozen=True)
class Extension:
    """Low-precision instructions that only some CPUs of a target have."""

    name: str
    cpuinfo: str  # its names in /proc/cpuinfo
    flag: str  # for GCC and clang; one that starts with + is a suffix of Arm's -march
    feature: Feature


def _cpuinfo(extensions: Sequence[Extension]) -> list[str]:
    return [name for x in extensions for name in x.cpuinfo.split()]


def _flags(extensions: Sequence[Extension]) -> list[str]:
    suffix = "".join(x.flag for x in extensions if x.flag.startswith("+"))
    return [f"-march=armv8.2-a{suffix}"] if suffix else [x.flag for x in extensions]


@dataclass(frozen=True)
class Target:
    name: str
    architecture: str
    features: tuple[str, ...]  # as /proc/cpuinfo spells them
    lanes: int  # floats in a vector
    registers: int  # vector registers
    # What the schedule counts on for each core. It is the same for every CPU of a target, so that
    # the machine that compiles has no say in the result.
    l2_bytes: int
    multiplies_by_lane: bool = False  # rather than by a broadcast from memory
    loads_first: bool = False  # whether all of a loop's loads may come before its arithmetic
    flags: tuple[str, ...] = ()  # for GCC and clang
    extensions: tuple[Extension, ...] = ()
    built_in: tuple[Feature, ...] = ()  # what all of its CPUs have

    def has(self, feature: Feature) -> bool:
        return feature in (*self.built_in, *(x.feature for x in self.extensions))

    def extended(self, extensions: Iterable[Extension]) -> "Target":
        """The same CPUs with these extensions, and no others."""
        wanted, old = tuple(extensions), self.extensions
        features = [x for x in self.features if x not in _cpuinfo(old)]
        flags = [x for x in self.flags if x not in _flags(old)]
        is_emulated = not set(_flags(old)) <= set(self.flags)
        added = () if is_emulated else wanted
        return replace(
            self,
            name="+".join([self.name.partition("+")[0], *(x.name for x in wanted)]),
            features=(*features, *_cpuinfo(added)),
            flags=(*flags, *_flags(added)),
            extensions=wanted,
        )

    def emulated_on(self, host: "Target") -> "Target":
        """This target's plans, in instructions that `host` has."""
        return replace(
            self, architecture=host.architecture, features=host.features, flags=host.flags
        )


@dataclass(frozen=True)
class Options:
    target: Target
    strict_math: bool = False


_AVX2 = ("avx", "avx2", "fma", "f16c", "bmi1", "bmi2", "movbe", "abm")
_AVX512 = (*_AVX2, "avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl")

_V3 = ("-march=x86-64-v3",)
_V4 = ("-march=x86-64-v4", "-mprefer-vector-width=512")
_X86 = (Feature.S16_PAIRS,)

# Best first.
_TARGETS = (
    Target("x86_64-v4", "x86_64", _AVX512, 16, 32, 1 << 20, flags=_V4, built_in=_X86),
    Target("x86_64-v3", "x86_64", _AVX2, 8, 16, 1 << 19, flags=_V3, built_in=_X86),
    Target("aarch64", "aarch64", (), 4, 32, 1 << 19, multiplies_by_lane=True),
    Target("generic", machine.ARCHITECTURE, (), 4, 16, 1 << 18),
)
_BASES = {target.name: target for target in _TARGETS}
_EXTENSIONS = {
    "x86_64-v4": (
        Extension("vnni", "avx512_vnni", "-mavx512vnni", Feature.U8S8_DOT),
        Extension("bf16", "avx512_bf16", "-mavx512bf16", Feature.BF16_DOT),
        Extension("amx", "amx_tile amx_int8 amx_bf16", "-mamx-tile", Feature.TILES),
    ),
    "x86_64-v3": (Extension("vnni", "avx_vnni", "-mavxvnni", Feature.U8S8_DOT),),
    "aarch64": (
        Extension("dotprod", "asimddp", "+dotprod", Feature.S8S8_DOT),
        Extension("fp16fml", "asimdfhm", "+fp16fml", Feature.F16_FMA),
        Extension("i8mm", "i8mm", "+i8mm", Feature.U8S8_MMLA),
        Extension("bf16", "bf16", "+bf16", Feature.BF16_MMLA),
    ),
}

# No runtime loads their code, so these are for `export` alone.
WASM32 = Target(
    "wasm32", "wasm32", ("simd128",), 4, 16, 1 << 18, loads_first=True, flags=("-msimd128",)
)
# The same plans, with fused multiply-adds and dot products of bytes.
_RELAXED = ("-msimd128", "-mrelaxed-simd", "-DRELAXED_DOT_IS_UNSIGNED")
WASM32_RELAXED = replace(WASM32, name="wasm32+relaxed", flags=_RELAXED)
ARMV7 = Target(
    "armv7",
    "arm",
    ("neon",),
    4,
    16,
    1 << 17,
    multiplies_by_lane=True,
    flags=("-march=armv7-a", "-mfpu=neon"),
    built_in=(Feature.S8S8_WIDENING,),
)
EXPORT_ONLY = {target.name: target for target in (WASM32, ARMV7)}


def runs_here(target: Target) -> bool:
    return target.architecture == machine.ARCHITECTURE and all(map(cpu_has, target.features))


def native() -> Target:
    if not machine.IS_SUPPORTED:
        raise CompileError(machine.why_unsupported())
    base = next(filter(runs_here, _TARGETS))
    return base.extended(x for x in _EXTENSIONS.get(base.name, ()) if runs_here(base.extended([x])))


def resolve(names: str | Sequence[str], others: Sequence[str] = ()) -> list[Target]:
    """The distinct targets that `names` stand for, best first. The caller takes `others` too."""
    native()
    listed: Sequence[object] = names if isinstance(names, list | tuple) else [names]
    return best_first(_named(name, others) for name in listed or [""])


def best_first(chosen: Iterable[Target]) -> list[Target]:
    def rank(target: Target) -> tuple[int, int, str]:
        base = target.name.partition("+")[0]
        return [*_BASES, base].index(base), -len(target.extensions), target.name

    return sorted(set(chosen), key=rank)


def leading(chosen: Iterable[Target]) -> list[Target]:
    """The best of each architecture. The others are there for older CPUs."""
    best: dict[str, Target] = {}
    for target in best_first(chosen):
        best.setdefault(target.architecture, target)
    return list(best.values())


def _named(name: object, others: Sequence[str]) -> Target:
    if name == "native":
        return native()
    if name == WASM32.name:
        raise CompileError(
            "A .iron file cannot hold WebAssembly. Export the model instead: castiron export "
            "MODEL.pt2 --to web -o FOLDER, or --to c --target wasm32 for its C."
        )
    if name == ARMV7.name:
        raise CompileError(
            "A .iron file cannot hold code for 32-bit Arm. Export the model as C instead: "
            "castiron export MODEL.pt2 --to c --target armv7 -o FOLDER"
        )
    base, *added = str(name).split("+")
    if base not in _BASES:
        choices = ", ".join(["native", *_BASES, *others])
        hint = " 64-bit Arm is aarch64." * base.lower().startswith("arm")
        raise CompileError(f"There is no target {name!r}. Choose from: {choices}.{hint}")
    known = {extension.name: extension for extension in _EXTENSIONS.get(base, ())}
    if unknown := [word for word in added if word not in known]:
        choices = f"It takes +{', +'.join(known)}." if known else "It takes none."
        raise CompileError(f"{base} has no feature {unknown[0]!r}. {choices}")
    if "i8mm" in added:  # every such CPU has both, and some layers suit only the dot product
        added.append("dotprod")
    return _BASES[base].extended(x for x in known.values() if x.name in added)
