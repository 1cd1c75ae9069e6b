"""Models from torchao's `quantize_` keep their integers."""

import pytest
import torch
from checking import assert_same, check, eager, layers, net
from torch import nn
from torchao import quantization as ao
from torchao.prototype.quantization.int4 import PrototypeInt4WeightOnlyConfig
from torchao.quantization.granularity import PerAxis, PerGroup, PerTensor

import castiron
from castiron._reference.torch_private import RELEASE
from castiron._runtime.program import describe

ASYMMETRIC = ao.MappingType.ASYMMETRIC


def quantised(layer, config):
    ao.quantize_(holder := nn.Sequential(layer), config, lambda module, _: module is layer)
    return holder[0].eval()


def intx(dtype, granularity, **options):
    return ao.IntxWeightOnlyConfig(weight_dtype=dtype, granularity=granularity, **options)


def side_by_side(parts):
    """Each has an input of its own, so that none is merged with another."""

    def forward(self, *inputs):
        return [part(x) for part, x in zip(self.parts, inputs, strict=True)]

    return net(forward, parts=nn.ModuleList(parts))


def kernels(program, *words):
    return [x.kernel for x in layers(program) if any(word in x.kernel for word in words)]


def test_weight_only_layers_have_exactly_torchaos_weights():
    """An identity matrix reads the weights back. Few rows and many take different paths."""
    cases = [
        (ao.Int8WeightOnlyConfig(), 37, 50, 8, torch.float32),
        (ao.Int8WeightOnlyConfig(granularity=PerGroup(16)), 64, 40, 8, torch.float32),
        (intx(torch.int4, PerGroup(32)), 64, 33, 4, torch.float32),
        (intx(torch.int3, PerGroup(8), mapping_type=ASYMMETRIC), 40, 7, 4, torch.float32),
        (intx(torch.int6, PerAxis(0), mapping_type=ASYMMETRIC), 31, 16, 8, torch.float32),
        (intx(torch.int4, PerGroup(32), mapping_type=ASYMMETRIC), 64, 16, 4, torch.bfloat16),
        (intx(torch.int8, PerGroup(16)), 32, 16, 8, torch.float16),
    ]
    model = side_by_side(
        quantised(nn.Linear(inputs, outputs, bias=False, dtype=dtype), config)
        for config, inputs, outputs, _, dtype in cases
    )
    eyes = [torch.eye(inputs, dtype=dtype) for _, inputs, _, _, dtype in cases]
    rows = tuple({0: torch.export.Dim(f"rows{i}", min=1, max=64)} for i in range(len(cases)))
    source = torch.export.export(model, tuple(eyes), dynamic_shapes=(rows,))
    program = castiron.compile(source, verify=False)
    assert [x.split()[1] for x in kernels(program, "weight-only")] == [f"{x[3]}-bit" for x in cases]
    for inputs in (eyes, [x[:1] for x in eyes], [x[-2:] for x in eyes], [x[5:8] for x in eyes]):
        assert_same(program(*inputs), eager(model, *inputs), 0)


def test_quantised_activations_are_torchaos_too(tmp_path):
    dynamic, grouped = (
        ao.Int8DynamicActivationInt8WeightConfig,
        ao.Int8DynamicActivationIntxWeightConfig,
    )
    configs = [
        dynamic(),
        dynamic(act_mapping_type=ASYMMETRIC, granularity=PerTensor()),
        ao.Int8StaticActivationInt8WeightConfig(
            torch.full((1, 1, 1), 0.03), granularity=PerTensor()
        ),
        grouped(weight_granularity=PerAxis(0)),
        grouped(weight_dtype=torch.int4, weight_granularity=PerGroup(16)),
    ]
    model = side_by_side(quantised(nn.Linear(48, 20), config) for config in configs)
    inputs = [torch.randn(2, 3, 48) + place for place in range(len(configs))]
    torch.export.save(torch.export.export(model, tuple(inputs)), path := tmp_path / "model.pt2")
    program = castiron.compile(path)
    assert len(kernels(program, "int8")) == 4 and len(kernels(program, "weight-only 4")) == 1
    inputs = [torch.rand(2, 3, 48) ** 3 * 9 - 1 for _ in configs]
    assert_same(program(*inputs), eager(model, *inputs))


def test_the_file_is_the_size_of_the_integers():
    def forward(self, tokens):
        x = self.shared(self.shared(self.nibbles(tokens) + self.bytes(tokens)).relu())
        return self.norm(self.packed(x[0]))

    int4 = intx(torch.int4, PerGroup(128), mapping_type=ASYMMETRIC)
    model = net(
        forward,
        nibbles=quantised(nn.Embedding(1024, 512), int4),
        bytes=quantised(nn.Embedding(1024, 512), intx(torch.int8, PerAxis(0))),
        shared=quantised(nn.Linear(512, 512), int4),
        packed=quantised(nn.Linear(512, 400), PrototypeInt4WeightOnlyConfig(group_size=128)),
        norm=nn.BatchNorm1d(400),
    )
    program = check(model, torch.tensor([[0, 1023, 77]]))
    integers = 512 * (1024 / 2 + 1024 + 512 / 2 + 400 / 2)
    assert integers < describe(program).file_bytes < 1.1 * integers


def test_it_exports_to_onnx_as_integers(tmp_path):
    config = intx(torch.int4, PerGroup(64), mapping_type=ASYMMETRIC)
    model, path = quantised(nn.Linear(256, 256), config), tmp_path / "model.onnx"
    castiron.export(model, (torch.rand(3, 256),), to="onnx", path=path)
    assert path.stat().st_size < 0.7 * 256 * 256


def test_a_layer_that_is_widened_is_named(caplog):
    conv = quantised(nn.Conv2d(8, 16, 3), intx(torch.int8, PerAxis(0)))
    head = quantised(nn.Linear(16, 32), ao.Int8WeightOnlyConfig())
    model = net(lambda self, x: self.head(self.conv(x).mean((2, 3))), conv=conv, head=head)
    check(model, torch.rand(1, 8, 5, 5))
    assert "holds them as floats: conv (" in caplog.text and "head" not in caplog.text


@pytest.mark.parametrize(
    ("config", "options", "words"),
    [
        (ao.Float8WeightOnlyConfig(), {}, "'weight' is float8_e4m3fn.*Int8WeightOnlyConfig"),
        (ao.Int8WeightOnlyConfig(), {"quantize": "w4"}, "quantised already"),
        (ao.Int8WeightOnlyConfig(), {"target": "cuda"}, "no integer kernels"),
    ],
)
def test_what_cannot_stay_integers_is_refused(config, options, words):
    with pytest.raises(castiron.CompileError, match=words):
        castiron.compile(quantised(nn.Linear(32, 16), config), (torch.rand(2, 32),), **options)


def test_integers_that_wrap_around_or_are_cut_by_a_dynamic_size():
    def forward(self, x):
        rows = (self.u.float() * self.scales)[: x.shape[0]]
        return x @ rows.t(), x @ ((self.u - 128).float() * self.scales).t()

    model = net(forward, u=torch.randint(256, (64, 64)).byte(), scales=torch.rand(64, 1) / 99)
    shapes = ({0: torch.export.Dim("rows", max=8)},)
    program, x = (
        castiron.compile(model, (torch.rand(3, 64),), dynamic_shapes=shapes),
        torch.rand(7, 64),
    )
    assert_same(program(x), model(x))


@pytest.mark.skipif(RELEASE < (2, 14), reason="PyTorch's _int_mm takes no uint8")
def test_integer_arithmetic_written_by_hand():
    """Unsigned weights, and `_int_mm` as torchao calls it on a CPU with VNNI, are recognised.
    Bytes that are no layer's weights, scales by column and exact sums are computed as written,
    and a zero point that is not whole is not rounded."""

    def forward(self, x, q):
        unsigned = x @ ((self.u.float() - 131) * self.scales)
        sums = torch._int_mm((q.int() + 128).to(torch.uint8), self.s) - 128 * self.s.sum(0).int()
        by_column = x @ (self.u * self.scales[:32, None])
        return (
            unsigned,
            (q.float() - 0.5) @ self.s.float(),
            sums.float(),
            by_column,
            x[:, :1] * self.u[:2].float(),
            torch._int_mm(q, self.s),
        )

    u, s = torch.randint(256, (32, 200)).byte(), torch.randint(-128, 128, (32, 24)).char()
    model = net(forward, u=u, s=s, scales=torch.rand(200))
    program = check(model, torch.rand(2, 32), torch.randint(-128, 128, (3, 32)).char())
    assert (len(kernels(program, "weight-only")), len(kernels(program, "int8"))) == (2, 1)
