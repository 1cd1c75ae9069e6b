import torch
import torch.nn.functional as F
from torch import nn


class BiFPN(nn.Module):
    """Three levels, fused downwards and then upwards with learnt weights."""

    def __init__(self, channels=8):
        super().__init__()
        self.shares = nn.Parameter(torch.rand(4, 2) + 0.1)
        self.fuse = nn.ModuleList(
            nn.Sequential(
                nn.SiLU(),
                nn.Conv2d(channels, channels, 3, padding=1, groups=channels),
                nn.Conv2d(channels, channels, 1),
                nn.BatchNorm2d(channels),
            )
            for _ in range(4)
        )
        self.eval()

    def forward(self, fine, middle, coarse):
        def fused(number, left, right):
            shares = self.shares[number] / self.shares[number].sum()
            return self.fuse[number](left * shares[0] + right * shares[1])

        middle = fused(0, middle, F.interpolate(coarse, scale_factor=2))
        fine = fused(1, fine, F.interpolate(middle, scale_factor=2))
        middle = fused(2, middle, F.max_pool2d(fine, 2))
        return fine, middle, fused(3, coarse, F.max_pool2d(middle, 2))


def levels(width=4):
    return tuple(torch.randn(1, 8, 3 * n, width * n) for n in (4, 2, 1))


def level_sizes():
    width = torch.export.Dim("width", min=2, max=9)
    return {3: 4 * width}, {3: 2 * width}, {3: width}
