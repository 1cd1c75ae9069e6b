"""Exported C avoids the faults of compilers and CPUs that a `.iron` file avoids."""

import ctypes
import re
import subprocess
from pathlib import Path

import pytest
import torch
from checking import Function

import castiron
from castiron._backends.cpu.toolchain.commands import ZIG

CLANGS = (["clang"], [ZIG, "clang", f"-isystem{ZIG.parent}/lib/include", "-ffreestanding"])
AVX512 = ["--target=x86_64-linux-gnu", "-march=x86-64-v4", "-O2", "-Wall", "-Wextra", "-Werror"]
MASKED_ON_MEMORY = re.compile(r"vpternlog[^#\n]*\([^#\n]*\{%k")
I, J = torch.arange(2048, dtype=torch.int32).mul(7919).remainder(2001).sub(1000).chunk(2)  # noqa: E741


def merge_bits(i, j):
    return torch.where(i > 2, (i & 15) | (j & ~15), i)


def exported(function, args, folder, target):
    castiron.export(Function(function), args, to="c", path=folder, target=target, verify=False)
    return sorted(folder.glob("src/*.c"))


def assembly(compiler, source, *flags):
    command = [*compiler, *AVX512, *flags, "-S", source, "-o", "-"]
    return subprocess.check_output(command, text=True)


@pytest.mark.parametrize("target", ["x86_64-v4", "x86_64-v3", "generic"])
def test_no_clang_makes_the_faulty_vpternlog(target, tmp_path):
    sources = exported(merge_bits, (I.clone(), J.clone()), tmp_path / "net", target)
    (steps,) = (source for source in sources if "steps" in source.name)
    for compiler in CLANGS:
        unguarded = assembly(compiler, steps, "-DCASTIRON_NO_AVX512_H", "-DRESTORE_AVX512=")
        assert MASKED_ON_MEMORY.search(unguarded)
        assert not any(MASKED_ON_MEMORY.search(assembly(compiler, file)) for file in sources)


def test_guarded_steps_give_the_right_answer(tmp_path):
    def forward(i, j):
        merged = merge_bits(i, j)
        return merged, (merged[:1000] * 0.37).round().half().float()

    objects = []
    for source in exported(forward, (I.clone(), J.clone()), tmp_path / "net", "x86_64-v4"):
        flags = ["-march=x86-64-v4"] if "steps" in source.name else []  # so any AVX2 CPU runs it
        objects.append(source.with_suffix(".o"))
        subprocess.run(
            ["clang", "-O2", "-fPIC", *flags, "-c", source, "-o", objects[-1]], check=True
        )
    subprocess.run(["gcc", "-shared", *objects, "-o", tmp_path / "net.so"], check=True)
    want = forward(I, J)
    got = [torch.empty_like(tensor) for tensor in want]
    tensors = (torch.zeros(1 << 16), I, J, *got)
    call = ctypes.CDLL(tmp_path / "net.so").net_forward
    assert call(*(ctypes.c_void_p(tensor.data_ptr()) for tensor in tensors)) == 0
    assert all(map(torch.equal, got, want))


def test_other_steps_keep_avx512(tmp_path):
    sources = exported(torch.tanh, (torch.ones(999),), tmp_path / "net", "x86_64-v4")
    assert any("%zmm" in assembly(CLANGS[0], source) for source in sources)


def test_the_guard_hides_each_feature_that_kernels_ask_for():
    package = Path(castiron.__file__).parent
    kernels = "".join(header.read_text() for header in package.glob("_backends/cpu/kernels/*.h"))
    hidden = re.findall(r"#undef (\w+)", (package / "_interop/c/no_avx512.h").read_text())
    assert set(re.findall(r"__AVX512\w+", kernels)) == set(hidden)


def test_the_command_for_arm_has_the_cortex_a53_workarounds(tmp_path):
    exported(torch.relu, (torch.ones(9),), tmp_path / "net", "aarch64")
    command = "cc -mfix-cortex-a53-835769 -Wl,--fix-cortex-a53-843419 -O2"
    assert command in (tmp_path / "net" / "net.h").read_text()
