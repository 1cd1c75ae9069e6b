"""The kernels under sanitizers, and in instructions that this CPU may not have."""

import subprocess

import kernel_families as families
import pytest
import torch
import torch.nn.functional as F
from checking import eager
from random_layers import Case, Together
from sanitized import run_sanitized
from stages import (
    TARGETS,
    assert_each_same,
    bundled,
    captured,
    name_of,
    optimised,
    plan_of,
    planned,
)
from steering import cramped, force_scheme, pair_small_slices

from castiron._backends.cpu import codegen
from castiron._backends.cpu.kernels.winograd_schemes import SCHEMES
from castiron._backends.cpu.targets import resolve
from castiron._backends.cpu.toolchain import clang

AVX512 = TARGETS[0]


def loop_nests():
    def function(x):
        y = F.max_pool2d(F.group_norm(x, 1), 3, 2, 1)
        y = F.interpolate(y, scale_factor=2, mode="bilinear").softmax(1)
        return F.pad(y, (1, 2)).transpose(1, 3) + x.mean((2, 3))[:, None, None]

    return [Case("loop nests", function, (torch.randn(2, 19, 7, 21),), "loops")]


def check_sanitized(cases, target, folder):
    model = Together(cases)
    plan = plan_of(optimised(captured(model, *model.args)), target)
    got = run_sanitized(plan, target.lanes, model.args, folder)
    assert_each_same(got, eager(model, *model.args), [case.name for case in cases])


@pytest.mark.parametrize("target", TARGETS, ids=name_of)
def test_direct_kernels_stay_in_bounds(target, monkeypatch, tmp_path):
    force_scheme(monkeypatch, None)
    cases = families.special_direct() + families.depthwise() + families.matrices()
    cases += families.narrow_groups(target.lanes) + families.stems()
    share = cases[TARGETS.index(target) :: len(TARGETS)]
    check_sanitized(share + loop_nests(), *cramped(monkeypatch, [target]), tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("target", TARGETS, ids=name_of)
def test_recurrent_layers_stay_in_bounds(target, monkeypatch, tmp_path):
    check_sanitized(families.recurrent_layers(), *cramped(monkeypatch, [target]), tmp_path)


def test_winograd_along_the_depth_stays_in_bounds(monkeypatch, tmp_path):
    force_scheme(monkeypatch, SCHEMES[1])
    pair_small_slices(monkeypatch)
    check_sanitized(families.slice_pairs(1)[:1], *cramped(monkeypatch, TARGETS[:1]), tmp_path)


@pytest.mark.parametrize("place", range(len(SCHEMES)))
def test_winograd_stays_in_bounds(place, monkeypatch, tmp_path):
    scheme, target = SCHEMES[place], TARGETS[place % len(TARGETS)]
    force_scheme(monkeypatch, scheme)
    check_sanitized(
        families.winograd(scheme.stride)[1:3], *cramped(monkeypatch, [target]), tmp_path
    )


def test_the_sanitizer_sees_a_tensor_overrun(tmp_path):
    x = torch.randn(4, 16)
    plan = planned(lambda x: x.exp() @ x.T, x, target=AVX512)
    buffer = next(iter(plan.offsets))
    object.__setattr__(buffer, "length", buffer.length - 2)
    with pytest.raises(AssertionError, match="AddressSanitizer"):
        run_sanitized(plan, AVX512.lanes, (x,), tmp_path)


def test_real_avx512_code_compiles(monkeypatch):
    force_scheme(monkeypatch, SCHEMES[1])
    cases = [*families.winograd(1)[:1], *families.depthwise()[:2], *families.matrices()[::2]]
    model = Together(cases + loop_nests())
    (built,) = bundled(captured(model, *model.args), AVX512).builds
    assert "avx512f" in built.features
    # In 64-bit code, an EVEX prefix is 0x62; these bits of its last byte ask for 512-bit vectors.
    code = built.image
    wide = sum(code[i] == 0x62 and code[i + 3] & 0x60 == 0x40 for i in range(len(code) - 3))
    assert wide > len(code) / 100


@pytest.mark.parametrize("name", ["x86_64-v4+vnni+bf16", "x86_64-v3", "aarch64+dotprod"])
def test_any_kernels_may_share_a_file(name):
    (target,) = resolve(name)
    source = codegen._file(target.lanes, sorted(x.name for x in clang.INCLUDES[0].glob("*.h")), [])
    command = [*clang.compile_command(target), "-fsyntax-only", "-x", "c", "-"]
    subprocess.run(command, input=source.encode(), check=True)
