"""What each operator computes, in torch calls."""

import functools
import importlib
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from castiron._ir import dynamic, ops, quantised
from castiron._ir.attention import Attention, Bfloat16Attention
from castiron._ir.delegated import Delegated
from castiron._ir.fft import FFT
from castiron._ir.graph import Op, TensorType
from castiron._ir.quantised import GROUP
from castiron._ir.sizes import upper
from castiron._reference.tensors import to_array, to_tensor, torch_dtype
from castiron._runtime.registry import loaded
from castiron._support.distribution import require_torchvision
from castiron._support.dtypes import DType

_DEQUANTISED_AT_ONCE = 1 << 22  # weights
_POINTWISE: Mapping[str, Any] = {
    "gelu_tanh": functools.partial(F.gelu, approximate="tanh"),
    "trunc_divide": functools.partial(torch.div, rounding_mode="trunc"),
}


def evaluate(op: Op, inputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
    results = _reference(op, *inputs)
    return tuple(results) if isinstance(results, tuple) else (results,)


@functools.singledispatch
def _reference(op: Op, *inputs: Tensor) -> Any:
    """Unless one is defined: torch's function of that name, given the inputs and the attributes."""
    attributes = (torch_dtype(x) if isinstance(x, DType) else x for x in op.attributes.values())
    return _torch_function(op.torch_name or op.name)(*inputs, *attributes)


@functools.cache
def _torch_function(name: str) -> Any:
    owner = next((x for x in (torch, F, torch.special) if hasattr(x, name)), Tensor)
    return _POINTWISE.get(name) or getattr(owner, name)


defines = _reference.register  # a reference takes the operator and its inputs


def _places(start: int, length: int, step: int) -> Tensor:
    return torch.arange(length) * step + start


def _pad_space(x: Tensor, before: Any, after: Any, *how: Any) -> Tensor:
    pairs = reversed(list(zip(before, after, strict=True)))
    return F.pad(x, [amount for pair in pairs for amount in pair], *how)


defines(ops.Arange)(lambda op: _places(op.start, op.length, op.step))
defines(ops.AsStrided)(lambda op, x: x.contiguous()[op.start :].as_strided(op.shape, op.strides))
defines(ops.Argsort)(
    lambda op, x: x.argsort(dim=op.axis, descending=op.descending, stable=True).narrow(
        op.axis, 0, op.count
    )
)
defines(ops.Slice)(lambda op, x: x.index_select(op.axis, _places(op.start, op.length, op.step)))
defines(ops.Concat)(lambda op, *xs: torch.cat(xs, op.axis))
defines(ops.SliceScatter)(
    lambda op, x, new: x.index_copy(op.axis, _places(op.start, new.shape[op.axis], op.step), new)
)
defines(ops.Variance)(
    lambda op, x: getattr(torch, op.kind)(x, op.axes, correction=op.correction, keepdim=True)
)
defines(ops.Softmax)(lambda op, x: (torch.log_softmax if op.log else torch.softmax)(x, op.axis))
defines(ops.BatchNorm)(lambda op, x, m, v, w, b: F.batch_norm(x, m, v, w, b, eps=op.epsilon))
defines(ops.GroupNorm)(lambda op, x, w, b: F.group_norm(x, op.groups, w, b, op.epsilon))
defines(ops.LayerNorm)(lambda op, x, w, b: F.layer_norm(x, w.shape, w, b, op.epsilon))
defines(ops.AdaptiveAvgPool)(
    lambda op, x: getattr(F, f"adaptive_avg_pool{len(op.space)}d")(x, op.space)
)
defines(ops.AdaptiveMaxPool)(lambda op, x: _adaptive_max_pool(op, x)[0])
defines(ops.AdaptiveArgmaxPool)(lambda op, x: _adaptive_max_pool(op, x)[1])
defines(dynamic.Bind)(lambda op, number: number)


# Only the program refuses. Here the integers saturate, so that noise can still be measured.
defines(dynamic.CheckFinite)(lambda op, x: torch.empty(0, dtype=torch.bool))


@defines(dynamic.Check)
def _check(op: dynamic.Check) -> Tensor:
    if op.holds == 0:
        raise RuntimeError(op.message)
    return torch.empty(0, dtype=torch.bool)


@defines(ops.Pad)
def _pad(op: Any, x: Tensor) -> Tensor:
    if op.mode == "constant":  # it pads first, since one side may crop the other's padding
        for part in (max, min):
            sides = ([part(cells, 0) for cells in side] for side in (op.before, op.after))
            x = _pad_space(x, *sides, "constant", op.fill)
        return x
    for axis, (before, after) in enumerate(zip(op.before, op.after, strict=True)):
        if before or after:
            places = torch.arange(x.shape[axis], dtype=torch.float64)[None, None]
            x = x.index_select(axis, F.pad(places, (before, after), op.mode).flatten().long())
    return x


def _every_index(
    op: ops.Indexing, shape: Sequence[int], indices: Sequence[Tensor]
) -> tuple[Tensor, ...]:
    whole = [
        torch.arange(size).reshape(size, *[1] * (len(shape) - axis - 1))
        for axis, size in enumerate(shape)
    ]
    for axis, index in zip(op.axes, indices, strict=True):
        if not op.wraps and (index < 0).any():
            raise IndexError("an index is negative")
        whole[axis] = index
    return tuple(whole)


defines(ops.Gather)(lambda op, x, *indices: x[_every_index(op, x.shape, indices)])


@defines(ops.Scatter)
def _scatter(op: ops.Scatter, base: Tensor, updates: Tensor, *indices: Tensor) -> Tensor:
    reached = list(map(min, base.shape, updates.shape))
    places = torch.arange(base.numel()).reshape(base.shape)[_every_index(op, reached, indices)]
    arguments = (0, places.expand(updates.shape).flatten(), updates.flatten())
    if op.combine is None:
        return base.flatten().scatter(*arguments).reshape(base.shape)
    kind = {"add": "sum", "mul": "prod", "maximum": "amax", "minimum": "amin"}[op.combine]
    return base.flatten().scatter_reduce(*arguments, kind).reshape(base.shape)


@defines(ops.Scan)
def _scan(op: ops.Scan, x: Tensor) -> Any:
    if op.function in ("maximum", "minimum"):
        return (x.cummax if op.function == "maximum" else x.cummin)(op.axis).values
    scan = {"add": x.cumsum, "mul": x.cumprod, "logaddexp": x.logcumsumexp}[op.function]
    return scan(op.axis).to(x.dtype)


@defines(ops.Reduce)
def _reduce(op: ops.Reduce, x: Tensor) -> Any:
    if op.kind in ("sum", "mean", "amax", "amin"):
        return getattr(torch, op.kind)(x, op.axes, keepdim=True).to(x.dtype)
    dtype = x.dtype if op.kind == "prod" else torch.int64
    for axis in op.axes:
        x = getattr(torch, op.kind)(x, axis, keepdim=True)
    return x.to(dtype)


@defines(ops.Conv)
def _conv(op: ops.Conv, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
    w = op.window
    convolve = getattr(F, f"conv{len(w.kernel)}d")
    x = _pad_space(x, w.before, w.after)
    return convolve(x, weight, bias, w.stride, 0, w.dilation, op.groups)


@defines(ops.ConvTranspose)
def _conv_transpose(op: Any, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    w = op.window
    convolve = getattr(F, f"conv_transpose{len(w.kernel)}d")
    whole = convolve(x, weight, None, w.stride, 0, 0, op.groups, w.dilation)
    y = _pad_space(whole, [-crop for crop in w.before], [-crop for crop in w.after])
    return y if bias is None else y + bias.reshape(-1, *[1] * len(w.kernel))


@defines(ops.MaxPool)
def _max_pool(op: ops.MaxPool, x: Tensor) -> Any:
    w = op.window
    lowest = -math.inf if x.is_floating_point() else torch.iinfo(x.dtype).min
    padded = _pad_space(_exactly_float(x), w.before, w.after, "constant", lowest)
    pool = getattr(F, f"max_pool{len(w.kernel)}d")
    return pool(padded, w.kernel, w.stride, 0, w.dilation).to(x.dtype)


def _exactly_float(x: Tensor) -> Tensor:
    """PyTorch pools and resizes only some integers, and quantisation makes others."""
    return x if x.is_floating_point() or x.itemsize > 2 else x.float()


@defines(ops.ArgmaxPool)
def _argmax_pool(op: Any, x: Tensor) -> Any:
    w, pool = op.window, getattr(F, f"max_pool{len(op.window.kernel)}d")
    ceil_mode = w.after != w.before
    return pool(x, w.kernel, w.stride, w.before, w.dilation, ceil_mode, True)[1]


def _adaptive_max_pool(op: ops.Resample, x: Tensor) -> Any:
    return getattr(F, f"adaptive_max_pool{len(op.space)}d")(x, op.space, True)


@defines(ops.AvgPool)
def _avg_pool(op: Any, x: Tensor) -> Any:
    w = op.window

    def mean(cells: Tensor, inset: Sequence[int]) -> Any:
        before, after = (
            [a - b for a, b in zip(s, inset, strict=True)] for s in (w.before, w.after)
        )
        cells = _pad_space(cells, before, after)
        return getattr(F, f"avg_pool{len(w.kernel)}d")(cells, w.kernel, w.stride)

    means = mean(x, [0] * len(w.kernel))
    if op.divisor:
        return means * math.prod(w.kernel) / op.divisor
    counted = _pad_space(torch.ones_like(x), op.counted, op.counted, "constant", 1)
    return means / mean(counted, op.counted)


@defines(ops.FilteredResize)
@defines(ops.Resize)
def _resize(op: Any, x: Tensor) -> Any:
    options: Any = {"scale_factor": op.scales} if op.scales else {"size": op.space}
    if op.selects_elements:
        return F.interpolate(_exactly_float(x), mode=op.mode, **options).to(x.dtype)
    options |= {"align_corners": op.align_corners, "antialias": getattr(op, "antialias", False)}
    return F.interpolate(x, mode=("", "bi", "tri")[len(op.space) - 1] + op.mode, **options)


@defines(Attention)
def _attention(op: Any, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None) -> Any:
    scores = q.float() @ k.mT.float() * op.scale
    return _attention_weights(op, scores, mask)[..., : k.shape[-2]] @ v.float()


@defines(Bfloat16Attention)
def _bfloat16_attention(
    op: Any, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None
) -> Any:
    q, k, v = (x.bfloat16().float() for x in (q.float() * op.scale, k, v))
    weights = _attention_weights(op, q @ k.mT, mask)
    largest = weights.amax(-1, keepdim=True).clamp_min(1e-30)
    return (weights / largest)[..., : k.shape[-2]].bfloat16().float() @ v * largest


def _attention_weights(op: Any, scores: Tensor, mask: Tensor | None) -> Tensor:
    """The keys', and then any sink's."""
    scores = scores + (0 if mask is None else mask)
    if op.causal:
        scores = scores.masked_fill(
            torch.ones(scores.shape[-2:]).triu(1 + op.past).bool(), -math.inf
        )
    is_masked = scores.isneginf().all(-1, keepdim=True) & op.zero_masked_rows
    if op.sinks:
        sinks = torch.tensor(op.sinks).reshape(*scores.shape[:-2], 1, 1)
        scores = torch.cat([scores, sinks.expand(*scores.shape[:-1], 1)], -1)
    return scores.softmax(-1).masked_fill(is_masked, 0)


def torchvision_ops() -> Any:
    """Importing torchvision registers them, and a model from ONNX has not done that."""
    require_torchvision()
    importlib.import_module("torchvision")
    return torch.ops.torchvision


def batched_nms(boxes: Tensor, scores: Tensor, groups: Tensor, threshold: Tensor) -> Tensor:
    is_kept = torch.zeros_like(scores, dtype=torch.bool)
    for group in groups.unique():
        members = (groups == group).nonzero().flatten()
        kept = torchvision_ops().nms(boxes[members], scores[members], threshold.item())
        is_kept[members[kept]] = True
    order = scores.argsort(stable=True, descending=True)
    return order[is_kept[order]]


defines(dynamic.Nonzero)(lambda op, mask: mask.nonzero().flatten())
defines(dynamic.NMS)(
    lambda op, boxes, *xs: batched_nms(boxes, -torch.arange(len(boxes), dtype=boxes.dtype), *xs)
)
defines(quantised.Dequantize)(
    lambda op, q, scale, zero: q.to(torch.float32, copy=True).sub_(zero).mul_(scale)
)


@defines(quantised.Quantize)
def _quantize(op: Any, x: Tensor, scale: Tensor, zero: Tensor) -> Tensor:
    whole = (x * scale.reciprocal()).round_().add_(zero).nan_to_num_(op.low)
    return whole.clamp_(op.low, op.high).to(torch_dtype(op.dtype))


@defines(quantised.Rotate)
def _rotate(op: Any, x: Tensor) -> Any:
    return (torch.from_numpy(op.matrix) @ x.unflatten(-1, (op.parts, -1))).flatten(-2)


@defines(quantised.LowPrecisionConv)
def _low_precision_conv(op: Any, x: Tensor, weight: Tensor, bias: Tensor, scale: Tensor) -> Tensor:
    (sums,) = evaluate(ops.Conv(op.window, op.groups), [x.float() - op.zero_point, weight.float()])
    by_channel = (-1, *[1] * len(op.window.kernel))
    return sums * scale.reshape(by_channel) + bias.reshape(by_channel)


@defines(quantised.LowPrecisionLinear)
def _low_precision_linear(
    op: Any, x: Tensor, weight: Tensor, bias: Tensor, scale: Tensor
) -> Tensor:
    return linear_in_parts(x.float() - op.zero_point, Tensor.float, weight) * scale + bias


def linear_in_parts(x: Tensor, dequantise: Callable[..., Tensor], *stored: Tensor) -> Tensor:
    """A large weight is never dequantised whole. `stored` holds it, and any scales by row."""
    outputs, inputs = stored[0].shape
    y, rows = x.new_empty(*x.shape[:-1], outputs), max(_DEQUANTISED_AT_ONCE // inputs, 1)
    for first in range(0, outputs, rows):
        part = slice(first, first + rows)
        y[..., part] = F.linear(x, dequantise(*(each[part] for each in stored)))
    return y


def block_dequantised(weight: Tensor, scales: Tensor) -> Tensor:
    return weight * scales.float().repeat_interleave(GROUP, -1)[..., : weight.shape[-1]]


@defines(quantised.BlockQuantisedLinear)
def _block_quantised_linear(
    op: Any, x: Tensor, weight: Tensor, bias: Tensor, scales: Tensor
) -> Tensor:
    groups = F.pad(x, (0, -x.shape[-1] % GROUP)).unflatten(-1, (-1, GROUP))
    size = groups.abs().amax(-1, keepdim=True)
    limit = torch.tensor(float(op.input_limit))
    whole = (groups * torch.where(size > 2**-100, limit / size, 0)).round()
    x = (whole * (size * (1 / limit))).flatten(-2)[..., : x.shape[-1]]
    return linear_in_parts(x, block_dequantised, weight, scales) + bias


@defines(quantised.WeightOnlyLinear)
def _weight_only_linear(op: Any, x: Tensor, weight: Tensor, bias: Tensor, *rest: Tensor) -> Tensor:
    def dequantised(whole: Tensor, scales: Tensor, shifts: Tensor) -> Tensor:
        whole = whole.float().unflatten(1, (scales.shape[1], -1))
        scales, shifts = scales[..., None], shifts[..., None]
        found = whole * scales + shifts if shifts.is_floating_point() else (whole - shifts) * scales
        return found.flatten(1).to(torch_dtype(op.rounding)).float()

    return linear_in_parts(x, dequantised, weight, *rest) + bias


@defines(quantised.BlockQuantisedGather)
def _block_quantised_gather(op: Any, table: Tensor, indices: Tensor, scales: Tensor) -> Tensor:
    gather = ops.Gather(op.axes, op.wraps)
    return block_dequantised(*(evaluate(gather, [part, indices])[0] for part in (table, scales)))


@defines(Delegated)
def _delegated(op: Any, *inputs: Tensor) -> tuple[Tensor, ...]:
    if all(0 in x.shape for x in op.types):  # the runtime skips it too
        return tuple(torch.empty(x.shape, dtype=torch_dtype(x.dtype)) for x in op.types)
    run = loaded(op.delegate, op.payload, torch.get_num_threads())
    arrays = run([to_array(x.contiguous()) for x in inputs])
    return tuple(to_tensor(x.copy(), kind.dtype) for x, kind in zip(arrays, op.types, strict=True))


@defines(FFT)
def _fft(op: FFT, x: Tensor, second: Tensor | None = None) -> Tensor:
    if not x.numel():  # which MKL refuses
        return x.new_empty(tuple(map(upper, op.result_shape(TensorType(DType.float32, x.shape)))))
    norm = ("backward", "ortho", "forward")[2 - op.norm if op.inverse else op.norm]
    if op.kind == "r2c":
        windowed = x if second is None else x * second.reshape(-1, *[1] * (x.ndim - op.axis - 1))
        z: Tensor = torch.fft.rfft(windowed, op.length, op.axis, norm)
    else:
        assert second is not None
        inverse = torch.fft.irfft if op.kind == "c2r" else torch.fft.ifft
        transform = inverse if op.inverse else torch.fft.fft
        z = transform(torch.complex(x, second), op.length, op.axis, norm)
    if op.spectrum == "complex":
        return torch.view_as_real(z.resolve_conj()) if op.gives_pairs else z
    return z.abs() if op.spectrum == "magnitude" else z.abs().square()
