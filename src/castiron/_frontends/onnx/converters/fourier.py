"""Fourier transforms. ONNX has a last axis of 2 for a complex number, and of 1 for a real one."""

import numpy as np

from castiron._frontends.onnx.context import Context
from castiron._frontends.onnx.converters.registry import axes_of, converts
from castiron._frontends.onnx.files import dtype_of
from castiron._ir import ops
from castiron._ir.fft import FFT, split_pairs
from castiron._ir.graph import Value, constant
from castiron._ir.sizes import Size, upper
from castiron._reference.tensors import Unsupported

_ONE_OVER_LENGTH = 2  # as `FFT.norm`


def _parts(c: Context, x: Value) -> list[Value]:
    if x.shape[-1] not in (1, 2):
        raise Unsupported(f"the last axis of its input must be 1 or 2, and it is {x.type}")
    return list(split_pairs(c, x)) if x.shape[-1] == 2 else [c.reshape(x, x.shape[:-1])]


def _with_length(c: Context, x: Value, axis: int, length: Size) -> Value:
    """Cut, or padded with zeros."""
    x = c.slice(x, axis, 0, c.least(x.shape[axis], length))
    if x.shape[axis] == length:
        return x
    zeros = (0,) * x.rank
    return c.add(ops.Pad(zeros, ops.with_axis(zeros, axis, length - x.shape[axis]), "constant"), x)


def _transform(
    c: Context, parts: list[Value], axis: int, length: Size, inverse: bool, onesided: int
) -> Value:
    count = length // 2 + 1 if inverse and onesided else length
    parts = [_with_length(c, part, axis, count) for part in parts]
    if len(parts) == 1 and onesided and not inverse:
        return c.add(FFT("r2c", axis, length, False), *parts)
    real, imag = (*parts, c.expand(c.scalar(0, parts[0].dtype), parts[0].shape))[:2]
    if inverse and onesided:
        y = c.add(FFT("c2r", axis, length, True, _ONE_OVER_LENGTH), real, imag)
        return c.reshape(y, (*y.shape, 1))
    y = c.add(FFT("c2c", axis, length, inverse, _ONE_OVER_LENGTH * inverse), real, imag)
    return c.slice(y, axis, 0, length // 2 + 1) if onesided else y


@converts("DFT")
def dft(
    c: Context,
    x: Value,
    length: Value | None = None,
    axis: Value | int = -2,
    *,
    inverse: int,
    onesided: int,
) -> Value:
    (chosen,) = axes_of(c, x.rank, axis if isinstance(axis, Value) else [axis])
    size = 2 * (x.shape[chosen] - 1) if inverse and onesided else x.shape[chosen]
    points = c.size(length) if length else size
    return _transform(c, _parts(c, x), chosen, points, bool(inverse), onesided)


@converts("STFT")
def stft(
    c: Context,
    signal: Value,
    step: Value,
    window: Value | None = None,
    length: Value | None = None,
    *,
    onesided: int,
) -> Value:
    parts, (hop,) = _parts(c, signal) if signal.rank == 3 else [signal], c.numbers(step, "step")
    batch, samples = parts[0].shape
    points = (
        window.shape[0] if window else c.size(length, upper(samples) + 1) if length else samples
    )
    if hop < 1:
        raise Unsupported("its frame_step must be positive")
    frames = ops.AsStrided(0, (batch, (samples - points) // hop + 1, points), (samples, hop, 1))
    parts = [c.add(frames, c.reshape(part, (batch * samples,))) for part in parts]
    parts = [c.apply("mul", part, window) if window else part for part in parts]
    return _transform(c, parts, 2, points, False, onesided)


@converts("MelWeightMatrix")
def mel_weight_matrix(c: Context, *operands: Value, output_datatype: int) -> Value:
    """Triangles whose corners are evenly spaced in mels, and rounded down to whole bins."""
    bands, length, rate, *edges = (c.numbers(x, "inputs")[0] for x in operands)
    low, high = np.log1p(np.array(edges) / 700)
    hertz = 700 * np.expm1(np.linspace(low, high, bands + 2, endpoint=False))
    corners, bins = (length + 1) * hertz // rate, np.arange(length // 2 + 1)[:, None]
    left, peak, right = corners[:-2], corners[1:-1], corners[2:]
    width = np.where(bins < peak, peak - left, right - peak)
    weights = np.maximum(1 - np.abs(bins - peak) / np.maximum(width, 1), 0)
    return c.cast(constant(weights), dtype_of(output_datatype))
