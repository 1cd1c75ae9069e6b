"""Images keep to the portable calling convention. Running them would show no breach: wine commits
a whole stack, and nothing else here writes below it or to x18."""

import functools
import re
import subprocess

import kernel_families as families
import pytest
import torch
import torch.nn.functional as F
from random_layers import Case, Together, convolution, linear
from stages import captured, optimised

from castiron._backends.cpu import targets
from castiron._backends.cpu.build import generate
from castiron._backends.cpu.toolchain import clang, convention
from castiron._support.dump import Dump

PAGE = 4096
MATHS = re.findall(r"FROM_LIBM\((\w+)\);", (clang.INCLUDES[0] / "scalar_math.h").read_text())

# Each tempts the compiler into a breach.
TEMPTATIONS = """
long leaf(long i) { volatile long a[8]; a[i] = i; return a[3]; }
long large_frame(long i) { volatile char a[70000]; a[i] = 1; return a[9]; }
long small_frame(long i) { volatile char a[5000]; a[i] = 1; return a[9]; }
long pressure(volatile long *p) {
  long v[24];
  _Pragma("unroll") for (int i = 0; i < 24; i++) v[i] = p[i];
  _Pragma("unroll") for (int i = 0; i < 24; i++) p[i] = v[23 - i];
  return 0;
}
__attribute__((section(".text.entry"))) long entry(long (*f)(long (*)(long), ...)) {
  return 1 + f(leaf, large_frame, small_frame, pressure);
}
"""


def functions_of(sources, target, monkeypatch, folder, keep=()):
    """Each function's instructions. They are linked once more, to keep the data apart."""
    linked, link = [], clang.link
    monkeypatch.setattr(clang, "link", lambda made, *rest: linked.append(made) or link(made, *rest))
    clang.build_image(sources, target, lambda *_: None)
    options = ["--entry=entry", *(f"--undefined={name}" for name in keep)]
    (folder / "image").write_bytes(link(linked[-1], target, options))
    command = ["llvm-objdump", "-d", "--no-show-raw-insn", "--no-leading-addr", folder / "image"]
    text = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    parts = re.split(r"^.*<(\S+)>:$", text, flags=re.M)[1:]
    return [
        (name, [" ".join(re.split(r" # | // | <", line)[0].split()) for line in body.splitlines()])
        for name, body in zip(parts[::2], parts[1::2], strict=True)
    ]


def x86_breaches(code):
    for line, following in zip(code, [*code[1:], ""], strict=True):
        if re.search(r"-\w+\(%rsp", line) and not line.startswith("lea"):
            yield "red zone"
        if grown := re.fullmatch(r"subq \$(\w+), %rsp", line):
            size = int(grown[1], 0)
            if size > PAGE or (
                size == PAGE and not re.fullmatch(r"movq \$0(x0)?, \(%rsp\)", following)
            ):
                yield "no probe"
        elif re.fullmatch(r"(sub|mov)q %(?!rbp)\w+, %rsp", line):
            yield "no probe"


def arm_breaches(code):
    for at, line in enumerate(code):
        if re.search(r"\b[xw]18\b", line):
            yield "x18"
        if re.search(r"\[sp, #-\w+\](?!!)", line):
            yield "red zone"
        if grown := re.fullmatch(r"sub sp, sp, #(\w+), lsl #12", line):
            is_touched = any(re.fullmatch(r"(ldr|str) xzr, \[sp\]", x) for x in code[at : at + 3])
            if int(grown[1], 0) > 1 or not is_touched:
                yield "no probe"
    has_record = any(re.match(r"(mov|add) x29, sp", line) for line in code)
    # A leaf needs none, if it leaves x29 alone. It may save and restore it, to pad its frame.
    if not has_record and any(re.match(r"blr? |(?!ld|st)\w+ [xw]29,", line) for line in code):
        yield "no frame record"


def breaches(functions, target):
    find = x86_breaches if target.architecture == "x86_64" else arm_breaches
    return {(kind, name) for name, code in functions for kind in find(code)}


@functools.cache
def graph():
    heads = tuple(torch.randn(1, 2, 40, 64) for _ in range(3))
    doubles = (torch.rand(9, dtype=torch.float64),)
    model = Together(
        [
            convolution("winograd", 32, 32, (32, 32), (3, 3), padding=1),
            linear((23,), 31, 29),
            families.depthwise()[0],
            Case("attention", F.scaled_dot_product_attention, heads, "attention"),
            Case("maths", lambda x: x.lgamma().sort().values, doubles, "loops"),
        ]
    )
    return optimised(captured(model, *model.args))


@pytest.mark.parametrize("name", ["x86_64-v4", "aarch64"])
def test_kernels_and_scalar_maths_keep_to_it(name, monkeypatch, tmp_path):
    (target,) = targets.resolve(name)
    code = generate([graph()], targets.Options(target), Dump(), lambda _: None)
    functions = functions_of(code.sources, target, monkeypatch, tmp_path, keep=MATHS)
    assert sum(len(lines) for _, lines in functions) > 5000
    assert len(functions) > len(MATHS) > 25
    assert not breaches(functions, target)


@pytest.mark.parametrize(
    ("name", "kinds"),
    [("x86_64-v3", {"red zone", "no probe"}), ("aarch64", {"x18", "no probe", "no frame record"})],
)
def test_each_breach_is_found_without_the_flags(name, kinds, monkeypatch, tmp_path):
    def found():
        return breaches(functions_of({"a.c": TEMPTATIONS}, target, monkeypatch, tmp_path), target)

    (target,) = targets.resolve(name)
    assert not found()
    monkeypatch.setattr(convention, "clang_flags", lambda _: ["-fomit-frame-pointer"])
    assert {kind for kind, _ in found()} == kinds
