"""Models that the user quantised with torchao keep their scales."""

import pytest
import torch
from checking import eager, layers
from executorch.backends.xnnpack.quantizer import xnnpack_quantizer as xnnpack
from torch import nn
from torchao.quantization.pt2e import move_exported_model_to_eval, quantize_pt2e
from torchao.quantization.pt2e.quantizer import x86_inductor_quantizer as x86

import castiron
from castiron._frontends.torch.converters import quantised
from quantise.models import images


class Classifier(nn.Module):
    def __init__(self, is_trained):
        super().__init__()
        # For training, torchao takes most of a minute to fold one batch norm.
        norm = nn.Identity() if is_trained else nn.BatchNorm2d(16)
        self.stem = nn.Sequential(nn.Conv2d(3, 16, 3, 2, 1), norm, nn.ReLU())
        self.block = nn.Conv2d(16, 16, 3, 1, 1)
        self.head = nn.Linear(32, 40)

    def forward(self, x):
        x = self.stem(x)
        x = torch.cat([x + self.block(x), x], 1)
        return self.head(nn.functional.max_pool2d(x, 2).permute(0, 2, 3, 1))


def quantizer(name, **options):
    if name == "xnnpack":
        config = xnnpack.get_symmetric_quantization_config(**options)
        return xnnpack.XNNPACKQuantizer().set_global(config)
    config = x86.get_default_x86_inductor_quantization_config(**options)
    return x86.X86InductorQuantizer().set_global(config)


@pytest.mark.parametrize(
    ("name", "options", "integer_layers"),
    [
        ("xnnpack", {"is_per_channel": True}, 3),
        ("xnnpack", {"is_qat": True}, 3),
        ("xnnpack", {"is_dynamic": True, "is_per_channel": True}, 1),
        ("x86", {}, 3),
        ("x86", {"is_qat": True}, 3),
        ("x86", {"is_dynamic": True}, 1),
    ],
)
def test_it_runs_on_integer_kernels(name, options, integer_layers, tmp_path):
    is_trained, (example, *data) = options.get("is_qat", False), images(5)
    module = torch.export.export(Classifier(is_trained).train(is_trained), example).module()
    prepare = quantize_pt2e.prepare_qat_pt2e if is_trained else quantize_pt2e.prepare_pt2e
    module = prepare(module, quantizer(name, **options))
    for sample in data:
        module(*sample)
    module = move_exported_model_to_eval(quantize_pt2e.convert_pt2e(module))
    source = torch.export.export(module, example)
    if name == "x86":
        torch.export.save(source, source := tmp_path / "model.pt2")

    program = castiron.compile(source)
    assert sum("int8" in layer.kernel for layer in layers(program)) >= integer_layers
    # With other scales, every value would differ. Here only those do that a near tie decides.
    got, want = program(*data[0]), eager(module, *data[0])
    assert torch.isclose(got, want, atol=1e-5).float().mean() > 0.9
    assert (got - want).abs().max() <= want.abs().max() / 50
    with pytest.raises(castiron.CompileError, match="quantised already"):
        castiron.compile(source, quantize="w8")


def test_a_fault_in_reading_its_scales_is_found(monkeypatch):
    module, x = nn.Linear(32, 8).eval(), torch.randn(4, 32)
    module = torch.export.export(module, (x,)).module()
    module = quantize_pt2e.prepare_pt2e(module, quantizer("xnnpack"))
    module(x)
    source = torch.export.export(quantize_pt2e.convert_pt2e(module), (x,))
    read = quantised._parameters
    monkeypatch.setattr(quantised, "_parameters", lambda c, scale, zero: read(c, scale * 2, zero))
    with pytest.raises(castiron.VerifyError, match="dB above the noise"):
        castiron.compile(source)
