"""One program, many sizes."""

import math

import pytest
import torch
import torch.nn.functional as F
from checking import assert_same
from torch import nn
from torch.export import Dim

import castiron
from frontends.dynamic.sizing import agrees, compiled, module_of, saved


class Image(nn.Module):
    """Strided, Winograd, depthwise, pointwise and transposed convolutions, with a skip."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 32, 3, 2, 1), nn.GroupNorm(4, 32), nn.SiLU())
        self.down = nn.Sequential(
            nn.Conv2d(32, 32, 3, 1, 1), nn.MaxPool2d(2), nn.Conv2d(32, 32, 3, 1, 1, groups=32)
        )
        self.up = nn.ConvTranspose2d(32, 8, 2, 2)
        self.head = nn.Conv2d(72, 5, 1)

    def forward(self, x):
        x = self.stem(x)
        low = self.down(x)
        y = self.head(torch.cat([x, self.up(low), F.interpolate(low, scale_factor=2)], 1))
        return y.flatten(2), y.mean((2, 3))


class Text(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.places = nn.Embedding(50, 32), nn.Parameter(torch.randn(70, 32))
        self.qkv, self.norm = nn.Linear(32, 96), nn.LayerNorm(32)

    def forward(self, tokens):
        batch, length = tokens.shape
        x = self.words(tokens) + self.places[:length]
        q, k, v = self.qkv(x).view(batch, length, 3, 2, 16).permute(2, 0, 3, 1, 4)
        fused = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        spelled = (q @ k.mT / length**0.5).softmax(-1) @ v
        return self.norm(x + (fused + spelled).transpose(1, 2).reshape(x.shape))


def test_batch_height_and_width():
    model = Image().eval()
    height, width = (4 * Dim(name, min=2, max=12) for name in "hw")
    dims = ({0: Dim("batch", min=1, max=3), 2: height, 3: width},)
    program = compiled(model, torch.randn(1, 3, 16, 24), dims=dims, verify=True)
    for batch, h, w in [(1, 8, 8), (2, 8, 44), (3, 36, 12), (1, 20, 28), (2, 48, 48)]:
        agrees(program, model, torch.randn(batch, 3, h, w))
    assert "[batch=1..3, 3, h * 4=8..48, w * 4=8..48]" in repr(program)


def test_every_sequence_length():
    model = Text().eval()
    dims = ({0: Dim("batch", min=1, max=3), 1: Dim("length", min=1, max=70)},)
    program = compiled(model, torch.randint(50, (2, 9)), dims=dims)
    for length in range(1, 71):
        agrees(program, model, torch.randint(50, (1 + length % 3, length)))


ANY_LENGTH = {
    "reductions": lambda x: (x.sum(2), x.amax(2), x.argmin(2), x.std(2), x.softmax(2), x.mean()),
    "moves": lambda x: (
        torch.cat([x, x[..., 1:], x[..., ::2].flip(2)], 2),
        x[..., -1],
        x.transpose(1, 2).reshape(2, -1),
        F.pad(x, (2, 1), "reflect"),
        x.repeat(1, 1, 2),
    ),
    "windows": lambda x: (
        F.max_pool2d(x, (1, 3), (1, 2), ceil_mode=True),
        F.avg_pool1d(x, 3, 2, 1),
        F.adaptive_avg_pool1d(x, 4),
        F.pad(x, (0, -x.shape[2] % 8)),
    ),
    "resizing": lambda x: (
        F.interpolate(x, scale_factor=1.5, mode="linear"),
        F.interpolate(x, scale_factor=0.7),  # 0.7 * 90 is just under 63
        F.interpolate(x, size=x.shape[2] + 3, mode="linear", align_corners=True),
    ),
    "sizes as numbers": lambda x: (
        x / x.shape[2] ** 0.5 + torch.arange(x.shape[2]) / x.shape[2],
        torch.ones(math.ceil(x.shape[2] / 3)),
        torch.ones(torch.sym_int(torch.sym_sqrt(x.shape[2] * 4))),
        x.shape[2] // 2,
        1 / x.shape[2],
    ),
    "order": lambda x: (x.cumsum(2), x.sort(2).values, x.topk(3, 2).indices),
}


@pytest.mark.parametrize("name", ANY_LENGTH)
def test_operators_at_every_length(name):
    function = ANY_LENGTH[name]
    program = compiled(function, torch.randn(2, 3, 21), dims=({2: Dim.DYNAMIC(min=6, max=100)},))
    for length in range(6, 101):
        agrees(program, function, torch.randn(2, 3, length))


def test_an_empty_batch():
    model = nn.Sequential(nn.Conv2d(8, 8, 3), nn.Flatten(), nn.Linear(72, 2)).eval()
    program = compiled(model, torch.randn(2, 8, 5, 5), dims=({0: Dim("n", max=4)},), verify=True)
    agrees(program, model, torch.randn(0, 8, 5, 5))


@pytest.mark.parametrize(
    "dim", [Dim("n", max=5), Dim.DYNAMIC(max=5), Dim.AUTO(max=5), 3 * Dim("k", min=1, max=5)]
)
def test_an_example_of_the_smallest_size_stays_dynamic(dim):
    smallest = 3 if hasattr(dim, "root") else 1
    program = compiled(torch.nn.Tanh(), torch.randn(smallest, 2), dims=({0: dim},))
    for count in (1, 5):
        agrees(program, torch.tanh, torch.randn(count * smallest, 2))


def test_a_saved_export_keeps_its_derived_sizes(tmp_path):
    def function(x, y):
        return x.view(-1, 2).sum(1) + y[1:]

    k = Dim("k", min=2, max=9)
    path = saved(
        function, tmp_path / "m.pt2", torch.randn(6), torch.randn(4), dims=({0: 2 * k}, {0: k + 1})
    )
    castiron.compile(path).save(tmp_path / "m.iron")
    program = castiron.load(tmp_path / "m.iron")
    agrees(program, function, torch.randn(18), torch.randn(10))
    with pytest.raises(castiron.InputError, match=r"'y' must be \(x.shape\[0\] // 2\) \+ 1; got"):
        program(torch.randn(18), torch.randn(9))


def test_a_saved_export_can_be_decomposed_and_still_takes_a_batch_of_one(tmp_path):
    def function(x):
        grids = torch.meshgrid(x[0, 0], x[:, 0, 0], indexing="xy")
        return (
            torch.einsum("bcw,bdw->bcd", x, x.roll(1, 2)),
            F.pixel_shuffle(x[..., None], 2),
            grids,
        )

    dims = ({0: Dim("n", min=1, max=4), 2: 4 * Dim("k", min=1, max=5)},)
    program = castiron.compile(
        saved(function, tmp_path / "m.pt2", torch.randn(2, 4, 12), dims=dims)
    )
    agrees(program, function, torch.randn(1, 4, 4))


def test_nested_and_keyword_arguments():
    class Model(nn.Module):
        def forward(self, pair, *, scale):
            return pair["a"] * pair["b"] * scale

    n, x = Dim("n", max=6), torch.randn(1, 2)
    dims = {"pair": {"a": {0: n}, "b": {0: n}}, "scale": None}
    program = castiron.compile(
        Model().eval(), ({"a": x, "b": x},), {"scale": 2}, dynamic_shapes=dims
    )
    y = torch.randn(5, 2)
    assert_same(program({"a": y, "b": y}, scale=2), y * y * 2)


def test_a_shapes_collection():
    x, dims = torch.randn(3, 2), torch.export.ShapesCollection()
    dims[x] = {0: Dim("n", max=6)}
    program = castiron.compile(module_of(lambda x: x + 1), (x,), dynamic_shapes=dims)
    agrees(program, lambda x: x + 1, torch.randn(6, 2))


def test_a_dynamic_integer_argument():
    def function(x, count):
        return x.repeat(count, 1)

    dims = (None, Dim.DYNAMIC(max=6))
    program = compiled(function, torch.randn(2, 2), 3, dims=dims, verify=True)
    agrees(program, function, torch.randn(2, 2), 6)
    with pytest.raises(castiron.InputError, match="count <= 6"):
        program(torch.randn(2, 2), 7)


def test_a_saved_integer_argument_may_be_zero_or_one(tmp_path):
    def function(x, shift):
        return torch.einsum("i,j", x, x) + shift  # which has to be decomposed

    dims = (None, Dim.DYNAMIC(min=0, max=6))
    program = castiron.compile(saved(function, tmp_path / "m.pt2", torch.ones(2), 3, dims=dims))
    for shift in (0, 1):
        agrees(program, function, torch.randn(2), shift)
