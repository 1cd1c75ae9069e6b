"""torchvision's operators that pool boxes, and its deformable convolution."""

from typing import Any

from castiron._frontends.torch.converters.registry import Context, converts_optional
from castiron._ir import ops, sampling
from castiron._ir.graph import Value
from castiron._ir.requirements import same
from castiron._ir.sizes import Size
from castiron._reference.tensors import Unsupported
from castiron._support.dtypes import DType


def _pooled(c: Context, op: sampling.RoiOp, x: Value, rois: Value) -> Value:
    if not (isinstance(op.scale, int | float) and all(isinstance(n, int) for n in op.space)):
        raise Unsupported("its output size and its scale must be fixed")
    return c.add(op, x, rois)


@converts_optional("torchvision::roi_align")
def roi_align(c: Context, x: Value, rois: Value, scale: float, *options: Any) -> Value:
    height, width, ratio, aligned = options
    op = sampling.RoiAlign((height, width), scale, False, max(ratio, 0), aligned)
    return _pooled(c, op, x, rois)


@converts_optional("torchvision::ps_roi_align")
def ps_roi_align(c: Context, x: Value, rois: Value, scale: float, *options: Any) -> Any:
    height, width, ratio = options
    op = sampling.RoiAlign((height, width), scale, True, max(ratio, 0), aligned=True)
    return _pooled(c, op, x, rois), None


@converts_optional("torchvision::roi_pool")
def roi_pool(c: Context, x: Value, rois: Value, scale: float, height: int, width: int) -> Any:
    return _pooled(c, sampling.RoiPool((height, width), scale, False), x, rois), None


@converts_optional("torchvision::ps_roi_pool")
def ps_roi_pool(c: Context, x: Value, rois: Value, scale: float, height: int, width: int) -> Any:
    return _pooled(c, sampling.RoiPool((height, width), scale, True), x, rois), None


@converts_optional("torchvision::deform_conv2d")
def deform_conv2d(
    c: Context, x: Value, weight: Value, offset: Value, mask: Value, bias: Value, *options: Any
) -> Value:
    """Lays each output's samples side by side in a row, which a strided convolution then takes."""
    stride, padding, dilation = options[0:2], options[2:4], options[4:6]
    groups, offset_groups, has_mask = options[6:]
    (batch, channels, *image), (outputs, inputs, *kernel) = x.shape, weight.shape
    if not all(isinstance(n, int) for n in (channels, *weight.shape, *options)):
        raise Unsupported("its channels, kernel, stride, padding and dilation must be fixed")
    taps, space = kernel[0] * kernel[1], offset.shape[2:]
    window = ops.Window(tuple(kernel), stride, dilation, padding, padding)  # type: ignore[arg-type]
    positions = window.positions(tuple(image))
    shapes = [(offset, 2 * offset_groups * taps), *[(mask, offset_groups * taps)] * has_mask]
    for given, depth in shapes:
        for size, wanted in zip(given.shape, (batch, depth, *positions), strict=True):
            if isinstance(size - wanted, int) and size != wanted:
                raise Unsupported(f"an offset or a mask has a size of {size}, and needs {wanted}")
            c.need(same(size, wanted))

    def by_tap(values: Value, parts: int, part: int) -> Value:
        """As [batch, offset groups, 1, *space, taps]."""
        values = c.reshape(values, (batch, offset_groups, taps, parts, *space))
        return c.permute(c.slice(values, 3, part, 1), (0, 1, 3, 4, 5, 2))

    def counted(start: Size, count: Size, step: int, *unit_axes: int) -> Value:
        return c.reshape(c.add(ops.Arange(start, count, step)), (count, *unit_axes))

    def places(axis: int) -> Value:
        within = c.expand(counted(0, kernel[axis], dilation[axis], *[1] * (1 - axis)), kernel)
        corners = counted(-padding[axis], space[axis], stride[axis], *[1] * (2 - axis))
        plain = c.apply("add", corners, c.reshape(within, (taps,)))
        return c.apply("add", by_tap(offset, 2, axis), c.cast(plain, x.dtype))

    rows, columns = places(0), places(1)
    gains = by_tap(mask, 1, 0) if has_mask else c.expand(c.scalar(1, x.dtype), rows.shape)
    grouped = c.reshape(x, (batch, offset_groups, channels // offset_groups, *image))
    samples = c.add(sampling.BilinearSample(), grouped, rows, columns, gains)
    along_rows = ops.Window((1, taps), (1, taps), (1, 1), (0, 0), (0, 0))  # type: ignore[arg-type]
    return c.add(
        ops.Conv(along_rows, groups),
        c.reshape(samples, (batch, channels, space[0], space[1] * taps)),
        c.reshape(weight, (outputs, inputs, 1, taps)),
        bias,
    )


@converts_optional("castiron::resized_peak")
def resized_peak(c: Context, maps: Value, sizes: Value) -> tuple[Value, ...]:
    if maps.dtype != DType.float32:
        raise Unsupported(f"it takes float32 heatmaps, not {maps.dtype}")
    return c.add_many(sampling.ResizedPeak(), maps, sizes)
