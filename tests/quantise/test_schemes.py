"""Each scheme through `compile`, as a user meets it."""

import re

import numpy as np
import pytest
import torch
from checking import Function, eager, layers
from torch import nn
from torch.export import Dim

import castiron
from castiron._backends.cpu.kernels import low_precision
from castiron._cli import main
from castiron._ir.quantised import fits_16_bits
from castiron._quantise import rounding
from castiron._reference.answers import decibels
from castiron._runtime.opened import open_method
from castiron._runtime.program import describe
from quantise.models import Detector, Tagger, images


def kernels(program):
    return {layer.module: layer.kernel for layer in layers(program)}


def weight_bytes(program):
    return open_method(program).build.weights.size


def test_int8_keeps_activations_in_bytes_and_box_decoding_in_floats(caplog):
    model, (x,) = Detector(), *images(1)
    program = castiron.compile(model, (x,), quantize="int8", calibration=iter(images(16)))
    got, want = program(x).numpy(), eager(model, x).numpy()
    assert decibels(got[:, :1], want[:, :1]) > 35 and decibels(got[:, 1:], want[:, 1:]) > 35

    steps = open_method(program).step_map().steps
    made = [(result.module, result.dtype) for step in steps for result in step.results]
    before_head = made[: [module for module, _ in made].index("head")]
    assert len(before_head) >= 5 and {dtype for _, dtype in before_head} == {"uint8"}
    assert "int8" not in kernels(program)["decode"]
    assert not any("copy" in layer.operators for layer in layers(program)[: len(before_head)])

    assert re.search(r"int8: the file takes [\d.]+ kB", caplog.text)
    assert re.search(r"'output': \d\d\.\d dB", caplog.text)
    assert re.search(r"7 of 8 layers.*\n.* \(models.py:\d+\): \d\d\.\d dB", caplog.text)


def test_16a4w_has_few_weights_and_fine_activations():
    model, (x,) = Detector(), *images(1)
    options = {"quantize": "16a4w", "calibration": images(16), "keep_float": ["stem", "block.4"]}
    program = castiron.compile(model, (x,), **options)
    assert decibels(program(x).numpy(), eager(model, x).numpy()) > 25
    int4_layers = {name for name, kernel in kernels(program).items() if "int4" in kernel}
    assert int4_layers == {"block.0", "branch", "head"}


@pytest.mark.parametrize(
    ("options", "least_decibels", "most_bytes"),
    [
        ({}, 100, 4.3),
        ({"precision": "float16"}, 65, 2.25),
        ({"precision": "bfloat16"}, 47, 2.25),
        ({"quantize": "w8"}, 42, 1.5),
        ({"quantize": "w4"}, 22, 1.3),
        ({"quantize": "int8-dynamic", "precision": "float16"}, 33, 2.5),
    ],
    ids=lambda x: "+".join(x.values()) if isinstance(x, dict) else "",
)
@pytest.mark.parametrize(("sizes", "target"), [((630, 64, 192), "native"), ((), "x86_64-v3")])
def test_size_and_noise_with_a_tied_embedding(options, least_decibels, most_bytes, sizes, target):
    # The widths leave little of a panel empty on their target, so the bytes are the weights alone.
    model, count = Tagger(*sizes), {1: Dim("count", min=1, max=70)}
    tokens = torch.randint(600, (2, 9))
    program = castiron.compile(model, (tokens,), dynamic_shapes=[count], target=target, **options)
    tokens = torch.randint(600, (2, 67))
    assert decibels(program(tokens).numpy(), eager(model, tokens).numpy()) > least_decibels
    assert weight_bytes(program) < most_bytes * sum(x.numel() for x in model.parameters())
    with pytest.raises(castiron.RunError, match=r"embedding.*out of range"):
        program(tokens + 630)


@pytest.mark.parametrize("scheme", ["int8", "16a4w"])
def test_dynamic_sizes_in_one_and_three_dimensions(scheme):
    volume = nn.Sequential(nn.Conv3d(2, 6, 3, 1, 1), nn.MaxPool3d(2), nn.Upsample(scale_factor=2))
    line = nn.Sequential(nn.Conv1d(6, 8, 5), nn.MaxPool1d(3), nn.ConvTranspose1d(8, 4, 4, 2))
    model = nn.Sequential(volume, nn.Conv3d(6, 6, 3, padding=1), nn.Flatten(2), line).eval()
    data = [(torch.randn(batch, 2, 4, 6, 8),) for batch in (2, 1, 3)]
    options = {"dynamic_shapes": [{0: Dim("batch", min=1, max=3)}], "calibration": data}
    program = castiron.compile(model, data[0], quantize=scheme, **options)
    assert decibels(program(*data[2]).numpy(), eager(model, *data[2]).numpy()) > 20


def test_state_is_calibrated_over_calls_in_a_row():
    class Recurrent(nn.Module):
        def __init__(self):
            super().__init__()
            self.new, self.old = nn.Linear(32, 32), nn.Linear(32, 32)
            self.register_buffer("h", torch.zeros(1, 32))

        def forward(self, x):
            return self.h.copy_(torch.tanh(self.new(x) + self.old(self.h))).clone()

    model, data = Recurrent().eval(), [(torch.randn(1, 32),) for _ in range(32)]
    program = castiron.compile(model, data[0], quantize="int8", calibration=data)
    for (x,) in data[:4]:
        assert decibels(program(x).numpy(), eager(model, x).numpy()) > 28


def test_int8_dynamic_spreads_outliers_that_it_has_not_seen():
    """With no rotation, both layers give under 30 dB."""

    class Siblings(nn.Module):
        def __init__(self):
            super().__init__()
            self.narrowing, self.widening = nn.Linear(512, 96), nn.Linear(512, 600)

        def forward(self, x):
            return self.narrowing(x), self.widening(x)

    model, x = Siblings().eval(), torch.randn(40, 512)
    program = castiron.compile(model, (x,), quantize="int8-dynamic")
    x[:, [7, 300]] = torch.tensor([-30.0, 25])
    pairs = zip(program(x), eager(model, x), strict=True)
    narrowing, widening = (decibels(got.numpy(), want.numpy()) for got, want in pairs)
    assert narrowing > 37.5 and widening > 35.5
    assert sum("rotate" in layer.operators for layer in layers(program)) == 1


@pytest.mark.parametrize("scheme", ["int8-dynamic", "w4"])
def test_an_output_layer_that_another_method_reads_as_an_embedding_is_stored_once(scheme):
    table = nn.Embedding(2000, 64).eval()
    both = Function(lambda tokens: scores(table(tokens).tanh()))
    scores = Function(lambda x: nn.functional.linear(x, table.weight))
    methods = {
        "scores": torch.export.export(scores, (torch.randn(1, 64),)),
        "both": torch.export.export(both, (torch.tensor([[3, 1999]]),)),
    }
    assert weight_bytes(castiron.compile(methods, quantize=scheme)) < 1.25 * table.weight.numel()


def test_an_example_of_zeros_does_not_hide_the_noise(caplog):
    castiron.compile(nn.Linear(64, 64, False).eval(), (torch.zeros(2, 64),), quantize="w4")
    assert re.search(r"'output': 2\d\.\d dB", caplog.text)


def test_a_layer_that_suffers_stays_float(caplog):
    """It ignores one huge input, beside which 8 bits leave nothing of the others."""
    model = nn.Sequential(nn.Linear(32, 32), nn.Linear(32, 8)).eval()
    model[0].weight.data[:, 0] = 0
    data = [(torch.randn(50, 32) * torch.tensor([3000.0] + [1] * 31),) for _ in range(3)]
    program = castiron.compile(model, data[0], quantize="int8", calibration=data)
    assert ["int8" in kernels(program)[name] for name in "01"] == [False, True]
    assert "1 stay float" in caplog.text


def test_what_rounding_would_ruin_reads_floats():
    """At the concat's scale nothing is left of y, and a logarithm magnifies errors."""
    a, b, c, d, e = (nn.Conv2d(n, 8, 1).requires_grad_(False) for n in (16, 8, 8, 8, 8))

    def function(x, y, z):
        return a(torch.cat([x, y], 1)), c(b(y).relu()), e(d(z) + z.log())

    def sample():
        x, y, z = torch.randn(3, 1, 8, 6, 6)
        return 100 * x, y, z**4 + 1e-4

    data = [sample() for _ in range(8)]
    program = castiron.compile(Function(function), data[0], quantize="int8", calibration=data)
    for got, want in zip(program(*data[1]), function(*data[1]), strict=True):
        assert decibels(got.numpy(), want.numpy()) > 15


def test_half_precision_still_finds_what_the_program_would_forget(tmp_path):
    class Counting(nn.Linear):
        def forward(self, x):
            with open(tmp_path / "calls", "a") as file:  # it counts where capture cannot see
                file.write(".")
                return super().forward(x) * file.tell()

    with pytest.raises(castiron.VerifyError, match="differ from PyTorch's"):
        castiron.compile(Counting(8, 8).eval(), (torch.randn(2, 8),), precision="float16")


def test_verify_checks_the_integers_and_shapes_of_a_quantised_file():
    class Choosing(nn.Linear):
        def forward(self, x):
            return super().forward(x).argmax(1), super().forward(x)

    x = torch.randn(50, 32)
    program = castiron.compile(Choosing(32, 50).eval(), (x,), quantize="w8")
    with pytest.raises(castiron.VerifyError, match=r"(?s)values differ.*shape \(50, 50\), where"):
        castiron.verify(program, Choosing(32, 10).eval(), (x,))


def test_a_faulty_kernel_is_found_in_its_step(monkeypatch):
    scaled = low_precision._scaled

    def wrong(s, request, axis, zero_point, epilogue):
        (layer,) = s.graph.users[request.weight]
        return scaled(s, request, axis, zero_point + (layer.origin.module == "branch"), epilogue)

    monkeypatch.setattr(low_precision, "_scaled", wrong)
    with pytest.raises(castiron.VerifyError, match=r"differs from the quantised graph.*models.py"):
        castiron.compile(Detector(), *images(1), quantize="int8", calibration=images(4))


def test_verify_allows_for_the_noise_and_no_more():
    model, tokens = Tagger(), torch.randint(600, (1, 9))
    program = castiron.compile(model, (tokens,), quantize="w4")
    assert 1e-4 < castiron.verify(program, model, (tokens,))["output"] < 0.2
    with pytest.raises(castiron.VerifyError, match="dB above the noise"):
        castiron.verify(program, Tagger(), (tokens,))


def test_the_command_line_takes_samples_along_either_axis(tmp_path):
    model, data = nn.Conv2d(3, 8, 3).eval(), np.random.default_rng(0).normal(size=(6, 3, 8, 8))
    torch.export.save(torch.export.export(model, *images(1, 8)), tmp_path / "model.pt2")
    np.savez(tmp_path / "batch.npz", input=data.astype(np.float32))
    np.savez_compressed(tmp_path / "stacked.npz", np.asfortranarray(data[:, None], ">f8"))
    for name in ("batch", "stacked"):
        flags = ["--quantize", "int8", "--calibration", str(tmp_path / f"{name}.npz")]
        assert (
            main(["compile", str(tmp_path / "model.pt2"), "-o", str(tmp_path / name), *flags]) == 0
        )
    assert (tmp_path / "batch").read_bytes() == (tmp_path / "stacked").read_bytes()


def test_a_file_asks_only_for_instructions_that_it_uses():
    def target(**options):
        model, names = nn.Linear(32, 8).eval(), ["x86_64-v4+bf16+vnni"]
        program = castiron.compile(
            model, (torch.randn(2, 32),), target=names, verify=False, **options
        )
        return describe(program).target

    assert target() == "x86_64-v4"
    assert target(quantize="w4") == target(quantize="w8") == "x86_64-v4+vnni"
    assert target(precision="bfloat16") == "x86_64-v4+bf16"


IMAGE = torch.zeros(1, 3, 8, 8)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"calibration": None}, "int8 needs calibration data"),
        ({"calibration": []}, "calibration data is empty"),
        ({"calibration": IMAGE}, "is one Tensor. Give an iterable of input tuples"),
        ({"calibration": "missing.npz"}, "Cannot read the calibration data.*missing.npz"),
        (
            {"calibration": [(IMAGE,), (IMAGE[0],)]},
            r"sample 2 for forward: 'input' needs shape \[1, 3, 8, 8\]",
        ),
        ({"calibration": [(IMAGE, IMAGE)]}, "sample 1 for forward: it has 2 values"),
        ({"calibration": [{"x": IMAGE}]}, r"it has \['x'\], and the model takes \['input'\]"),
        ({"calibration": [(IMAGE.byte(),)]}, "needs float32, and got uint8"),
        ({"calibration": [("cat.jpg",)]}, "needs numbers, and got str"),
        ({"calibration": [(IMAGE,), (IMAGE / 0,)]}, "sample 2 for forward: 'input' holds a NaN"),
        ({}, "is zero or empty in every calibration sample"),
        ({"quantize": "int4"}, "no scheme 'int4'. Choose from: int8,"),
        ({"quantize": "w4"}, "only for int8 and 16a4w"),
        ({"quantize": "w4", "calibration": None}, "w4 suits no layer"),
        ({"precision": "half"}, "no precision 'half'"),
        ({"keep_float": ["1"]}, "keep_float names '1'.*nearest are: '0'"),
        ({"keep_float": "0"}, "a list of module paths"),
        ({"target": "x86_64-v3+bf16"}, r"no feature 'bf16'. It takes \+vnni"),
        ({"keep_float": iter(["0"])}, "a list of module paths"),
        ({"target": None}, "no target None"),
    ],
)
def test_bad_options_are_explained(options, message):
    model = nn.Sequential(nn.Conv2d(3, 8, 3)).eval()
    with pytest.raises(castiron.CompileError, match=message):
        castiron.compile(
            model, (IMAGE,), **{"quantize": "int8", "calibration": [(IMAGE,)]} | options
        )


@pytest.mark.parametrize("shape", [(20, 64, 3, 3), (9, 3, 7, 7), (30, 200), (4, 8)])
def test_headroom_costs_about_one_bit(shape):
    weight = torch.randn(shape)
    weight[0], weight[1] = 0, weight[1].abs()
    whole, scales = rounding.by_channel_with_headroom(weight)
    assert fits_16_bits(whole.numpy(), 1 if shape[1] % 8 else 2)
    assert decibels((whole.flatten(1) * scales[:, None]).numpy(), weight.flatten(1).numpy()) > 35
