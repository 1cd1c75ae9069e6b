"""What the toolchain is known to get wrong must not reach a file."""

import pytest

from castiron._toolchain import clang, targets

ENTRY = """
__attribute__((section(".text.entry"), used)) void entry(void) {{
#ifdef __AVX512F__
  __asm__("{instruction}");
#endif
}}
"""


@pytest.mark.parametrize(
    ("instruction", "code", "stays"),
    [
        ("vpternlogd $184, (%rax), %zmm1, %zmm0 {%k1}", "62f375492500b8", False),
        ("vpternlogq $184, (%rax){1to4}, %ymm1, %ymm17 {%k7}", "62e3f53f2508b8", False),
        ("vpternlogd $184, (%rax), %zmm1, %zmm0", "62f375482500b8", True),
        ("vpternlogd $184, %zmm2, %zmm1, %zmm0 {%k1}", "62f3754925c2b8", True),
    ],
)
def test_masked_logic_on_memory_is_compiled_without_avx512(instruction, code, stays):
    (target,) = targets.resolve("x86_64-v4")
    source = ENTRY.format(instruction=instruction)
    image = clang.build_image({"entry.c": source}, target, lambda *_: None)
    assert (bytes.fromhex(code) in image) == stays
