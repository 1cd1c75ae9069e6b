"""Faults of CPUs and of LLVM that would give wrong answers, and what keeps them out."""

import re


def compiler_flags(architecture: str) -> list[str]:
    """A Cortex-A53 can get a 64-bit multiply-add wrong just after a load or store."""
    return ["-mfix-cortex-a53-835769"] if architecture == "aarch64" else []


def linker_flags(architecture: str) -> list[str]:
    """It can also use a wrong address after an ADRP in the last 8 bytes of a page."""
    return ["--fix-cortex-a53-843419"] if architecture == "aarch64" else []


def has_masked_logic_on_memory(code: bytes) -> bool:
    """LLVM, up to 22, can give such a vpternlog the wrong truth table. Few files have one."""
    candidates = re.findall(rb"\x62(?=(...\x25.))", code, re.DOTALL)  # EVEX, and its opcode
    return any(
        opcode_map & 7 == 3 and prefix & 7 == 5 and mask & 7 and operand < 0xC0
        for opcode_map, prefix, mask, _, operand in candidates
    )
