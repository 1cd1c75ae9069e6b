"""Operators that pool boxes, and deformable convolution."""

from collections.abc import Sequence
from typing import Any

from castiron._frontends.onnx.context import Context
from castiron._frontends.onnx.converters.registry import along, converts
from castiron._frontends.onnx.converters.windows import window
from castiron._frontends.torch.converters.vision import deform_conv2d
from castiron._ir import sampling
from castiron._ir.graph import Value
from castiron._reference.tensors import Unsupported


@converts("RoiAlign")
def roi_align(
    c: Context,
    x: Value,
    boxes: Value,
    images: Value,
    *,
    mode: str,
    output_height: int,
    output_width: int,
    sampling_ratio: int,
    spatial_scale: float,
    coordinate_transformation_mode: str = "output_half_pixel",
) -> Value:
    if mode != "avg":
        raise Unsupported(f"its mode {mode!r} is not supported")
    space, is_aligned = (
        (output_height, output_width),
        coordinate_transformation_mode == "half_pixel",
    )
    rois = c.concat([along(c, c.cast(images, boxes.dtype), 0, 2), boxes], 1)
    op = sampling.RoiAlign(space, spatial_scale, False, max(sampling_ratio, 0), is_aligned)
    return c.add(op, x, rois)


@converts("MaxRoiPool")
def max_roi_pool(
    c: Context, x: Value, rois: Value, pooled_shape: Sequence[int], spatial_scale: float
) -> Value:
    height, width = pooled_shape
    return c.add(sampling.RoiPool((height, width), spatial_scale, False), x, rois)


@converts("DeformConv")
def deform_conv(
    c: Context,
    x: Value,
    weight: Value,
    offset: Value,
    bias: Value | None = None,
    mask: Value | None = None,
    *,
    group: int,
    offset_group: int,
    kernel_shape: Any = None,
    **sliding: Any,
) -> Value:
    w = window(c, x.shape[2:], weight.shape[2:], **sliding)
    if x.rank != 4 or w.before != w.after:
        raise Unsupported("it must have two spatial axes, each padded alike on both sides")
    bias = bias or c.expand(c.scalar(0, x.dtype), weight.shape[:1])
    options = (*w.stride, *w.before, *w.dilation, group, offset_group, mask is not None)
    return deform_conv2d(c, x, weight, offset, mask or offset, bias, *options)
