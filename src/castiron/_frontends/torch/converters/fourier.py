"""`torch.fft`, `stft` and `istft`."""

import functools
from collections.abc import Sequence
from typing import Any

import castiron._frontends.torch.spectral  # noqa: F401 - it defines castiron::istft
from castiron._frontends.torch.converters.complex_numbers import (
    Complex,
    converts_complex,
    join,
    operand,
    promoted,
    split,
)
from castiron._frontends.torch.converters.registry import Context, axis_of
from castiron._ir import ops
from castiron._ir.fft import FFT
from castiron._ir.graph import Value
from castiron._ir.sizes import Size, maximum, minimum, product, upper
from castiron._reference.tensors import Unsupported

Signal = Complex | Value


def _each_part(x: Signal, function: Any) -> Any:
    return x.map(function) if isinstance(x, Complex) else function(x)


def _pad(
    c: Context, x: Value, axis: int, before: Size, after: Size, mode: Any = "constant"
) -> Value:
    if upper(before) <= 0 and upper(after) <= 0:
        return x
    sides = (ops.with_axis((0,) * x.rank, axis, cells) for cells in (before, after))
    return c.add(ops.Pad(*sides, mode), x)


def _resized(c: Context, x: Signal, axis: int, length: Size) -> Any:
    """Cut, or padded with zeros."""

    def resize(part: Value) -> Value:
        padded = _pad(c, part, axis, 0, maximum(length - part.shape[axis], 0))
        return c.slice(padded, axis, 0, length)

    return _each_part(x, resize)


def _complex_fft(c: Context, z: Complex, axes: Sequence[int], inverse: bool, norm: int) -> Complex:
    for axis in reversed(axes):
        z = split(c, c.add(FFT("c2c", axis, z.shape[axis], inverse, norm), z.real, z.imag))
    return z


def _real_fft(
    c: Context, x: Value, axes: Sequence[int], norm: int, onesided: bool = True
) -> Complex:
    *others, last = axes
    half = split(c, c.add(FFT("r2c", last, x.shape[last], False, norm), x))
    half = _complex_fft(c, half, others, False, norm)
    if onesided:
        return half

    def mirrored(part: Value) -> Value:
        """Bin k is the conjugate of bin -k, along every axis."""
        missing = x.shape[last] - part.shape[last]
        part = c.slice(part, last, missing, missing, -1)
        for axis in others:
            rest = part.shape[axis] - 1
            part = c.concat([c.slice(part, axis, 0, 1), c.slice(part, axis, rest, rest, -1)], axis)
        return part

    rest = half.map(mirrored).conj()
    return Complex(
        c, c.concat([half.real, rest.real], last), c.concat([half.imag, rest.imag], last)
    )


def _fft(c: Context, x: Signal, axes: Sequence[int], inverse: bool, norm: int) -> Complex:
    if isinstance(x, Complex) or not axes:
        return _complex_fft(c, promoted(c, x), axes, inverse, norm)
    z = _real_fft(c, x, axes, norm, onesided=False)
    return z.conj() if inverse else z


def _inverse_real_fft(
    c: Context, z: Complex, axes: Sequence[int], length: Size, norm: int
) -> Value:
    *others, last = axes
    z = _complex_fft(c, _resized(c, z, last, length // 2 + 1), others, True, norm)
    return c.add(FFT("c2r", last, length, True, norm), z.real, z.imag)


def _axes(x: Signal, dims: Sequence[int]) -> list[int]:
    return [axis_of(x.real if isinstance(x, Complex) else x, dim) for dim in dims]


def transform(name: str, c: Context, x: Any, sizes: Any, dims: Any, mode: str | None) -> Signal:
    """Any function of torch.fft, by the name of its 1-D form."""
    if not isinstance(dims, list | tuple | None):
        sizes, dims = None if sizes is None else [sizes], [dims]
    x, inverse = operand(c, x, c.dtype), name.startswith("i")
    axes = _axes(x, range(-len(x.shape if sizes is None else sizes), 0) if dims is None else dims)
    norm = 1 if mode == "ortho" else 2 * (inverse != (mode == "forward"))
    gives_real = name in ("irfft", "hfft")
    for axis, size in zip(axes[:-1] if gives_real else axes, sizes or (), strict=False):
        x = x if size == -1 else _resized(c, x, axis, size)
    if gives_real:
        z = promoted(c, x)
        return _inverse_real_fft(
            c, z if inverse else z.conj(), axes, c.result.shape[axes[-1]], norm
        )
    if name in ("fft", "ifft"):
        return _fft(c, x, axes, inverse, norm)
    z = _real_fft(c, x, axes, norm)
    return z.conj() if inverse else z


for _name in ("fft", "ifft", "rfft", "irfft", "hfft", "ihfft"):
    converts_complex(f"fft_{_name} fft_{_name}2 fft_{_name}n", whole=True)(
        functools.partial(transform, _name)
    )

converts_complex("_fft_c2c", whole=True)(
    lambda c, z, dims, norm, forward: _complex_fft(c, z, _axes(z, dims), not forward, norm)
)
converts_complex("_fft_r2c", whole=True)(
    lambda c, x, dims, norm, onesided: _real_fft(c, x, _axes(x, dims), norm, onesided)
)
converts_complex("_fft_c2r", whole=True)(
    lambda c, z, dims, norm, length: _inverse_real_fft(c, z, _axes(z, dims), length, norm)
)


def _window(c: Context, window: Any, length: Size | None, points: Size) -> Any:
    """In the middle of a frame. By default it is rectangular."""
    if window is None:
        window = c.expand(c.scalar(1, c.dtype), (points if length is None else length,))
    spare = points - window.shape[0]
    return _each_part(
        operand(c, window, c.dtype), lambda w: _pad(c, w, 0, spare // 2, spare - spare // 2)
    )


def _multiply(c: Context, left: Signal, right: Signal) -> Any:
    if isinstance(left, Complex):
        return left * right
    return right * left if isinstance(right, Complex) else c.apply("mul", left, right)


@converts_complex("stft.center", whole=True)
def stft(
    c: Context, x: Signal, points: Size, hop: Any, length: Any, window: Any, *rest: Any
) -> Any:
    center, mode, normalized, onesided, _, *aligns = rest
    hop, window = points // 4 if hop is None else hop, _window(c, window, length, points)
    margin = points // 2 if center else (points - (length or points)) // 2 * any(aligns)
    count = c.result.shape[x.rank]

    def frames(part: Value) -> Value:
        padded = _pad(c, c.with_rank(part, 2), 1, margin, margin, mode if center else "constant")
        batch, samples = padded.shape
        view = ops.AsStrided(0, (batch, points, count), (samples, 1, hop))
        return c.add(view, c.reshape(padded, (batch * samples,)))

    upright = _each_part(window, lambda part: c.reshape(part, (points, 1)))
    windowed = _multiply(c, _each_part(operand(c, x, c.dtype), frames), upright)
    if isinstance(windowed, Complex) or onesided is False:
        z = _fft(c, windowed, [1], False, int(normalized))
    else:
        z = _real_fft(c, windowed, [1], int(normalized))
    z = z.map(lambda part: c.reshape(part, part.shape[2 - x.rank :]))
    return join(z) if len(c.result.shape) > z.rank else z


converts_complex("stft", whole=True)(lambda c, *args: stft(c, *args[:5], False, None, *args[5:]))


def _overlap_add(c: Context, frames: Value, window: Value, hop: int) -> Value:
    """Of windowed frames [batch, count, points]. Each hop of the result is a sum of one hop from
    each of a few frames, which lie along a diagonal."""
    batch, count, points = frames.shape
    overlap = -(-upper(points) // hop)
    width = overlap * hop
    frames, window = _resized(c, frames, 2, width), _resized(c, window, 0, width)
    silence = c.expand(c.scalar(0, frames.dtype), (batch, overlap - 1, width))
    padded = c.concat([silence, frames, silence], 1)
    shape = (batch, count + overlap - 1, overlap, hop)
    view = ops.AsStrided(width - hop, shape, (padded.shape[1] * width, width, width - hop, 1))
    pieces = c.add(view, c.reshape(padded, (product(padded.shape),)))
    weights = c.slice(c.reshape(window, (overlap, hop)), 0, overlap - 1, overlap, -1)
    sums = c.add(ops.Reduce("sum", (2,)), c.apply("mul", pieces, weights))
    return c.reshape(sums, (batch, shape[1] * hop))


@converts_complex("istft castiron::istft", whole=True)
def istft(
    c: Context, z: Complex, points: Size, hop: Any, length: Any, window: Any, *rest: Any
) -> Any:
    center, normalized, _, _, gives_complex = rest
    hop, window = points // 4 if hop is None else hop, _window(c, window, length, points)
    if not isinstance(hop, int) or isinstance(window, Complex):
        raise Unsupported("it needs a hop length that is fixed, and a real window")
    z, norm = z.map(lambda part: c.transpose(c.with_rank(part, 3), 1, 2)), 1 if normalized else 2
    frames = (
        _fft(c, z, [2], True, norm) if gives_complex else _inverse_real_fft(c, z, [2], points, norm)
    )
    count, start = z.shape[1], points // 2 if center else 0
    kept = minimum(c.result.shape[-1], points + hop * (count - 1) - start)
    envelope = _overlap_add(c, c.expand(window, (1, count, points)), window, hop)

    def signal(part: Value) -> Value:
        sums = (c.slice(x, 1, start, kept) for x in (_overlap_add(c, part, window, hop), envelope))
        return c.reshape(_resized(c, c.apply("div", *sums), 1, c.result.shape[-1]), c.result.shape)

    return _each_part(frames, signal)
