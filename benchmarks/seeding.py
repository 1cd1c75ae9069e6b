"""Seeded weights and inputs that make an untrained network a sharp test of an engine.

With a library's default initialisation, activations die out, residual branches are scaled by zero
and heads return little but their biases, so a wrong layer still gives the right answer.
"""

import copy
from collections.abc import Sequence
from typing import TypeVar

import torch
from torch import Tensor, nn
from torch.nn import functional

Model = TypeVar("Model", bound=nn.Module)

_WEIGHTED_SUMS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.Linear)
_BATCH_NORM = nn.modules.batchnorm._BatchNorm
_NORMS = (_BATCH_NORM, nn.modules.instancenorm._InstanceNorm, nn.GroupNorm)


def seed_weights(model: Model, data: Sequence[Tensor], seed: int = 0) -> Model:
    """Redraw `model`'s parameters, take its batch-norm statistics from `data`, and set eval mode.

    `data` is one call's arguments, best with a batch of several. Frozen parameters are kept.
    `model` itself is never called, so it caches nothing.
    """
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for module in model.modules():
            for name, parameter in module.named_parameters(recurse=False):
                if parameter.requires_grad:
                    _redraw(module, name, parameter, generator)
        take_batch_norm_statistics(model, data)
    return model.eval()


def picture(shape: Sequence[int], seed: int = 0) -> Tensor:
    """Return a batch of images or volumes in (0, 1), with detail at every scale.

    White noise would average out, leaving deep layers the same values for every input.
    """
    generator = torch.Generator().manual_seed(seed)
    batch, channels, *size = shape
    mode = ("linear", "bilinear", "trilinear")[len(size) - 1]
    octaves = []
    for cell in (1, 4, 16, 64):
        coarse = [-(-length // cell) for length in size]
        noise = torch.randn(batch, channels, *coarse, generator=generator)
        octaves.append(functional.interpolate(noise, size, mode=mode))
    return torch.stack(octaves).sum(0).sigmoid()


def _redraw(module: nn.Module, name: str, parameter: Tensor, generator: torch.Generator) -> None:
    noise = torch.randn(parameter.shape, generator=generator)
    if isinstance(module, _WEIGHTED_SUMS) and name == "weight":
        parameter.copy_(noise * parameter[0].numel() ** -0.5)
    elif isinstance(module, _NORMS) and name == "weight":
        parameter.uniform_(0.4, 0.8, generator=generator)
    elif isinstance(module, _NORMS):
        # Centred on the activation's bend, a deep random network is chaotic: it magnifies
        # rounding errors until PyTorch no longer agrees with its own float64 answer.
        parameter.copy_(0.5 + 0.2 * noise)
    elif name == "bias":
        parameter.copy_(0.1 * noise)
    elif isinstance(module, nn.LayerNorm):
        parameter.copy_(1.0 + 0.1 * noise)
    else:
        parameter.add_(0.1 * noise)


def take_batch_norm_statistics(model: nn.Module, data: Sequence[Tensor]) -> None:
    if not any(isinstance(module, _BATCH_NORM) for module in model.modules()):
        return
    twin = copy.deepcopy(model).eval()
    pairs = [
        (norm, twin_norm)
        for norm, twin_norm in zip(model.modules(), twin.modules(), strict=True)
        if isinstance(norm, _BATCH_NORM) and norm.track_running_stats
    ]
    for _, twin_norm in pairs:
        twin_norm.momentum = 1.0
        twin_norm.training = True
    twin(*data)
    for norm, twin_norm in pairs:
        norm.running_mean.copy_(twin_norm.running_mean)
        norm.running_var.copy_(twin_norm.running_var)
