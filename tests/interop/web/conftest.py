import pytest
import torch
from torch import nn
from torch.export import Dim, export

import castiron
from interop.web.exported import DTYPES, ODD


class Picture(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(8, 20, 3, padding=1)

    def forward(self, x):
        return self.conv(x).relu()


class Lookup(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(10, 4)

    def forward(self, ids, weights, scale=2, mode="sum"):
        rows = self.table(ids) * weights[ODD][:, None] * scale
        return {"__proto__": rows, ODD: [ids[ids > 4], None]}


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.total = nn.Buffer(torch.tensor([1.0, 2.0, 0.0]))

    def forward(self, x):
        self.total += x
        x *= 2
        return self.total.clone(), torch.rand(4)


class Writer(nn.Module):
    def forward(self, x, y):
        return x.mul_(2) + y


class Types(nn.Module):
    def forward(self, xs):
        return [x.flip(0) for x in xs], torch.stack([xs[0].lgamma(), xs[0].atan(), xs[0].exp()])


@pytest.fixture(scope="session")
def modules():
    torch.manual_seed(0)
    return {x.__name__.lower(): x().eval() for x in (Picture, Lookup, Counter, Writer, Types)}


@pytest.fixture(scope="session")
def net(modules, tmp_path_factory):
    """One export with a method for each module, in a folder whose name needs escaping in a URL."""
    count, weights = Dim("count", min=2, max=9), {ODD: torch.rand(3)}
    sides = {0: Dim("batch", min=1, max=4), 2: Dim("height", min=4, max=48)}
    xs = [torch.arange(1, 9).to(getattr(torch, name)) for name in DTYPES]
    methods = {
        "forward": export(modules["picture"], (torch.randn(2, 8, 9, 32),), dynamic_shapes=[sides]),
        ODD: export(
            modules["lookup"],
            (torch.tensor([1, 7, 5]), weights, 2, "sum"),
            dynamic_shapes=[{0: count}, {ODD: {0: count}}, None, None],
        ),
        "count": export(modules["counter"], (torch.ones(3),)),
        "write": export(modules["writer"], (torch.ones(2), torch.ones(2))),
        "types": export(modules["types"], (xs,)),
    }
    folder = tmp_path_factory.mktemp("web") / "a nét #1"
    castiron.export(methods, to="web", path=folder)
    return folder
