"""No Arm code holds a sequence that a Cortex-A53 can get wrong."""

import pytest

from backends.cpu.arm.emulation import AARCH64
from backends.cpu.arm.errata import multiply_adds_after_memory, page_addresses_at_page_ends
from castiron._backends.cpu.toolchain import clang, errata

PRODUCT = """
__attribute__((section(".text.entry"))) long entry(long *p, long a, long b) { return *p * a + b; }
"""
PAGE_END = """
__asm__(".section .text.entry, \\"ax\\"; .globl entry; entry: .rept 1022; nop; .endr;"
        "adrp x0, entry; ldr x1, [x2]; ldr x3, [x0, :lo12:entry]; ret");
"""


@pytest.mark.parametrize(
    ("source", "count", "flags"),
    [
        (PRODUCT, multiply_adds_after_memory, "compiler_flags"),
        (PAGE_END, page_addresses_at_page_ends, "linker_flags"),
    ],
    ids=["835769", "843419"],
)
def test_an_image_has_the_workaround(source, count, flags, monkeypatch):
    def found():
        return count(clang.build_image({"entry.c": source}, AARCH64, lambda *_: None))

    assert found() == 0
    monkeypatch.setattr(errata, flags, lambda _: [])
    assert found() == 1
