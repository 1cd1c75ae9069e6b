"""The reference models, as their authors wrote them. Each imports its library when it is built."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from unittest import mock

import torch
from torch import Tensor, nn

from benchmarks.seeding import picture, seed_weights

__all__ = ["MODELS", "Reference", "picture", "seed_weights"]

_STATISTICS_BATCH = 4
_STATISTICS_SEED = 1_000_003
_DISTILBERT_VOCABULARY = 30522


@dataclass(frozen=True)
class Reference:
    """A model, and how to call it."""

    construct: Callable[[], nn.Module]
    shape: tuple[int, ...]
    """The input's shape, without the batch."""
    draw: Callable[[tuple[int, ...], int], Tensor] = picture
    outputs: list[str] | None = None
    """The paths of the results that are timed, or None for all of them."""
    trained: bool = False

    def build(self) -> nn.Module:
        """Return a fresh model in eval mode, with the same weights every time."""
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            model = self.construct()
        if self.trained:
            return model.eval()
        return seed_weights(model, [self.draw((_STATISTICS_BATCH, *self.shape), _STATISTICS_SEED)])

    def inputs(self, seed: int = 0) -> tuple[Tensor, ...]:
        """Return the arguments of one call, at batch 1."""
        return (self.draw((1, *self.shape), seed),)


def _yolo(config: str) -> nn.Module:
    # Importing ultralytics reads these, and sets OMP_NUM_THREADS=1 for every later child process.
    with mock.patch.dict(os.environ, YOLO_OFFLINE="1", YOLO_AUTOINSTALL="0", YOLO_VERBOSE="0"):
        from ultralytics import YOLO

        return YOLO(config).model


def _efficientdet(name: str) -> nn.Module:
    import effdet

    return effdet.create_model(name, pretrained=False, pretrained_backbone=False)


def _segresnet() -> nn.Module:
    from monai.networks.nets import SegResNet

    return SegResNet(init_filters=16, in_channels=4, out_channels=3)


def _timm(name: str, pretrained: bool = False) -> nn.Module:
    with mock.patch.dict(os.environ, HF_HUB_DISABLE_TELEMETRY="1"):
        import timm

        return timm.create_model(name, pretrained=pretrained)


def _distilbert() -> nn.Module:
    from transformers import DistilBertConfig, DistilBertModel

    return DistilBertModel(DistilBertConfig(vocab_size=_DISTILBERT_VOCABULARY))


def _normalised_picture(shape: tuple[int, ...], seed: int) -> Tensor:
    return (picture(shape, seed) - 0.45) / 0.225


def _tokens(shape: tuple[int, ...], seed: int) -> Tensor:
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(_DISTILBERT_VOCABULARY, shape, generator=generator)


MODELS: dict[str, Reference] = {
    "yolov8n": Reference(partial(_yolo, "yolov8n.yaml"), (3, 640, 640), outputs=["0"]),
    "yolo11n-pose": Reference(partial(_yolo, "yolo11n-pose.yaml"), (3, 640, 640), outputs=["0"]),
    "efficientdet-d0": Reference(
        partial(_efficientdet, "tf_efficientdet_d0"), (3, 512, 512), _normalised_picture
    ),
    "segresnet": Reference(_segresnet, (4, 64, 64, 64), _normalised_picture),
    "resnet50": Reference(
        partial(_timm, "resnet50.a1_in1k", pretrained=True),
        (3, 224, 224),
        _normalised_picture,
        trained=True,
    ),
    "mobilenetv2": Reference(partial(_timm, "mobilenetv2_100"), (3, 224, 224), _normalised_picture),
    "vit-s": Reference(partial(_timm, "vit_small_patch16_224"), (3, 224, 224), _normalised_picture),
    "distilbert": Reference(_distilbert, (128,), _tokens),
}
