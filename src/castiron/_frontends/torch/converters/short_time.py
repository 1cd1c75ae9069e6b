"""`stft` and `istft`. Frames are strided views, both of a signal and to add them up."""

from typing import Any

import castiron._frontends.torch.spectral  # noqa: F401 - it defines castiron::istft
from castiron._frontends.torch.converters.complex_numbers import (
    Complex,
    converts_complex,
    join,
    operand,
)
from castiron._frontends.torch.converters.fourier import (
    Signal,
    each_part,
    full_fft,
    inverse_real_fft,
    pad_axis,
    real_fft,
    resized,
)
from castiron._frontends.torch.converters.registry import Context
from castiron._ir import ops
from castiron._ir.graph import Value
from castiron._ir.sizes import Size, minimum, product, upper
from castiron._reference.tensors import Unsupported

_LEAST_ENVELOPE = 1e-11  # as in PyTorch


def _window(c: Context, window: Any, length: Size | None, points: Size) -> Any:
    """In the middle of a frame. By default it is rectangular."""
    if window is None:
        window = c.expand(c.scalar(1, c.dtype), (points if length is None else length,))
    spare = points - window.shape[0]
    window, before = operand(c, window, c.dtype), spare // 2
    return each_part(window, lambda part: pad_axis(c, part, 0, before, spare - before))


def _multiply(c: Context, left: Signal, right: Signal) -> Any:
    if isinstance(left, Complex):
        return left * right
    return right * left if isinstance(right, Complex) else c.apply("mul", left, right)


@converts_complex("stft.center", whole=True)
def stft(
    c: Context, x: Signal, points: Size, hop: Any, length: Any, window: Any, *rest: Any
) -> Any:
    center, mode, normalized, onesided, _, aligns = rest
    hop, window = points // 4 if hop is None else hop, _window(c, window, length, points)
    margin = points // 2 if center else (points - (length or points)) // 2 * bool(aligns)
    count = c.result.shape[x.rank]

    def frames(part: Value) -> Value:
        padded = pad_axis(c, c.with_rank(part, 2), 1, margin, margin, mode)
        batch, samples = padded.shape
        view = ops.AsStrided(0, (batch, points, count), (samples, 1, hop))
        return c.add(view, c.reshape(padded, (batch * samples,)))

    upright = each_part(window, lambda part: c.reshape(part, (points, 1)))
    windowed = _multiply(c, each_part(operand(c, x, c.dtype), frames), upright)
    if isinstance(windowed, Complex) or onesided is False:
        z = full_fft(c, windowed, [1], False, int(normalized))
    else:
        z = real_fft(c, windowed, [1], int(normalized))
    z = z.map(lambda part: c.reshape(part, part.shape[2 - x.rank :]))
    return join(z) if len(c.result.shape) > z.rank else z


@converts_complex("stft", whole=True)
def uncentred_stft(c: Context, *args: Any) -> Any:
    return stft(c, *args[:5], False, "constant", *args[5:])


def _overlap_add(c: Context, frames: Value, window: Value, hop: int) -> Value:
    """Of windowed frames [batch, count, points]. Each hop of the result is a sum of one hop from
    each of a few frames, which lie along a diagonal."""
    batch, count, points = frames.shape
    overlap = -(-upper(points) // hop)
    width = overlap * hop
    frames, window = resized(c, frames, 2, width), resized(c, window, 0, width)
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
    z = z.map(lambda part: c.transpose(c.with_rank(part, 3), 1, 2))
    norm = 1 if normalized else 2
    if gives_complex:
        frames: Signal = full_fft(c, z, [2], True, norm)
    else:
        frames = inverse_real_fft(c, z, [2], points, norm)
    count, start = z.shape[1], points // 2 if center else 0
    kept = minimum(c.result.shape[-1], points + hop * (count - 1) - start)
    # The sum of the squared windows, which is what overlapping has multiplied each sample by.
    envelope = _overlap_add(c, c.expand(window, (1, count, points)), window, hop)
    envelope = c.slice(envelope, 1, start, kept)
    is_bare = c.apply("lt", envelope, _LEAST_ENVELOPE)
    c.fail_if_any(is_bare, "istft needs windows that overlap to more than zero at each sample")

    def signal(part: Value) -> Value:
        samples = c.apply(
            "div", c.slice(_overlap_add(c, part, window, hop), 1, start, kept), envelope
        )
        return c.reshape(resized(c, samples, 1, c.result.shape[-1]), c.result.shape)

    return each_part(frames, signal)
