"""Reductions, softmax and normalisation."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from castiron._frontends.torch.converters.indexing import pick, put
from castiron._frontends.torch.converters.pointwise import TRAINING, power
from castiron._frontends.torch.converters.registry import Context, axis_of, converts
from castiron._ir import ops
from castiron._ir.graph import Value, constant
from castiron._ir.sizes import Shape, product
from castiron._reference.tensors import Unsupported
from castiron._support.dtypes import DType

Dims = Sequence[int] | int | None


def axes_of(x: Value, dims: Dims) -> tuple[int, ...]:
    """No dims means all of them."""
    if not x.rank or dims is None or dims == []:
        return tuple(range(x.rank))
    return tuple(sorted(axis_of(x, dim) for dim in ([dims] if isinstance(dims, int) else dims)))


def reduced(c: Context, kind: Any, x: Value, axes: tuple[int, ...]) -> Value:
    return c.add(ops.Reduce(kind, axes), x) if axes else x


def reduce(kind: str, c: Context, x: Value, dims: Dims = None, *_: Any, **__: Any) -> Value:
    x = c.cast(c.cast(x, c.result.dtype), c.dtype)
    return c.reshape(reduced(c, kind, x, axes_of(x, dims)), c.result.shape)


def arg_reduce(kind: str, c: Context, x: Value, dim: int | None, *_: Any) -> Value:
    if dim is None or not x.rank:
        x, dim = c.reshape(x, (product(x.shape),)), 0
    return c.reshape(reduced(c, kind, x, (axis_of(x, dim),)), c.result.shape)


def any_or_all(kind: str, c: Context, x: Value, dims: Dims = None, *_: Any) -> Value:
    axes = () if dims == [] else axes_of(x, dims)
    return c.reshape(reduced(c, kind, c.cast(x, DType.bool), axes), c.result.shape)


for _kind, _names in {
    "sum": "sum sum.dim_IntList",
    "mean": "mean mean.dim",
    "prod": "prod prod.dim_int",
    "amax": "amax max",
    "amin": "amin min",
}.items():
    converts(_names)(functools.partial(reduce, _kind))
converts("argmax")(functools.partial(arg_reduce, "argmax"))
converts("argmin")(functools.partial(arg_reduce, "argmin"))
converts("any any.dim any.dims")(functools.partial(any_or_all, "amax"))
converts("all all.dim all.dims")(functools.partial(any_or_all, "amin"))
converts("_is_any_true")(lambda c, x: any_or_all("amax", c, x))
converts("_is_all_true")(lambda c, x: any_or_all("amin", c, x))
converts("max.dim")(
    lambda c, x, dim, _: (reduce("amax", c, x, dim), arg_reduce("argmax", c, x, dim))
)
converts("min.dim")(
    lambda c, x, dim, _: (reduce("amin", c, x, dim), arg_reduce("argmin", c, x, dim))
)


def variance(kind: Any, c: Context, x: Value, dims: Dims, correction: Any, keepdim: bool) -> Value:
    if not isinstance(correction, int | float | None):
        raise Unsupported("the correction must not be dynamic")
    x = c.with_rank(x, 1)
    op = ops.Variance(kind, axes_of(x, dims), 1 if correction is None else correction)
    return c.reshape(c.add(op, x), c.result.shape)


def variance_and_mean(kind: str, c: Context, x: Value, dims: Dims, **options: Any) -> list[Value]:
    mean = c.reshape(reduced(c, "mean", x, axes_of(x, dims)), c.result.shape)
    return [variance(kind, c, x, dims, **options), mean]


for _kind in ("var", "std"):
    converts(f"{_kind}.correction")(functools.partial(variance, _kind))
    converts(f"{_kind}_mean.correction")(functools.partial(variance_and_mean, _kind))


def softmax(log: bool, c: Context, x: Value, dim: int, *_: Any) -> Value:
    rows = c.with_rank(c.cast(c.cast(x, c.result.dtype), c.dtype), 1)
    return c.reshape(c.add(ops.Softmax(axis_of(x, dim), log), rows), x.shape)


converts("softmax.int _softmax")(functools.partial(softmax, False))
converts("log_softmax.int _log_softmax")(functools.partial(softmax, True))


def norm_of_rows(c: Context, x: Value, p: float) -> Value:
    size, axes = c.apply("abs", x), (x.rank - 1,)
    if p == math.inf:
        return reduced(c, "amax", size, axes) if x.shape[-1] else reduced(c, "sum", size, axes)
    if p == 0:
        return reduced(c, "sum", c.cast(c.apply("ne", size, 0), x.dtype), axes)
    return power(c, reduced(c, "sum", power(c, size, p), axes), 1 / p)


@converts("embedding_renorm")
def embedding_renorm(c: Context, table: Value, places: Value, limit: float, p: float) -> Value:
    rows = pick(c, table, 0, places)
    norms = norm_of_rows(c, rows, p)
    shrunk = c.apply("mul", rows, c.apply("div", limit, c.apply("add", norms, 1e-7)))
    return put(c, table, [places], c.apply("where", c.apply("gt", norms, limit), shrunk, rows))


@converts("_cdist_forward")
def cdist(c: Context, left: Value, right: Value, p: float, _: Any) -> Value:
    left = c.reshape(left, (*left.shape[:-1], 1, left.shape[-1]))
    right = c.reshape(right, (*right.shape[:-2], 1, *right.shape[-2:]))
    return c.reshape(norm_of_rows(c, c.apply("sub", left, right), p), c.result.shape)


@converts("_pdist_forward")
def pdist(c: Context, x: Value, p: float) -> Value:
    if not isinstance(count := x.shape[0], int):
        raise Unsupported("the number of rows must not be dynamic")
    left, right = (pick(c, x, 0, constant(rows)) for rows in np.triu_indices(count, 1))
    return c.reshape(norm_of_rows(c, c.apply("sub", left, right), p), c.result.shape)


def affine(c: Context, weight: Value | None, bias: Value | None, shape: Shape) -> list[Value]:
    return [
        c.expand(c.tensor(default if given is None else given, c.dtype), shape)
        for given, default in ((weight, 1), (bias, 0))
    ]


@converts("batch_norm")
def batch_norm(c: Context, x: Value, *args: Any) -> Value:
    weight, bias, mean, variance, training, _, epsilon = args[:7]
    if mean is None or variance is None:
        axes = (0, *range(2, x.rank))
        statistics = (ops.Reduce("mean", axes), ops.Variance("var", axes, 0))
        mean, variance = (c.reshape(c.add(op, x), x.shape[1:2]) for op in statistics)
    elif training:
        raise Unsupported(TRAINING)
    return c.add(ops.BatchNorm(epsilon), x, mean, variance, *affine(c, weight, bias, x.shape[1:2]))


@converts("_native_batch_norm_legit_no_training")
def frozen_batch_norm(c: Context, *args: Any) -> list[Value]:
    unused = c.expand(c.scalar(0, c.dtype), (0,))
    return [batch_norm(c, *args[:5], False, *args[5:]), unused, unused]


@converts("_native_batch_norm_legit_functional")
def learning_batch_norm(c: Context, *args: Any) -> None:
    raise Unsupported(TRAINING)


@converts("group_norm")
def group_norm(
    c: Context, x: Value, groups: int, weight: Any, bias: Any, epsilon: float, _: bool
) -> Value:
    return c.add(ops.GroupNorm(groups, epsilon), x, *affine(c, weight, bias, x.shape[1:2]))


@converts("instance_norm")
def instance_norm(c: Context, x: Value, *args: Any) -> Value:
    weight, bias, mean, _, uses_input, _, epsilon, _ = args
    if mean is not None:
        return batch_norm(c, x, *args)
    if not isinstance(channels := x.shape[1], int):
        raise Unsupported("the number of channels must not be dynamic")
    return group_norm(c, x, channels, weight, bias, epsilon, uses_input)


@converts("layer_norm")
def layer_norm(
    c: Context, x: Value, shape: Shape, weight: Any, bias: Any, epsilon: float, _: bool
) -> Value:
    return c.add(ops.LayerNorm(epsilon), x, *affine(c, weight, bias, x.shape[-len(shape) :]))


@converts("_weight_norm")
def weight_norm(c: Context, direction: Value, length: Value, dim: int) -> Value:
    """PyTorch's decomposition takes a vector's norm as a whole, and its kernel by element."""
    axes = tuple(x for x in range(direction.rank) if dim == -1 or x != dim % direction.rank)
    squares = reduced(c, "sum", c.apply("mul", direction, direction), axes)
    return c.apply("mul", direction, c.apply("div", length, c.apply("sqrt", squares)))
