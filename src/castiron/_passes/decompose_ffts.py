"""Writes FFTs as shorter ones (Cooley and Tukey), or as matrix products where no kernel serves."""

import functools
import math
from collections.abc import Callable

import numpy as np

from castiron._ir import ops
from castiron._ir.builder import Builder
from castiron._ir.dynamic import map_nested
from castiron._ir.fft import FFT, join_pairs, split_pairs
from castiron._ir.graph import Graph, Node, Value, constant
from castiron._ir.rewrite import Rewriter, rewrite
from castiron._ir.sizes import Size, product, upper
from castiron._reference.interpreter import fold_constants
from castiron._support.dtypes import DType

Parts = tuple[Value, Value]  # real and imaginary
Transform = Callable[[Parts], Parts]  # forward, along the last axis, and not normalised

_LARGEST_MATRIX = 128
# The kernel's vectors run across transforms, and it holds a vector of each point in the cache.
_FEW_TRANSFORMS, _LONGEST_ALONE, _LONGEST = 4, 1 << 10, 1 << 17
_LEAST_FACTOR = 8


def decompose_ffts(graph: Graph) -> Graph:
    """Those that suit the kernel badly, being long, or not at all, being float64."""

    def rule(b: Rewriter, node: Node) -> Value | None:
        if not isinstance(op := node.op, FFT):
            return None
        if node.output.dtype != DType.float32:
            return by_complex_transform(b, op, node.inputs, functools.partial(_by_matmuls, b))
        count = upper(product(n for a, n in enumerate(node.inputs[0].shape) if a != op.axis))
        longest = _LONGEST_ALONE * count**2 if count <= _FEW_TRANSFORMS else _LONGEST
        if upper(op.length) <= longest or _even_factor(op.length) < _LEAST_FACTOR:
            return None
        split = functools.partial(_in_two_steps, b, functools.partial(_by_kernel, b))
        return by_complex_transform(b, op, node.inputs, split)

    return _rewritten(graph, rule)


def ffts_as_matmuls(graph: Graph) -> Graph:
    """All of them, in nested graphs too."""

    def rule(b: Rewriter, node: Node) -> Value | None:
        if not isinstance(node.op, FFT):
            return None
        return by_complex_transform(b, node.op, node.inputs, functools.partial(_by_matmuls, b))

    return _rewritten(map_nested(graph, ffts_as_matmuls), rule)


def _rewritten(graph: Graph, rule: Callable[[Rewriter, Node], Value | None]) -> Graph:
    has_ffts = any(isinstance(node.op, FFT) for node in graph.nodes)
    return fold_constants(rewrite(graph, rule)) if has_ffts else graph


def by_complex_transform(
    b: Builder, op: FFT, inputs: tuple[Value, ...], transform: Transform
) -> Value:
    last, bins = inputs[0].rank - 1, op.length // 2 + 1
    real = b.transpose(inputs[0], op.axis, last)
    if op.kind == "r2c":
        real = b.combine("mul", [real, *inputs[1:]])
        imag = b.expand(b.scalar(0, real.dtype), real.shape)
    else:
        imag = b.transpose(inputs[1], op.axis, last)
    if op.kind == "c2r":
        missing = op.length - bins
        imag = _real_at_the_ends(b, imag, op.length)
        more, less = (b.slice(x, last, missing, missing, -1) for x in (real, imag))
        real, imag = b.concat([real, more], last), b.concat([imag, b.apply("neg", less)], last)
    # With its parts swapped before and after, a forward transform is an inverse one.
    real, imag = transform((imag, real))[::-1] if op.inverse else transform((real, imag))
    if op.kind == "r2c":
        real, imag = (b.slice(x, last, 0, bins) for x in (real, imag))
        imag = _real_at_the_ends(b, imag, op.length)
    if op.norm:
        length = b.scalar(op.length, real.dtype)
        scale = b.apply("rsqrt" if op.norm == 1 else "reciprocal", length)
        real, imag = (b.apply("mul", x, scale) for x in (real, imag))
    real, imag = (b.transpose(x, op.axis, last) for x in (real, imag))
    if op.spectrum == "complex":
        return join_pairs(b, real, imag) if op.gives_pairs else real
    power = b.combine("add", (b.apply("mul", x, x) for x in (real, imag)))
    return power if op.spectrum == "power" else b.apply("sqrt", power)


def _real_at_the_ends(b: Builder, imag: Value, length: Size) -> Value:
    """A real signal's first bin has no imaginary part, nor has bin `length / 2`."""
    twice = b.add(ops.Arange(0, imag.shape[-1], 2))
    is_real = b.apply("bitwise_or", b.apply("eq", twice, 0), b.apply("eq", twice, length))
    return b.apply("where", is_real, 0, imag)


def _even_factor(length: Size) -> int:
    """The largest that is no more than the square root, or 1 if the length is dynamic."""
    if not isinstance(length, int):
        return 1
    return next(n for n in range(math.isqrt(length), 0, -1) if length % n == 0)


def _multiply(
    b: Builder, x: Parts, y: Parts, function: Callable[..., Value] | None = None
) -> Parts:
    times = function or functools.partial(b.apply, "mul")
    real = b.apply("sub", times(x[0], y[0]), times(x[1], y[1]))
    return real, b.apply("add", times(x[0], y[1]), times(x[1], y[0]))


def _roots(rows: int, columns: int, length: int, dtype: DType) -> Parts:
    """exp(-2 pi i row column / length). Rounding makes those on the axes exact."""
    turns = np.outer(np.arange(rows), np.arange(columns)) % length / length
    roots = np.exp(-2j * np.pi * turns)
    roots = np.where(4 * turns % 1 == 0, roots.round(), roots)
    return constant(roots.real.astype(dtype.numpy)), constant(roots.imag.astype(dtype.numpy))


def _each(function: Callable[[Value], Value], x: Parts) -> Parts:
    return function(x[0]), function(x[1])


def _by_kernel(b: Builder, x: Parts) -> Parts:
    return split_pairs(b, b.add(FFT("c2c", x[0].rank - 1, x[0].shape[-1], False), *x))


def _by_matmuls(b: Builder, x: Parts) -> Parts:
    length = x[0].shape[-1]
    if isinstance(length, int) and length <= _LARGEST_MATRIX:
        matrix = _roots(length, length, length, x[0].dtype)
        return _multiply(b, x, matrix, functools.partial(b.add, ops.Linear()))
    shorter = functools.partial(_by_matmuls, b)
    return (_in_two_steps if _even_factor(length) > 1 else _by_convolution)(b, shorter, x)


def _in_two_steps(b: Builder, transform: Transform, x: Parts) -> Parts:
    """As a matrix, the signal is transformed along its columns, twiddled, and along its rows."""
    *batch, length = shape = x[0].shape
    rows = _even_factor(length)
    columns = upper(length) // rows

    def turned(x: Parts) -> Parts:
        return _each(lambda part: b.transpose(part, -1, -2), x)

    x = turned(transform(turned(_each(lambda part: b.reshape(part, (*batch, rows, columns)), x))))
    x = transform(_multiply(b, x, _roots(rows, columns, rows * columns, x[0].dtype)))
    return _each(lambda part: b.reshape(part, shape), turned(x))


def _by_convolution(b: Builder, transform: Transform, x: Parts) -> Parts:
    """Bluestein's algorithm, at the power of two that serves the length's upper bound."""
    length, dtype = x[0].shape[-1], x[0].dtype
    padded = 1 << (2 * upper(length) - 1).bit_length()
    places = b.add(ops.Arange(0, length, 1))
    squares = b.cast(
        b.apply("remainder", b.apply("mul", places, places), 2 * length), DType.float64
    )
    angles = b.apply("mul", b.apply("div", squares, length), -math.pi)
    chirp = b.cast(b.apply("cos", angles), dtype), b.cast(b.apply("sin", angles), dtype)

    def with_zeros(part: Value, count: Size) -> Value:
        none = (0,) * part.rank
        return b.add(ops.Pad(none, (*none[1:], count), "constant"), part)

    def wrapped(part: Value) -> Value:
        mirrored = b.slice(part, 0, length - 1, length - 1, -1)
        whole = b.concat([with_zeros(part, padded - 2 * length + 1), mirrored], 0)
        return b.apply("div", whole, padded)

    response = transform(_each(wrapped, (chirp[0], b.apply("neg", chirp[1]))))
    x = transform(_each(lambda part: with_zeros(part, padded - length), _multiply(b, x, chirp)))
    x = transform(_multiply(b, x, response)[::-1])[::-1]
    return _multiply(b, _each(lambda part: b.slice(part, part.rank - 1, 0, length), x), chirp)
