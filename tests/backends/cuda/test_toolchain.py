"""What the PTX must be, since no test here can run it."""

import re

import pytest

from backends.cuda.ptxas import assemble
from castiron import CompileError
from castiron._backends.cuda import toolchain

HEADERS = """#define LANES 4
#include "special_math.h"
#include "vector_math.h"
#include "gpu.h"
"""


def compiled(source):
    return toolchain.compile_ptx([HEADERS + source], lambda *_: None)[0].decode()


def instructions(ptx, pattern):
    return re.findall(rf"^\s+((?:{pattern})\.\S+)", ptx, re.MULTILINE)


MOVES = """KERNEL void moves(const float *restrict x, uint16_t *restrict y) {
  x = ASSUME_ALIGNED(x, 16), y = ASSUME_ALIGNED(y, 8);
  float *shared = shared_memory();
  const int at = 4 * thread_index();
  UNROLL for (int i = 0; i < 4; i++) shared[at + i] = x[at + i];
  barrier();
  UNROLL for (int i = 0; i < 4; i++) y[at + i] = to_float16(shared[252 - at + i]);
}"""


def test_aligned_neighbours_move_together_and_in_their_own_state_space():
    ptx = compiled(MOVES)
    assert ".version 7.0\n.target sm_80\n" in ptx
    accesses = [x for x in instructions(ptx, "ld|st") if ".param" not in x]
    assert [x.split(".")[:2] for x in accesses] == [
        ["ld", "global"],
        ["st", "shared"],
        ["ld", "shared"],
        ["st", "global"],
    ]
    assert [x for x in instructions(ptx, "cvt") if "f16" in x] == ["cvt.rn.f16x2.f32"] * 2


def test_arithmetic_is_ieee_and_fused_only_within_an_expression():
    ptx = compiled("""KERNEL void sums(float *x, const uint16_t *half) {
      float product = x[0] * x[1];
      x[0] = __builtin_sqrtf(product + x[2]) / (x[3] * x[4] + from_float16(*half));
    }""")
    assert sorted(instructions(ptx, "add|mul|fma|div|sqrt|cvt")) == [
        "add.rn.f32",
        "cvt.f32.f16",
        "div.rn.f32",
        "fma.rn.f32",
        "mul.rn.f32",
        "sqrt.rn.f32",
    ]


def test_a_barrier_is_not_copied_into_branches():
    ptx = compiled("""KERNEL void branches(volatile int *x) {
      const bool odd = thread_index() & 1;
      if (odd) x[0] = 1;
      barrier();
      if (odd) x[1] = 2;
    }""")
    assert instructions(ptx, "bar") == ["bar.sync"]


def test_every_scalar_function_compiles_and_assembles():
    headers = "".join(
        (toolchain.INCLUDES[1] / name).read_text() for name in ("scalar_math.h", "special_math.h")
    )
    functions = re.findall(r"double (real_\w+)\(([^)]*)\)", headers)
    assert {"real_exp", "real_bessel_y1", "real_zeta"} <= dict(functions).keys()
    calls = [
        f"x[{3 + i}] = {name}({', '.join(f'x[{j}]' for j in range(parameters.count(',') + 1))});"
        for i, (name, parameters) in enumerate(functions)
    ]
    ptx = compiled(f"KERNEL void all(double *x) {{ {' '.join(calls)} }}")
    assert not re.search(r"\.(extern|visible|weak) \.func", ptx)
    assert assemble(ptx.encode()).keys() == {"all"}


def test_a_module_takes_only_the_maths_that_it_calls(monkeypatch):
    ptx = compiled("""KERNEL void eight(double *x) {
      UNROLL for (int i = 0; i < 8; i++) x[i] = real_atan(x[i]);
    }""")
    assert re.findall(r"^\.func .* (\w+)\($", ptx, re.MULTILINE) == ["atan"]
    assert len(ptx) < 10_000
    monkeypatch.delattr(toolchain, "_maths")
    assert ".func" not in compiled(MOVES)


def test_the_same_source_gives_the_same_bytes(tmp_path, monkeypatch):
    first = compiled(MOVES)
    monkeypatch.setenv("CASTIRON_CACHE", str(tmp_path))
    assert compiled(MOVES) == first
    assert str(toolchain.INCLUDES[0]) not in first


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("KERNEL void k(void) { int unused; }", "unused variable"),
        ("void absent(void); KERNEL void k(void) { absent(); }", "no such function.*absent"),
    ],
)
def test_a_warning_or_a_missing_function_is_an_error(source, message):
    with pytest.raises(CompileError, match=message):
        compiled(source)


def test_the_assembler_reports_a_stack():
    ptx = compiled("""KERNEL void stacked(int *x) {
      volatile int local[100];
      local[x[0]] = 1;
      x[1] = local[x[2]];
    }""")
    usage = assemble(ptx.encode(), "sm_90")["stacked"]
    assert (usage.spill_bytes, usage.stack_bytes) == (0, 400)
    assert usage.registers > 0
