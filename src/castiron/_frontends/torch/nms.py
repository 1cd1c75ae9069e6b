"""Stands in for torchvision's `nms` and `batched_nms` while a module is exported.

As they are, `nms` tells the tracer that it keeps at least two boxes and takes no tensor as its
threshold, and `batched_nms` branches on the number of boxes, which usually depends on data.
"""

from typing import Any

import torch
from torch import Tensor

from castiron._frontends.torch.stand_ins import stands_in_for
from castiron._reference.operators import batched_nms

_MOST_MOVED = 1000  # boxes


@torch.library.custom_op("castiron::nms", mutates_args=())
def _operator(boxes: Tensor, scores: Tensor, threshold: Tensor, groups: Tensor | None) -> Tensor:
    return batched_nms(
        boxes, scores, torch.zeros_like(scores) if groups is None else groups, threshold
    )


@_operator.register_fake
def _(boxes: Tensor, scores: Tensor, threshold: Tensor, groups: Tensor | None) -> Tensor:
    torch._check(boxes.ndim == 2 and boxes.shape[1] == 4, lambda: "boxes must be [n, 4]")
    for each in (scores, scores if groups is None else groups):
        torch._check(each.ndim == 1, lambda: "scores and classes must be [n]")
    return boxes.new_empty(torch.library.get_ctx().new_dynamic_size(), dtype=torch.int64)


@stands_in_for("torchvision.ops.boxes:nms")
def _nms(boxes: Tensor, scores: Tensor, iou_threshold: Any) -> Any:
    return _suppress(boxes, scores, iou_threshold, None)


@stands_in_for("torchvision.ops.boxes:batched_nms")
def _batched_nms(boxes: Tensor, scores: Tensor, idxs: Tensor, iou_threshold: Any) -> Any:
    """torchvision keeps the groups of a few boxes apart by moving them, which rounds their IoUs."""
    are_few = torch.full((), boxes.shape[0]) <= _MOST_MOVED
    farthest = torch.cat([boxes.flatten(), boxes.new_full((1,), -torch.inf)]).amax()
    offsets = torch.where(are_few, idxs.to(boxes.dtype) * (farthest + 1), 0)
    return _suppress(boxes + offsets[:, None], scores, iou_threshold, idxs * ~are_few)


def _suppress(boxes: Tensor, scores: Tensor, threshold: Any, groups: Tensor | None) -> Any:
    threshold = torch.zeros((), dtype=torch.float64) + threshold
    return torch.ops.castiron.nms(boxes, scores, threshold, groups)
