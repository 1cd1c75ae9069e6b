"""Makes the kept files for today's format version. Run it on x86-64, once for each version."""

from pathlib import Path

import torch

import castiron
from castiron._format import records


class Model(torch.nn.Module):
    """It has weights, state, a dynamic size, a layer that can fail and nested results."""

    def __init__(self):
        super().__init__()
        self.register_buffer("triangle", torch.ones(4, 4).triu())
        self.register_buffer("calls", torch.zeros(1))

    def forward(self, x, index):
        self.calls.add_(1)
        return {"sums": x @ self.triangle + self.calls, "picked": x[:, index]}


def box_filter():
    """Its weights are transformed for Winograd at load."""
    layer = torch.nn.Conv2d(32, 32, 3, bias=False).eval()
    layer.weight.data[:] = torch.arange(32).view(32, 1, 1, 1) + 0.3
    return layer


def keep(name, model, *args, **options):
    if not (path := Path(__file__).with_name(f"version-{records.VERSION}{name}.iron")).exists():
        castiron.compile(model, args, **options).save(path)


if __name__ == "__main__":
    keep(
        "",
        Model().eval(),
        torch.linspace(-1, 1, 200).view(50, 4),
        torch.tensor([3, 1]),
        dynamic_shapes=({0: torch.export.Dim("rows", min=2, max=64)}, None),
        target=["x86_64-v4", "x86_64-v3", "aarch64", "generic"],
    )
    keep("-packer", box_filter(), torch.rand(1, 32, 26, 26), target=["x86_64-v3", "aarch64"])
