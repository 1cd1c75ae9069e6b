"""Untrained Ultralytics models that still find some objects, and not others."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks.seeding import picture, seed_weights

_CLASS_BRANCHES = ("cv3", "one2one_cv3")
_USUAL_THRESHOLD = 0.25  # `predict`'s


def seeded_yolo(
    config: str | Path, size: int, candidates: int = 40, task: str | None = None
) -> Any:
    """About `candidates` anchors of a picture of this size score above the usual threshold."""
    from ultralytics import YOLO

    model = YOLO(config, task)
    images = picture((2, model.model.yaml.get("channels", 3), size, size), seed=2)
    head = seed_weights(model.model, [images]).model[-1]
    for name in _CLASS_BRANCHES:
        if branches := getattr(head, name, None):
            _spread_scores(model.model, [branch[-1] for branch in branches], images, candidates)
    return model


def photograph(height: int, width: int, seed: int = 0) -> np.ndarray:
    """As OpenCV reads one."""
    levels = picture((1, 3, height, width), seed)[0].permute(1, 2, 0)
    return np.ascontiguousarray((255 * levels).byte().numpy())


@torch.no_grad()
def _spread_scores(network: Any, layers: Sequence[Any], images: torch.Tensor, count: int) -> None:
    best: list[torch.Tensor] = []
    hooks = [
        layer.register_forward_hook(lambda _, __, logits: best.append(logits.amax(1).flatten()))
        for layer in layers
    ]
    network(images)
    for hook in hooks:
        hook.remove()
    logits = torch.cat(best)
    scale, edge = 2 / logits.std(), logits.topk(count * len(images)).values[-2:].mean()
    for layer in layers:
        layer.weight.mul_(scale)
        layer.bias.copy_((layer.bias - edge) * scale + torch.tensor(_USUAL_THRESHOLD).logit())
