"""Stands in for the parts of `torchvision.models.detection` that cannot be traced.

They loop over detections in Python, branch on how many there are, or take floats of image sizes.
"""

import contextlib
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from castiron._frontends.torch.stand_ins import stands_in_for
from castiron._reference.sampling import resized_peak

_DETECTION = "torchvision.models.detection"


def with_scales(
    model: nn.Module, copy: Callable[..., nn.Module], example: Callable[[], tuple[Any, Any]]
) -> nn.Module:
    """A copy whose poolers have seen the example, so that every later size gets the same scales."""
    if not _unscaled_poolers(model):
        return model
    model, called = copy(model), copy(model, share_parameters=False)
    with contextlib.suppress(Exception):  # the export says what is wrong
        args, kwargs = example()
        with torch.no_grad():
            called(*args, **kwargs)
    for name, pooler in _unscaled_poolers(model).items():
        seen = called.get_submodule(name)
        pooler.scales, pooler.map_levels = seen.scales, seen.map_levels
    return model


def _unscaled_poolers(model: nn.Module) -> dict[str, nn.Module]:
    """Each MultiScaleRoIAlign that has not run. It keeps the scales that its first call shows."""
    kind = getattr(sys.modules.get("torchvision.ops"), "MultiScaleRoIAlign", ())
    return {name: x for name, x in model.named_modules() if isinstance(x, kind) and not x.scales}


@stands_in_for(f"{_DETECTION}.anchor_utils:AnchorGenerator.set_cell_anchors")
def _set_cell_anchors(self: Any, dtype: torch.dtype, device: torch.device) -> Any:
    """An assignment that changes nothing would still cost a second export."""
    is_idle = all((x.dtype, x.device) == (dtype, device) for x in self.cell_anchors)
    return None if is_idle else NotImplemented


@stands_in_for(f"{_DETECTION}._utils:BoxCoder.decode")
def _decode(self: Any, rel_codes: Tensor, boxes: Sequence[Tensor]) -> Any:
    joined = torch.cat(list(boxes))
    if isinstance(joined.shape[0], int):
        return NotImplemented
    return self.decode_single(rel_codes.flatten(1), joined).unflatten(1, (-1, 4))


@stands_in_for("torchvision.ops.poolers:_multiscale_roi_align")
def _multiscale_roi_align(
    features: Sequence[Tensor],
    boxes: Sequence[Tensor],
    output_size: Sequence[int],
    sampling_ratio: int,
    scales: Sequence[float],
    mapper: Any,
) -> Any:
    """Pools level by level, and gathers once. A box of no level takes the row of zeros."""
    if len(features) == 1:
        return NotImplemented
    from torchvision.ops import roi_align

    rois = torch.cat([F.pad(some, (1, 0), value=image) for image, some in enumerate(boxes)])
    levels = mapper(boxes)
    pooled = [features[0].new_zeros(1, features[0].shape[1], *output_size)]
    places, before = torch.zeros_like(levels), levels.new_zeros(())
    members = [levels == level for level in range(len(features))]
    for feature, scale, mask, chosen in zip(
        features, scales, members, [rois[mask] for mask in members], strict=True
    ):
        pooled.append(roi_align(feature, chosen, output_size, scale, sampling_ratio))
        places, before = torch.where(mask, before + mask.cumsum(0), places), before + mask.sum()
    return torch.cat(pooled)[places]


@stands_in_for(f"{_DETECTION}.roi_heads:paste_masks_in_image")
def _paste_masks(
    masks: Tensor, boxes: Tensor, img_shape: Sequence[int], padding: int = 1
) -> Tensor:
    """Resizes all masks at once, one axis at a time, straight into their places."""
    from torchvision.models.detection import roi_heads

    masks, scale = roi_heads.expand_masks(masks, padding)
    corners = roi_heads.expand_boxes(boxes, scale).long()
    numbers = torch.arange(masks.shape[0])[:, None]

    def stretched(rows: Tensor, first: Tensor, last: Tensor, size: int) -> Tensor:
        count, places = rows.shape[1], torch.arange(size)
        length = (last - first + 1).clamp(min=1).to(rows.dtype)
        step = torch.full_like(length, count) / length
        source = (step * ((places - first).to(rows.dtype) + 0.5) - 0.5).clamp(0, count - 1)
        near, share = source.long(), source.frac()[..., None]
        far = (near + 1).clamp(max=count - 1)
        mixed = rows[numbers, near] * (1 - share) + rows[numbers, far] * share
        return torch.where(((first <= places) & (places <= last))[..., None], mixed, 0)

    left, top, right, bottom = corners.split(1, 1)
    wide = stretched(masks[:, 0].mT, left, right, img_shape[1]).mT
    return stretched(wide, top, bottom, img_shape[0])[:, None]


@torch.library.custom_op("castiron::resized_peak", mutates_args=())
def _resized_peak(maps: Tensor, sizes: Tensor) -> tuple[Tensor, Tensor]:
    return resized_peak(maps, sizes)


@_resized_peak.register_fake
def _(maps: Tensor, sizes: Tensor) -> tuple[Tensor, Tensor]:
    return sizes.new_empty(maps.shape[:2]), maps.new_empty(maps.shape[:2])


@stands_in_for(f"{_DETECTION}.roi_heads:heatmaps_to_keypoints")
def _heatmaps_to_keypoints(maps: Tensor, rois: Tensor) -> tuple[Tensor, Tensor]:
    extents = (rois[:, 2:] - rois[:, :2]).clamp(min=1)
    pixels = extents.ceil()
    sizes = pixels.long()
    places, scores = torch.ops.castiron.resized_peak(maps, sizes.flip(1))
    cells = torch.stack([places % sizes[:, :1], places // sizes[:, :1]], 2)
    points = (cells.float() + 0.5) * (extents / pixels)[:, None] + rois[:, None, :2]
    return F.pad(points.float(), (0, 1), value=1), scores.float()


@stands_in_for(f"{_DETECTION}.ssd:SSD.postprocess_detections")
def _best_of_each_class(
    self: Any,
    head_outputs: Mapping[str, Tensor],
    image_anchors: Sequence[Tensor],
    image_shapes: Sequence[tuple[int, int]],
) -> list[dict[str, Tensor]]:
    """All classes at once. The loop over them gives each a size, which is slow to trace."""
    from torchvision.ops import batched_nms, clip_boxes_to_image

    detections, by_class = [], head_outputs["cls_logits"].softmax(-1)[..., 1:].mT
    for image, (anchors, shape) in enumerate(zip(image_anchors, image_shapes, strict=True)):
        boxes = self.box_coder.decode_single(head_outputs["bbox_regression"][image], anchors)
        scores = by_class[image].where(by_class[image] > self.score_thresh, -torch.inf)
        scores, places = scores.topk(min(self.topk_candidates, scores.shape[1]))
        classes, ranks = torch.where(scores >= 0)
        boxes = clip_boxes_to_image(boxes, shape)[places[classes, ranks]]
        found = {"boxes": boxes, "scores": scores[classes, ranks], "labels": classes + 1}
        kept = batched_nms(*found.values(), self.nms_thresh)[: self.detections_per_img]
        detections.append({name: values[kept] for name, values in found.items()})
    return detections


def _is_static(images: Sequence[Tensor]) -> bool:
    return all(isinstance(size, int) for image in images for size in image.shape)


def _as_size(number: Tensor, most: int) -> Any:
    """A symbol of its own spares the tracer the arithmetic behind it, in every layer."""
    size = number.long().item()
    torch._check(size >= 1)
    torch._check(size <= most)
    return size


@stands_in_for(f"{_DETECTION}.transform:_resize_image_and_masks")
def _resize_image(
    image: Tensor, min_size: int, max_size: int, target: Any = None, fixed_size: Any = None
) -> Any:
    if _is_static([image]) or target is not None or fixed_size is not None:
        return NotImplemented
    sides = torch.stack([torch.full((), size, dtype=torch.float64) for size in image.shape[-2:]])
    limits = torch.tensor([min_size, max_size], dtype=torch.float64)
    scale = (limits / torch.stack([sides.min(), sides.max()])).min()
    size = [_as_size(side * scale, max_size) for side in sides]
    return F.interpolate(image[None], size, mode="bilinear", align_corners=False)[0], None


@stands_in_for(f"{_DETECTION}.transform:GeneralizedRCNNTransform.batch_images")
def _batch_images(self: Any, images: Sequence[Tensor], size_divisible: int = 32) -> Any:
    if _is_static(images):
        return NotImplemented

    def padded(axis: int) -> Any:
        longest = torch.stack([torch.full((), image.shape[axis]) for image in images]).max()
        blocks = (longest + size_divisible - 1) // size_divisible
        return _as_size(blocks, -(-self.max_size // size_divisible)) * size_divisible

    height, width = padded(1), padded(2)
    return torch.stack([F.pad(x, (0, width - x.shape[2], 0, height - x.shape[1])) for x in images])
