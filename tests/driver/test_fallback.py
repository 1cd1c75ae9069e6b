"""A special instruction that gives wrong answers is left out, and the user is told."""

import pytest
import torch
from torch import nn

import castiron
from castiron._backends.cpu import build, targets
from castiron._backends.cpu.targets import Extension, Feature
from castiron._driver import pipeline
from castiron._driver.fallback import with_fallback
from castiron._reference.answers import decibels

# Every CPU has these two.
EXTENSIONS = (
    Extension("dot", "", "-DHAS_DOT", Feature.U8S8_DOT),
    Extension("bf16", "", "-DHAS_BF16", Feature.BF16_DOT),
)
X = torch.rand(4, 64, generator=torch.Generator().manual_seed(0))
OPTIONS = {"target": "generic+dot+bf16", "quantize": "int8-dynamic"}


@pytest.fixture(scope="module")
def model():
    torch.manual_seed(0)
    return torch.export.export(nn.Linear(64, 16).eval(), (X,))


@pytest.fixture
def break_if(monkeypatch):
    """Where the preprocessor finds the condition true, the kernels' sums are doubled."""
    monkeypatch.setitem(targets._EXTENSIONS, "generic", EXTENSIONS)
    monkeypatch.setattr(pipeline, "without_idle_extensions", lambda target, _: target)
    monkeypatch.setattr(pipeline, "with_fallback", with_fallback)
    real = build.clang.build_image

    def break_if(condition):
        fault = f"\n#if {condition}\n* 2\n#endif\n"

        def build_image(sources, *others):
            texts = (text.replace("sums[i]", f"(sums[i]{fault})") for text in sources.values())
            return real(dict(zip(sources, texts, strict=True)), *others)

        monkeypatch.setattr(build.clang, "build_image", build_image)

    return break_if


@pytest.mark.parametrize(
    ("condition", "left"),
    [
        ("HAS_DOT", "generic+bf16"),
        ("HAS_BF16", "generic+dot"),
        ("HAS_DOT || HAS_BF16", "generic"),
    ],
)
def test_only_the_failing_instructions_go(model, break_if, condition, left, caplog):
    break_if(condition)
    program = castiron.compile(model, **OPTIONS)
    assert program.target == left
    (note,) = [x for x in caplog.messages if "wrong answers" in x]
    assert "generic+dot+bf16 gave" in note and f"built {left} instead" in note
    x = torch.randn(4, 64)
    assert decibels(program(x.numpy()), model.module()(x).detach().numpy()) > 30


def test_a_fault_of_every_build_is_still_an_error(model, break_if):
    break_if("1")
    with pytest.raises(castiron.VerifyError, match="differs from the quantised graph"):
        castiron.compile(model, **OPTIONS)


def test_exported_c_does_not_ask_for_the_failing_instruction(model, break_if, tmp_path):
    break_if("HAS_DOT")
    castiron.export(model, to="c", path=tmp_path / "net", **OPTIONS)
    header = (tmp_path / "net/net.h").read_text()
    assert "-DHAS_BF16" in header and "-DHAS_DOT" not in header
