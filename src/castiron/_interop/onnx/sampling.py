"""Operators that read an image at places that come from data."""

from castiron._interop.onnx.writer import Writer, translates
from castiron._ir import sampling
from castiron._ir.graph import TensorType, Value
from castiron._ir.sizes import Size, product
from castiron._reference.tensors import Unsupported
from castiron._support.dtypes import DType


@translates(sampling.RoiAlign, sampling.RoiPool)
def _roi(w: Writer, op: sampling.RoiOp, x: Value, rois: Value) -> Value:
    if op.position_sensitive:
        raise Unsupported(f"ONNX lacks its position-sensitive kind, ps_{op.name}")
    if not isinstance(op, sampling.RoiAlign):
        return w.onnx("MaxRoiPool", x, rois, pooled_shape=op.space, spatial_scale=float(op.scale))
    return w.onnx(
        "RoiAlign",
        x,
        w.slice(rois, 1, 1, 4),
        w.cast(w.reshape(w.slice(rois, 1, 0, 1), rois.shape[:1]), DType.int64),
        coordinate_transformation_mode="half_pixel" if op.aligned else "output_half_pixel",
        output_height=op.space[0],
        output_width=op.space[1],
        sampling_ratio=op.ratio,
        spatial_scale=float(op.scale),
    )


@translates(sampling.BilinearSample)
def _bilinear_sample(
    w: Writer, _: sampling.BilinearSample, x: Value, rows: Value, columns: Value, gains: Value
) -> Value:
    images, count = product(x.shape[:2]), product(rows.shape[3:])

    def scaled(places: Value, size: Size) -> Value:
        places = w.reshape(places, (images, 1, count, 1))
        return w.apply("sub", w.apply("div", w.apply("add", w.apply("mul", places, 2), 1), size), 1)

    found = w.onnx(
        "GridSample",
        w.reshape(x, (images, *x.shape[2:])),
        w.concat([scaled(columns, x.shape[4]), scaled(rows, x.shape[3])], 3),
        like=TensorType(x.dtype, (images, x.shape[2], 1, count)),
    )
    return w.apply("mul", w.reshape(found, w.result.shape), gains)
