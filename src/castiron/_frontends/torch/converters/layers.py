"""Convolution, pooling and matrix products."""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from castiron._frontends.torch.converters.attention import attention
from castiron._frontends.torch.converters.registry import Context, converts
from castiron._ir import ops
from castiron._ir.graph import Op, Value
from castiron._ir.sizes import Shape, maximum
from castiron._reference.tensors import Unsupported


def each_axis(numbers: Any, rank: int) -> tuple[int, ...]:
    numbers = (numbers,) if isinstance(numbers, int) else tuple(numbers)
    if not all(isinstance(number, int) for number in numbers):
        raise Unsupported("a window's size, stride and padding must not be dynamic")
    return tuple(numbers * rank if len(numbers) == 1 else numbers)


def window(rank: int, kernel: Any, stride: Any, padding: Any, dilation: Any = 1) -> ops.Window:
    kernel, stride, dilation, padding = (
        each_axis(numbers, rank) for numbers in (kernel, stride or kernel, dilation, padding)
    )
    return ops.Window(kernel, stride, dilation, padding, padding)


def over_space(c: Context, op: Op, rank: int, x: Value, *others: Value | None) -> Value:
    """Apply `op` to an image with `rank` spatial axes, which may lack its batch axis."""
    y = c.add(op, c.with_rank(x, rank + 2), *filter(None, others))
    return c.reshape(y, y.shape[y.rank - x.rank :])


@converts("conv1d conv2d conv3d conv1d.padding conv2d.padding conv3d.padding")
def conv(c: Context, x: Value, weight: Value, bias: Value | None, *options: Any) -> Value:
    stride, padding, dilation, groups = options
    rank = weight.rank - 2
    w = window(rank, weight.shape[2:], stride, 0 if isinstance(padding, str) else padding, dilation)
    if padding == "same":
        missing = [w.span(axis) - 1 for axis in range(rank)]
        before, after = zip(*((cells // 2, cells - cells // 2) for cells in missing), strict=True)
        w = replace(w, before=before, after=after)
    return over_space(c, ops.Conv(w, groups), rank, x, weight, bias)


@converts("conv_transpose1d conv_transpose2d.input conv_transpose3d.input")
def conv_transpose(c: Context, x: Value, weight: Value, bias: Value | None, *options: Any) -> Value:
    stride, padding, extra, groups, dilation = options
    rank = weight.rank - 2
    w = window(rank, weight.shape[2:], stride, padding, dilation)
    after = tuple(crop - more for crop, more in zip(w.after, each_axis(extra, rank), strict=True))
    return over_space(c, ops.ConvTranspose(replace(w, after=after), groups), rank, x, weight, bias)


@converts("convolution _convolution")
def convolution(c: Context, x: Value, weight: Value, bias: Value | None, *options: Any) -> Value:
    stride, padding, dilation, transposed, extra, groups = options[:6]
    if transposed:
        return conv_transpose(c, x, weight, bias, stride, padding, extra, groups, dilation)
    return conv(c, x, weight, bias, stride, padding, dilation, groups)


def reaching(w: ops.Window, space: Shape, positions: Shape) -> ops.Window:
    """Pad far enough for the windows that `ceil_mode` lets hang over the end."""
    needed = (
        (count - 1) * w.stride[axis] + w.span(axis) - w.before[axis] - space[axis]
        for axis, count in enumerate(positions)
    )
    return replace(w, after=tuple(map(maximum, w.after, needed)))


def max_pool(
    rank: int, c: Context, x: Value, *options: Any, pool: type[ops.Pool] = ops.MaxPool
) -> Value:
    *shape, ceil_mode = options
    w = window(rank, *shape)
    w = reaching(w, x.shape[-rank:], c.result.shape[-rank:]) if ceil_mode else w
    return over_space(c, pool(w), rank, x)


def max_pool_with_indices(rank: int, c: Context, *args: Any) -> list[Value]:
    return [max_pool(rank, c, *args, pool=pool) for pool in (ops.MaxPool, ops.ArgmaxPool)]


def avg_pool(rank: int, c: Context, x: Value, *options: Any) -> Value:
    kernel, stride, padding, ceil_mode, counts_padding, divisor = (*options, None)[:6]
    w = window(rank, kernel, stride, padding)
    counted = w.before if counts_padding else (0,) * rank
    w = reaching(w, x.shape[-rank:], c.result.shape[-rank:]) if ceil_mode else w
    return over_space(c, ops.AvgPool(w, counted, divisor), rank, x)


def adaptive_avg_pool(c: Context, x: Value, space: Sequence[Any]) -> Value:
    rank = len(space)
    if all(size == 1 for size in space):
        return c.add(ops.Reduce("mean", tuple(range(x.rank - rank, x.rank))), x)
    return over_space(c, ops.AdaptiveAvgPool(c.result.shape[-rank:]), rank, x)


def adaptive_max_pool(c: Context, x: Value, space: Sequence[Any]) -> list[Value]:
    pools = (ops.AdaptiveMaxPool, ops.AdaptiveArgmaxPool)
    return [over_space(c, pool(c.result.shape[-len(space) :]), len(space), x) for pool in pools]


for _rank in (1, 2, 3):
    converts(f"max_pool{_rank}d")(functools.partial(max_pool, _rank))
    converts(f"max_pool{_rank}d_with_indices")(functools.partial(max_pool_with_indices, _rank))
    converts(f"avg_pool{_rank}d")(functools.partial(avg_pool, _rank))
    converts(f"adaptive_avg_pool{_rank}d")(adaptive_avg_pool)
    converts(f"adaptive_max_pool{_rank}d")(adaptive_max_pool)
converts("_adaptive_avg_pool2d _adaptive_avg_pool3d")(adaptive_avg_pool)


@converts("linear")
def linear(c: Context, x: Value, weight: Value, bias: Value | None) -> Value:
    weight = c.with_rank(weight, 2)
    if bias is None or bias.shape == weight.shape[:1]:
        return c.reshape(c.add(ops.Linear(), x, weight, *filter(None, [bias])), c.result.shape)
    return c.apply("add", linear(c, x, weight, None), bias)


@converts("matmul mm bmm mv dot vdot")
def matmul(c: Context, left: Value, right: Value) -> Value:
    if right.rank <= 2:
        return linear(c, left, c.permute(right, reversed(range(right.rank))), None)
    left = c.with_rank(left, 2)
    batch = ops.broadcast(left.shape[:-2], right.shape[:-2])
    operands = (c.expand(operand, batch + operand.shape[-2:]) for operand in (left, right))
    return c.reshape(c.add(ops.Matmul(), *operands), c.result.shape)


@converts("addbmm")
def addbmm(c: Context, bias: Value, left: Value, right: Value, **scales: Any) -> Value:
    (rows, columns), depth = c.result.shape, left.shape[0] * left.shape[2]
    left = c.reshape(c.transpose(left, 0, 1), (rows, depth))
    return addmm(c, bias, left, c.reshape(right, (depth, columns)), **scales)


@converts("addmm baddbmm addmv")
def addmm(c: Context, bias: Value, left: Value, right: Value, beta: Any, alpha: Any) -> Value:
    if beta == alpha == 1 and right.rank == 2:
        return linear(c, left, c.transpose(right, 0, 1), bias)
    y = c.apply("mul", matmul(c, left, right), alpha)
    return y if beta == 0 else c.apply("add", y, c.apply("mul", bias, beta))


@converts("bilinear")
def bilinear(c: Context, left: Value, right: Value, weight: Value, bias: Value | None) -> Value:
    (outputs, rows, columns), batch = weight.shape, left.shape[:-1]
    half = c.add(ops.Linear(), right, c.reshape(weight, (outputs * rows, columns)))
    terms = c.apply(
        "mul", c.reshape(half, (*batch, outputs, rows)), c.reshape(left, (*batch, 1, rows))
    )
    y = c.reshape(c.add(ops.Reduce("sum", (left.rank,)), terms), c.result.shape)
    return c.apply("add", y, bias) if bias else y


@converts("_scaled_dot_product_flash_attention_for_cpu")
def flash_attention(c: Context, *args: Any, attn_mask: Value | None, scale: Any) -> Any:
    """PyTorch's decomposition returns the weights where the log-sum-exp should be."""
    q, k, v, dropout, causal = args
    return attention(c, q, k, v, attn_mask, dropout, causal, scale, enable_gqa=True), None
