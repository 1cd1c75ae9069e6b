"""No Arm code holds a sequence that a Cortex-A53 can get wrong."""

import subprocess

import pytest

from backends.cpu.arm.emulation import AARCH64
from backends.cpu.arm.errata import multiply_adds_after_memory, page_addresses_at_page_ends
from castiron._backends.cpu.toolchain import clang, errata
from castiron._runtime import building

PRODUCT = """
__attribute__((section(".text.entry"))) long entry(volatile long *p, long a) {
  while (a > 0) a += *p * a;
  return a;
}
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


def test_the_runtime_finds_its_data_from_the_end_of_a_page(tmp_path):
    (tmp_path / "main.c").write_text("""
const char below[1] = {7};
char above[1] = {9};
int main(void) {
  int a, b;
  __asm__(".balign 4096; .rept 1022; nop; .endr; adrp x0, below; ldr x2, [sp];"
          "ldrb %w0, [x0, :lo12:below];"
          ".balign 4096; .rept 1023; nop; .endr; adrp x1, above; ldr x2, [sp];"
          "ldrb %w1, [x1, :lo12:above]" : "=&r"(a), "=&r"(b) : : "x0", "x1", "x2");
  return 10 * a + b;
}
""")
    patched = building._linux_link(tmp_path, "aarch64", "musl", "main.c", "-static")
    linked = tmp_path / "linked"
    assert page_addresses_at_page_ends(linked.read_bytes()) >= 2
    assert page_addresses_at_page_ends(patched) == 0
    linked.write_bytes(patched)
    assert subprocess.call(["qemu-aarch64", linked]) == 79
