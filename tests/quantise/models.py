"""Small models with the shapes that quantisation must carry integers through."""

import torch
import torch.nn.functional as F
from torch import nn


class Detector(nn.Module):
    """A residual, a split, pooling, upsampling and a concat; then boxes beside scores."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 16, 3, 2, 1), nn.BatchNorm2d(16), nn.ReLU6())
        self.block = nn.Sequential(
            nn.Conv2d(16, 32, 1), nn.SiLU(), nn.Conv2d(32, 32, 3, 1, 1, groups=32), nn.ReLU(),
            nn.Conv2d(32, 16, 1),
        )  # fmt: skip
        self.branch = nn.Conv2d(8, 8, 3, 1, 1)
        self.head = nn.Conv2d(32, 20, 1)
        self.decode = nn.Conv2d(16, 1, 1, bias=False)
        self.decode.weight.data = torch.arange(16.0).reshape(1, 16, 1, 1) * 40
        self.eval()

    def forward(self, x):
        x = self.stem(x)
        x = x + self.block(x)
        left, right = x.chunk(2, 1)
        coarse = F.interpolate(F.max_pool2d(x, 2), scale_factor=2)
        y = self.head(torch.cat([left, F.silu(self.branch(right)), coarse], 1))
        return torch.cat([self.decode(y[:, :16].softmax(1)), y[:, 16:].sigmoid()], 1)


class Tagger(nn.Module):
    """Its output layer is tied to its embedding."""

    def __init__(self, words=600, width=72, hidden=200):
        super().__init__()
        self.embedding = nn.Embedding(words, width)
        self.up, self.down = nn.Linear(width, hidden), nn.Linear(hidden, width)
        self.output = nn.Linear(width, words, bias=False)
        self.output.weight = self.embedding.weight
        self.eval()

    def forward(self, tokens):
        x = self.embedding(tokens)
        return self.output(F.layer_norm(x + 4 * self.down(F.gelu(self.up(x))), x.shape[-1:]))


def images(count, size=16):
    return [(torch.randn(1, 3, size, size),) for _ in range(count)]
