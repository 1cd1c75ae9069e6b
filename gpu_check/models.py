"""The whole models, with the weights of `weights.py`, and how near two of their answers are."""

import copy
import math
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor, nn

from benchmarks import models
from benchmarks.results import select
from gpu_check import weights
from gpu_check.manifest import Entry

_STATISTICS_BATCH, _STATISTICS_SEED = 4, 1


def _tiny() -> nn.Module:
    return nn.Sequential(nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.SiLU())


REFERENCE_MODELS = list(models.MODELS)
MODELS = models.MODELS | {"tiny": models.Reference(_tiny, (3, 10, 10))}  # for a quick rehearsal


def seeded(name: str) -> tuple[nn.Module, bytes]:
    """The model, and the part of its state that must travel."""
    model = _construct(name)
    return model, weights.seed(model, inputs(Entry(name, _STATISTICS_BATCH), _STATISTICS_SEED))


def restored(name: str, folder: Path) -> nn.Module:
    return weights.restore(_construct(name), folder / f"{name}.npz")


def inputs(entry: Entry, seed: int = 0, device: str = "cpu") -> list[Tensor]:
    reference = MODELS[entry.model]
    return [reference.draw((entry.batch, *reference.shape), seed).to(device)]


def results(name: str, model: nn.Module, arguments: Sequence[Tensor]) -> list[Tensor]:
    with torch.no_grad():
        return select(model(*arguments), MODELS[name].outputs)


def in_float16(
    model: nn.Module, arguments: Sequence[Tensor], channels_last: bool = False
) -> tuple[nn.Module, list[Tensor]]:
    """Copies. Only images and volumes have a layout with channels last."""
    model = copy.deepcopy(model).half()
    arguments = [x.half() if x.is_floating_point() else x.clone() for x in arguments]
    layout = {4: torch.channels_last, 5: torch.channels_last_3d}.get(arguments[0].ndim)
    if not (channels_last and layout):
        return model, arguments
    return model.to(memory_format=layout), [x.contiguous(memory_format=layout) for x in arguments]


def decibels(got: Sequence[Tensor], want: Sequence[Tensor]) -> list[float]:
    """Each result's ratio of signal to noise.

    From rank 3 up, each channel is measured by its own variance, so that neither boxes nor biases
    hide a wrong score. It stays on the device, since a batch's results can be 300 MB.
    """
    if [x.shape for x in got] != [x.shape for x in want]:
        return [-math.inf] * len(want)
    return list(map(_decibels, got, want))


def _decibels(got: Tensor, want: Tensor) -> float:
    axes = [axis for axis in range(want.ndim) if axis != 1 or want.ndim < 3]
    noise = ((got.float() - want).square().mean(axes) / want.var(axes)).mean()
    return -math.inf if noise.isnan() else -10 * noise.log10().item()


def _construct(name: str) -> nn.Module:
    reference = MODELS[name]
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return reference.construct(pretrained=False) if reference.trained else reference.construct()
