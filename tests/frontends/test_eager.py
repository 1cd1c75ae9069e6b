"""Where an export is not what the model does, castiron follows the model or refuses."""

import io
import zipfile

import pytest
import torch
from checking import assert_same, eager, net
from torch import nn
from torch.export import export

import castiron


@pytest.mark.parametrize("options", [{}, {"mask_check": False}, {"enable_nested_tensor": False}])
def test_an_encoder_gives_zeros_for_padding(options):
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    encoder = nn.TransformerEncoder(layer, 1, nn.LayerNorm(8), **options)
    nn.init.normal_(encoder.norm.bias)
    model = net(lambda self, x, pad: self.encoder(x, src_key_padding_mask=pad), encoder=encoder)
    x = torch.randn(2, 4, 8)
    program = castiron.compile(model, (x, torch.zeros(2, 4, dtype=torch.bool)), verify=False)
    for rows in ([[0, 0, 1, 1], [0, 0, 0, 1]], [[0, 1, 0, 0], [0, 0, 1, 1]]):
        padding = torch.tensor(rows).bool()
        assert_same(program(x, padding), eager(model, x, padding))


def test_weight_norm_along_any_axis():
    def forward(self, x, v, g):
        given = [torch._weight_norm(v[0], g, 0), torch._weight_norm(v, g[:1], -1)]
        return self.slopes(x), torch._weight_norm(v, g[None], 1), *given

    with pytest.warns(FutureWarning):
        model = net(forward, slopes=nn.utils.weight_norm(nn.PReLU(4)))
    args = torch.randn(2, 4, 3), torch.randn(3, 4), torch.randn(4)
    assert_same(castiron.compile(model, args, verify=False)(*args), eager(model, *args))


class Keeps(nn.Module):
    def __init__(self):
        super().__init__()
        self.hidden, self.gru = nn.Buffer(torch.ones(1, 3)), nn.GRU(3, 3)


class OnItsLine(Keeps):
    def forward(self, x):
        if x.ndim:
            self.hidden = self.hidden + x
        return self.hidden


class ByAnotherName(Keeps):
    def forward(self, x):
        y = x + self.hidden
        self.hidden = y
        return y


class Unused(Keeps):
    def forward(self, x):
        y = x + self.hidden
        self.register_buffer("hidden", y.tanh())
        return y


class Recurrent(Keeps):
    def forward(self, x):
        y, new = self.gru(x, self.hidden)
        self.register_buffer("hidden", new)
        return y


class FromAFixedStart(Keeps):
    def forward(self, x):
        self.hidden = self.hidden.to(x.dtype)
        y, _ = self.gru(x, self.hidden)
        return y


@pytest.mark.parametrize("kind", [OnItsLine, ByAnotherName, Unused, Recurrent])
def test_an_export_that_dropped_an_assignment_is_refused(kind, tmp_path):
    torch.export.save(export(nn.Sequential(kind()), (torch.ones(1, 3),)), tmp_path / "m.pt2")
    with pytest.raises(castiron.CompileError, match=r"eager.py:\d+.*never changes '0.hidden'"):
        castiron.compile(tmp_path / "m.pt2")


class ThroughData(OnItsLine):
    def forward(self, x):
        old = self.hidden
        old.data = old + x
        return old * 2


def test_an_export_that_dropped_an_assignment_to_data_is_refused():
    with pytest.raises(castiron.CompileError, match=r"eager.py:\d+.*never changes 'hidden'"):
        castiron.compile(export(ThroughData(), (torch.ones(1, 3),)))


def test_a_strict_export_drops_the_top_modules_too():
    with pytest.raises(castiron.CompileError, match=r"self.hidden.copy_\(new\)"):
        castiron.compile(export(ByAnotherName(), (torch.ones(1, 3),), strict=True))


def test_an_export_that_dropped_nothing_compiles():
    x = torch.randn(1, 3)
    for model in (OnItsLine(), nn.Sequential(FromAFixedStart())):
        program = castiron.compile(export(model, (x,)), verify=False)
        for _ in range(2):
            assert_same(program(x), eager(model, x))


def saved_with(path, model, args, edit):
    torch.export.save(export(model, args), original := io.BytesIO())
    with zipfile.ZipFile(original) as source, zipfile.ZipFile(path, "w") as target:
        for name in source.namelist():
            target.writestr(name, edit(name, source.read(name)))
    return path


def test_a_file_from_a_gpu_loads(tmp_path, monkeypatch):
    def on_a_gpu(name, data):
        cpu, gpu = b'{"type": "cpu", "index": null}', b'{"type": "cuda", "index": 0}'
        assert cpu in data or not name.endswith(".json")
        return data.replace(cpu, gpu)

    def forward(self, x):
        return self.linear(x) + torch.arange(2, device=x.device).float() * self.scale

    model, x = net(forward, linear=nn.Linear(3, 2)), torch.randn(4, 3)
    model.scale = torch.randn(2)
    with monkeypatch.context() as patch:  # the example is a pickle
        patch.setattr(torch.serialization, "location_tag", lambda _: "cuda:0")
        path = saved_with(tmp_path / "m.pt2", model, (x,), on_a_gpu)
    assert_same(castiron.compile(path)(x), eager(model, x))


@pytest.mark.parametrize(("space", "fix"), [("acme", "Import the package"), ("aten", "again")])
def test_an_unregistered_operator_is_named(space, fix, tmp_path):
    def renamed(_, data):
        return data.replace(b"ops.aten.relu.", f"ops.{space}.novel.".encode())

    path = saved_with(tmp_path / "m.pt2", nn.ReLU(), (torch.ones(3),), renamed)
    with pytest.raises(castiron.CompileError, match=f"not registered: {space}::novel.*{fix}"):
        castiron.compile(path)
