"""torchvision's whole detectors, with seeded weights, at a modest size."""

import torch
from torch import Tensor, nn

from benchmarks.seeding import picture, seed_weights

_PHOTOGRAPH = (3, 300, 400)
_STATISTICS_SEEDS = (1_000_003, 1_000_004)
# Untrained scores lie close together, and among many detections two would swap by rounding.
_DETECTIONS, _PEOPLE, _PROPOSALS = 20, 5, 150


def photograph(seed: int) -> Tensor:
    return picture((1, *_PHOTOGRAPH), seed)[0]


def detector(name: str) -> nn.Module:
    """`name` is torchvision's."""
    from torchvision.models import get_model

    options = {} if "ssd" in name else {"min_size": 240, "max_size": 320}
    if "rcnn" in name:
        most = _PEOPLE if "keypoint" in name else _DETECTIONS
        options |= {"box_detections_per_img": most, "rpn_post_nms_top_n_test": _PROPOSALS}
        options |= {"box_score_thresh": 0}
    else:
        options |= {"detections_per_img": _DETECTIONS}
    torch.manual_seed(0)
    model: nn.Module = get_model(name, weights_backbone=None, **options)
    return seed_weights(model, [list(map(photograph, _STATISTICS_SEEDS))])  # type: ignore[list-item]
