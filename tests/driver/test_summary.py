"""The line that ends a compile."""

import logging
import re
import sys

import pytest
import torch
from checking import Function
from delegates.crashing import Crashing
from torch import nn

import castiron
from castiron._runtime import gpu, machine
from castiron._runtime.program import describe
from castiron._support.units import quantity


@pytest.fixture
def summary(caplog):
    caplog.set_level(logging.INFO, "castiron")

    def summary(*given, **options):
        program = castiron.compile(*given, **options)
        assert caplog.records[-1].levelno == logging.INFO
        return program, caplog.messages[-1]

    return summary


def error_in(line):
    return float(re.search(r"error (\S+) against", line)[1])


def layers():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 512), nn.Tanh(), nn.Linear(512, 8))
    return model.eval(), (torch.rand(100, 64),)


def test_it_gives_the_size_the_needs_and_the_error_that_verify_finds(summary):
    model, args = layers()
    program, line = summary(model, args, target="generic")
    size = describe(program).file_bytes
    found = re.fullmatch(
        r"(.*); needs an \S+ CPU \(generic\) and (.*) kB of memory; error \S+ against PyTorch", line
    )
    assert found[1] == quantity(size, "B")
    assert float(found[2]) == pytest.approx((size + 100 * 512 * 4) / 1e3, rel=0.1)
    assert error_in(line) == pytest.approx(castiron.verify(program, model, args)["output"], 0.06)


def test_a_quantised_files_error_is_against_the_float_model(summary):
    _, line = summary(*layers(), quantize="int8-dynamic")
    assert line.endswith("against PyTorch, with int8-dynamic rounding")
    assert 1e-3 < error_in(line) < 1e-1


def test_it_says_what_was_not_checked_or_only_by_proxy(summary):
    model, args = Function(torch.relu), (torch.ones(9),)
    _, line = summary(model, args, target=["x86_64-v4", "x86_64-v3"], verify=False)
    assert "with AVX-512 (x86_64-v4) or an x86-64 CPU with AVX2 (x86_64-v3) and" in line
    assert line.endswith("; not checked against PyTorch")

    other = "aarch64" if machine.ARCHITECTURE == "x86_64" else "x86_64-v3"
    _, line = summary(model, args, target=[other, "generic"])
    assert line.endswith(f"0 against PyTorch; {other} was checked by proxy, as code for this CPU")


def test_it_names_a_gpu_and_delegates(summary):
    model, args = Function(torch.tanh), (torch.ones(9),)
    _, line = summary(model, args, target=["cuda", "generic"])
    assert re.search(r"needs an NVIDIA GPU .* free, on an \S+ CPU, or an \S+ CPU \(generic\)", line)
    is_emulated = bool(gpu.why_unusable())
    assert line.endswith("; cuda was checked in an emulator") == is_emulated
    _, line = summary(model, args, delegates=[Crashing(min_block_size=1)])
    assert "; needs the delegate crashing; " in line


def test_only_a_person_who_asked_for_a_compile_is_shown_it(capsys, caplog, monkeypatch):
    model, x = Function(torch.relu), torch.ones(9)

    def shown():
        return [x for x in capsys.readouterr().err.splitlines() if "; needs " in x]

    castiron.compile(model, (x,))
    assert not shown()
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    castiron.compile(model, (x,))
    assert [line.startswith("castiron: ") for line in shown()] == [True]
    with torch.no_grad():
        torch.compile(nn.Linear(9, 9).eval(), backend="castiron")(x)
    assert not shown()
    caplog.set_level(logging.WARNING, "castiron")
    castiron.compile(model, (x,))
    assert not shown()
