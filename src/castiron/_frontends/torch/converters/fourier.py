"""`torch.fft`. A transform along several axes is one along each in turn."""

import functools
from collections.abc import Sequence
from typing import Any

from castiron._frontends.torch.converters.complex_numbers import (
    Complex,
    converts_complex,
    operand,
    promoted,
    split,
)
from castiron._frontends.torch.converters.registry import Context, axis_of
from castiron._ir import ops
from castiron._ir.fft import FFT
from castiron._ir.graph import Value
from castiron._ir.sizes import Size, maximum, upper

Signal = Complex | Value


def each_part(x: Signal, function: Any) -> Any:
    return x.map(function) if isinstance(x, Complex) else function(x)


def pad_axis(
    c: Context, x: Value, axis: int, before: Size, after: Size, mode: Any = "constant"
) -> Value:
    if upper(before) <= 0 and upper(after) <= 0:
        return x
    first, last = (ops.with_axis((0,) * x.rank, axis, cells) for cells in (before, after))
    return c.add(ops.Pad(first, last, mode), x)


def resized(c: Context, x: Signal, axis: int, length: Size) -> Any:
    """Cut, or padded with zeros."""

    def resize(part: Value) -> Value:
        padded = pad_axis(c, part, axis, 0, maximum(length - part.shape[axis], 0))
        return c.slice(padded, axis, 0, length)

    return each_part(x, resize)


def _complex_fft(c: Context, z: Complex, axes: Sequence[int], inverse: bool, norm: int) -> Complex:
    for axis in reversed(axes):
        z = split(c, c.add(FFT("c2c", axis, z.shape[axis], inverse, norm), z.real, z.imag))
    return z


def real_fft(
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
    real, imag = c.concat([half.real, rest.real], last), c.concat([half.imag, rest.imag], last)
    return Complex(c, real, imag)


def full_fft(c: Context, x: Signal, axes: Sequence[int], inverse: bool, norm: int) -> Complex:
    if isinstance(x, Complex) or not axes:
        return _complex_fft(c, promoted(c, x), axes, inverse, norm)
    z = real_fft(c, x, axes, norm, onesided=False)
    return z.conj() if inverse else z


def inverse_real_fft(c: Context, z: Complex, axes: Sequence[int], length: Size, norm: int) -> Value:
    *others, last = axes
    z = _complex_fft(c, resized(c, z, last, length // 2 + 1), others, True, norm)
    return c.add(FFT("c2r", last, length, True, norm), z.real, z.imag)


def _axes(x: Signal, dims: Sequence[int]) -> list[int]:
    return [axis_of(x.real if isinstance(x, Complex) else x, dim) for dim in dims]


def transform(name: str, c: Context, x: Any, sizes: Any, dims: Any, mode: str | None) -> Signal:
    """Any function of torch.fft, by the name of its 1-D form."""
    if not isinstance(dims, list | tuple | None):
        sizes, dims = None if sizes is None else [sizes], [dims]
    x, inverse = operand(c, x, c.dtype), name.startswith("i")
    axes = _axes(x, range(-len(x.shape if sizes is None else sizes), 0) if dims is None else dims)
    # The power of sqrt(n) to divide by. `mode` names the direction that divides by n.
    norm = 1 if mode == "ortho" else 2 * (inverse != (mode == "forward"))
    gives_real = name in ("irfft", "hfft")
    for axis, size in zip(axes[:-1] if gives_real else axes, sizes or (), strict=False):
        x = x if size == -1 else resized(c, x, axis, size)
    if gives_real:
        z = promoted(c, x) if inverse else promoted(c, x).conj()
        return inverse_real_fft(c, z, axes, c.result.shape[axes[-1]], norm)
    if name in ("fft", "ifft"):
        return full_fft(c, x, axes, inverse, norm)
    z = real_fft(c, x, axes, norm)
    return z.conj() if inverse else z


for _name in ("fft", "ifft", "rfft", "irfft", "hfft", "ihfft"):
    _in_any_rank = f"fft_{_name} fft_{_name}2 fft_{_name}n"
    converts_complex(_in_any_rank, whole=True)(functools.partial(transform, _name))

converts_complex("_fft_c2c", whole=True)(
    lambda c, z, dims, norm, forward: _complex_fft(c, z, _axes(z, dims), not forward, norm)
)
converts_complex("_fft_r2c", whole=True)(
    lambda c, x, dims, norm, onesided: real_fft(c, x, _axes(x, dims), norm, onesided)
)
converts_complex("_fft_c2r", whole=True)(
    lambda c, z, dims, norm, length: inverse_real_fft(c, z, _axes(z, dims), length, norm)
)
