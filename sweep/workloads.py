"""Builds an entry's model, as its authors wrote it, and the arguments to call it with."""

import importlib
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from benchmarks.detectors import detector, photograph
from benchmarks.seeding import picture, seed_weights
from sweep.catalogue import Entry
from sweep.configured import Draws, configured

_STATISTICS_BATCH = 4
_STATISTICS_SEED = 1_000_003
_TOKENS = 128
_DECODER_TOKENS = 32
_COCO_IMAGE = (3, 800, 1066)
_FIVE_SECONDS = 5 * 16_000
_SCAN_PATCH = (1, 96, 96, 96)


@dataclass(frozen=True)
class Workload:
    model: nn.Module
    draw: Callable[[int], list[Tensor]]
    """From a seed to the tensors of one call, at batch 1."""
    keywords: tuple[str, ...] = ()
    """The tensors' names, if the model takes them by name."""
    takes_list: bool = False
    """Whether they are one argument, as a detector's images are."""

    def arguments(self, tensors: list[Tensor]) -> tuple[tuple[Any, ...], dict[str, Tensor]]:
        if self.keywords:
            return (), dict(zip(self.keywords, tensors, strict=True))
        return (tensors,) if self.takes_list else tuple(tensors), {}


def build(entry: Entry) -> Workload:
    """Return the model in eval mode, with the same weights every time."""
    torch.manual_seed(0)
    return _BUILDERS[entry.library](entry)


def _torchvision(entry: Entry) -> Workload:
    from torchvision import models

    if entry.name in models.list_models(models.detection):
        return Workload(detector(entry.name), lambda seed: [photograph(seed)], takes_list=True)
    # The weights' description gives the size that they were trained for, and downloads nothing.
    preset = models.get_model_weights(entry.name).DEFAULT.transforms()
    if entry.name in models.list_models(models.segmentation):
        model, (side,) = models.get_model(entry.name, weights_backbone=None), preset.resize_size
    else:
        model, (side,) = models.get_model(entry.name), preset.crop_size
    return _vision(entry, model, (3, side, side), _normalised_picture)


def _timm(entry: Entry) -> Workload:
    import timm

    model = timm.create_model(entry.name, pretrained=entry.trained)
    return _vision(entry, model, model.pretrained_cfg["input_size"], _normalised_picture)


def _ultralytics(entry: Entry) -> Workload:
    os.environ.update(YOLO_OFFLINE="1", YOLO_AUTOINSTALL="0", YOLO_VERBOSE="0")
    from ultralytics import YOLO

    wrapper = YOLO(f"{entry.name}.yaml")
    side = 1024 if wrapper.task == "obb" else 640
    return _vision(entry, wrapper.model, (3, side, side), picture)


def _monai(entry: Entry) -> Workload:
    from monai.networks import nets

    settings = {
        "UNet": {"channels": (16, 32, 64, 128, 256), "strides": (2, 2, 2, 2), "num_res_units": 2},
        "SwinUNETR": {"feature_size": 12},
    }[entry.name]
    model = getattr(nets, entry.name)(spatial_dims=3, in_channels=1, out_channels=2, **settings)
    return _vision(entry, model, _SCAN_PATCH, _normalised_picture)


def _transformers(entry: Entry) -> Workload:
    import transformers as library

    if not entry.trained:
        return _configured(entry)
    config = library.AutoConfig.from_pretrained(entry.name)
    config.use_cache = False  # A cache object among the results does not export.

    def text(seed: int) -> Tensor:
        return _tokens(config.vocab_size, _TOKENS, seed)

    def reply(seed: int) -> Tensor:
        return _tokens(config.vocab_size, _DECODER_TOKENS, seed)

    def pictures(*shape: int) -> Callable[[int], Tensor]:
        return lambda seed: _normalised_picture((1, *shape), seed)

    padded_text = {"input_ids": text, "attention_mask": _padding_mask}
    image = {"pixel_values": pictures(3, 224, 224)}
    recipes: dict[str, tuple[Any, dict[str, Callable[[int], Tensor]]]] = {
        "bert": (library.AutoModel, padded_text),
        "distilbert": (library.AutoModel, padded_text),
        "gpt2": (library.AutoModelForCausalLM, padded_text),
        "t5": (library.AutoModelForSeq2SeqLM, padded_text | {"decoder_input_ids": reply}),
        "vit": (library.AutoModelForImageClassification, image),
        "dinov2": (library.AutoModel, image),
        "detr": (library.AutoModelForObjectDetection, {"pixel_values": pictures(*_COCO_IMAGE)}),
        "whisper": (
            library.AutoModelForSpeechSeq2Seq,
            {"input_features": _spectrogram, "decoder_input_ids": reply},
        ),
        "wav2vec2": (library.AutoModelForCTC, {"input_values": _sound}),
    }
    kind, inputs = recipes[config.model_type]
    model = kind.from_pretrained(entry.name, config=config, dtype=torch.float32).eval()
    return _by_keyword(model, inputs)


def _configured(entry: Entry) -> Workload:
    return _by_keyword(*configured(importlib.import_module(entry.library), entry.name))


def _by_keyword(model: nn.Module, draws: Draws) -> Workload:
    return Workload(model, lambda seed: [draw(seed) for draw in draws.values()], tuple(draws))


_BUILDERS = {
    "torchvision": _torchvision,
    "timm": _timm,
    "ultralytics": _ultralytics,
    "monai": _monai,
    "transformers": _transformers,
    "diffusers": _configured,
}


def _vision(
    entry: Entry,
    model: nn.Module,
    shape: tuple[int, ...],
    draw: Callable[[tuple[int, ...], int], Tensor],
) -> Workload:
    if not entry.trained:
        seed_weights(model, [draw((_STATISTICS_BATCH, *shape), _STATISTICS_SEED)])
        _balance_gains(model)
    return Workload(model.eval(), lambda seed: [draw((1, *shape), seed)])


@torch.no_grad()
def _balance_gains(model: nn.Module) -> None:
    """Keep the input's effect from dying out, and rounding errors from swamping the limit."""
    has_norms = any("Norm" in type(module).__name__ for module in model.modules())
    for module in model.modules():
        if isinstance(module, nn.Conv2d | nn.Linear) and not has_norms:
            module.weight.mul_(2**0.5)  # Each ReLU halves the signal's power.
        elif isinstance(module, nn.MultiheadAttention):
            module.in_proj_weight.normal_(std=module.embed_dim**-0.5)


def _normalised_picture(shape: tuple[int, ...], seed: int) -> Tensor:
    return (picture(shape, seed) - 0.45) / 0.225


def _spectrogram(seed: int) -> Tensor:
    return picture((1, 1, 80, 3000), seed)[0] * 2 - 1


def _sound(seed: int) -> Tensor:
    return _normalised_picture((1, 1, _FIVE_SECONDS), seed)[0]


def _tokens(vocabulary: int, count: int, seed: int) -> Tensor:
    return torch.randint(vocabulary, (1, count), generator=torch.Generator().manual_seed(seed))


def _padding_mask(seed: int) -> Tensor:
    """Seed 0 pads nothing, so a compiler that took the example's mask for granted would show."""
    return (torch.arange(_TOKENS) < _TOKENS - 37 * seed % _TOKENS).long()[None]
