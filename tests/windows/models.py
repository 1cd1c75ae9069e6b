"""Models that are the same on every system: PyTorch's random numbers are not."""

import numpy as np
import torch
from torch import nn

import castiron


class Mixed(nn.Module):
    """Winograd, a GEMM, attention, scalar maths and state."""

    def __init__(self):
        super().__init__()
        self.conv, self.étage = nn.Conv2d(16, 32, 3, padding=1), nn.Linear(32, 24)
        self.register_buffer("calls", torch.zeros(()))
        for seed, weights in enumerate(self.parameters()):
            weights.data = numbers(seed, *weights.shape) / 8

    def forward(self, x):
        self.calls += 1
        tokens = self.étage(self.conv(x).relu().flatten(2).mT)[:, None]
        mixed = nn.functional.scaled_dot_product_attention(tokens, tokens, tokens)
        return mixed[:, 0] * self.calls + x[:, 0].flatten(1)[..., None].double().sinh().float()


class Plain(nn.Module):
    def forward(self, x):
        return (x @ x.T).relu()


def exported():
    return torch.export.export(Plain(), (numbers(0, 4, 8),))


def numbers(seed, *shape):
    return torch.from_numpy(np.random.default_rng(seed).random(shape, np.float32) * 2 - 1)


def compile_mixed(**options):
    batch = {"x": {0: torch.export.Dim("batch", min=1, max=8)}}
    example = (numbers(9, 2, 16, 12, 12),)
    return castiron.compile(Mixed().eval(), example, dynamic_shapes=batch, **options)
