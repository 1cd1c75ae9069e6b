"""What the toolchain is known to get wrong must not reach a file."""

import os

import pytest

from castiron._backends.cpu import targets
from castiron._backends.cpu.toolchain import cache, clang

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


def test_the_cache_drops_what_was_used_least_recently(tmp_path, monkeypatch):
    monkeypatch.setenv("CASTIRON_CACHE", str(tmp_path))
    monkeypatch.setattr(cache, "MOST_BYTES", 1 << 20)
    theirs = tmp_path / "notes.o"
    theirs.write_bytes(bytes(2 << 20))
    made = []

    def use(recipe):
        assert cache.cached(recipe, lambda: made.append(recipe) or bytes(50_000)) == bytes(50_000)
        entries = set(tmp_path.iterdir()) - {theirs}
        assert sum(path.stat().st_size for path in entries) <= 1 << 20
        for path in tmp_path.iterdir():  # a second passes
            os.utime(path, (0, path.stat().st_mtime - 1))

    for number in (*range(50), 49, 45, 0):
        use(b"often")
        use(b"%d" % number)
    assert [made.count(recipe) for recipe in (b"often", b"49", b"45", b"0")] == [1, 1, 1, 2]
    assert theirs.exists()
