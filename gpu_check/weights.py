"""Seeded weights that need not travel, since any machine rebuilds them bit for bit.

Each weight of a convolution, a linear layer or an embedding is plus or minus one magnitude. The
signs are random and have no period, so a weight in the wrong place still changes the answer. The
rest of a model's state is small, and travels.
"""

import io
import zlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from benchmarks.seeding import seed_weights, take_batch_norm_statistics

_SIGNED = (nn.modules.conv._ConvNd, nn.Linear, nn.Embedding)


def seed(model: nn.Module, data: Sequence[Tensor]) -> bytes:
    """Redraw `model`, with batch-norm statistics from `data`. Returns what `restore` needs."""
    seed_weights(model, data)
    model.load_state_dict(signed := _signed(model), strict=False)
    with torch.no_grad():
        take_batch_norm_statistics(model, data)
    rest = {name: x.numpy() for name, x in model.state_dict().items() if name not in signed}
    np.savez(file := io.BytesIO(), **rest)
    return file.getvalue()


def restore(model: nn.Module, state: Path) -> nn.Module:
    with np.load(state) as rest:
        model.load_state_dict(_signed(model) | {k: torch.from_numpy(x) for k, x in rest.items()})
    return model.eval()


def _signed(model: nn.Module) -> dict[str, Tensor]:
    return {
        f"{name}.weight": _draw(name, module.weight)
        for name, module in model.named_modules()
        if isinstance(module, _SIGNED) and module.weight.requires_grad
    }


def _draw(name: str, like: Tensor) -> Tensor:
    # NumPy promises that a bit generator's raw stream never changes.
    words = np.random.PCG64(zlib.crc32(name.encode())).random_raw(-(-like.numel() // 64))
    bits = np.unpackbits(words.view(np.uint8), count=like.numel())
    magnitude = 1 / np.sqrt(np.float32(like[0].numel()))
    return torch.from_numpy(np.where(bits, magnitude, -magnitude)).reshape(like.shape)
