"""The calling convention that lets one image run on every system of its architecture.

Windows may write below the stack pointer, and grows a stack one page at a time. Android and Apple
reserve x18, and Apple wants x29 to point at a frame record, even in a leaf.
"""

_CLANG = {
    "x86_64": "-mno-red-zone -fomit-frame-pointer",
    "aarch64": "-ffixed-x18 -fno-omit-frame-pointer -mno-omit-leaf-frame-pointer",
}
_ZIG = {"x86_64": "-mno-red-zone", "aarch64": "-fno-omit-frame-pointer"}


def clang_flags(architecture: str) -> list[str]:
    return [*_CLANG[architecture].split(), "-fstack-clash-protection"]


def zig_flags(architecture: str) -> list[str]:
    """Zig's maths has no frame of a page or more, so it needs no probes."""
    return _ZIG[architecture].split()


def zig_features(architecture: str) -> list[str]:
    return ["reserve_x18"] if architecture == "aarch64" else []
