"""Sets up conv.h and depthwise.h for layers on integers, or in half precision."""

from dataclasses import replace

import numpy as np

from castiron._backends.cpu.kernels import depthwise, direct, numbers
from castiron._backends.cpu.kernels.common import (
    Axis,
    Geometry,
    as_rows,
    destination,
    epilogue,
    geometry_of,
    panels,
)
from castiron._backends.cpu.kernels.numbers import Numbers
from castiron._backends.cpu.kernels.tiles import Tile
from castiron._backends.cpu.targets import Target
from castiron._ir.graph import Node, Value, constant
from castiron._ir.quantised import LowPrecisionConv, LowPrecisionLinear, fits_16_bits, is_depthwise
from castiron._ir.sizes import Shape, Size, round_up, unflatten, upper
from castiron._lower import loops
from castiron._lower.loops import Expr
from castiron._lower.memory import (
    Memory,
    Order,
    Space,
    View,
    inverse,
    row_major,
    temporary,
    with_innermost,
)
from castiron._lower.plan import Epilogue
from castiron._lower.scheduler import Finish, Scheduler
from castiron._support.dtypes import DType


def launch(
    s: Scheduler, op: LowPrecisionConv | LowPrecisionLinear, node: Node, finish: Finish
) -> View:
    x, weight = node.inputs[:2]
    assert weight.data is not None
    axis, groups = (1, op.groups) if isinstance(op, LowPrecisionConv) else (x.rank - 1, 1)
    order = with_innermost(row_major(x.rank), axis)
    view = _in_whole_words(s, x, order)
    if isinstance(op, LowPrecisionConv) and not op.is_pointwise:
        geometry = geometry_of(view, op.window)
    else:
        rows = as_rows(view, order) or as_rows(view := _copied(s, x, order), order)
        assert rows
        geometry = Geometry(Axis(rows.shape[0], rows.strides[0], rows.shape[0]))
    to = destination(finish, order)

    def finished(groups: int, outputs: int, zero_point: int) -> Epilogue:
        def place(group: Size, pixel: Size, channel: Size) -> Shape:
            position = unflatten(pixel, [to.shape[a] for a in order[:-1]])
            return tuple((*position, group * outputs + channel)[a] for a in inverse(order))

        scaled = _scaled(s, node, axis, zero_point, finish)
        return epilogue(s, scaled, to, (groups, geometry.pixels, outputs), place)

    outputs, channels = len(weight.data) // groups, weight.data.shape[1]
    if is_depthwise(op, weight):
        depthwise.add_step(s, view.memory, geometry, weight, finished(1, groups, 0), op.zero_point)
        return to

    kind = numbers_for(x.dtype, weight.data, s.target)
    whole = upper(round_up(channels, kind.per_word))
    p = direct.Product(view.memory, geometry, whole, 1, outputs, groups, whole, kind, op.zero_point)
    zero_point = op.zero_point - 128 * (kind is numbers.SIGNED_BYTE_DOTS)
    pack = packer(s, weight, groups, kind)
    name = f"{kind.name} {'matrix' if geometry.taps == 1 else 'direct'}"
    direct.add_step(s, p, pack, finished(groups, outputs, zero_point), name)
    return to


def numbers_for(dtype: DType, weight: np.ndarray, target: Target) -> Numbers:
    """The fastest kind that is exact for these weights."""
    if dtype == DType.float32:
        return numbers.HALF_WEIGHTS
    if dtype == DType.bfloat16:
        return numbers.BFLOATS if target.multiplies("bfloat16") else numbers.WIDENED_BFLOATS
    if dtype == DType.int16:
        return numbers.NIBBLES
    if target.multiplies("unsigned bytes"):
        return numbers.BYTE_DOTS
    if target.multiplies("signed bytes"):
        return numbers.SIGNED_BYTE_DOTS
    if weight.shape[1] % 8 == 0 and fits_16_bits(weight, words=2):
        return numbers.BYTES_IN_FOURS
    return numbers.BYTES_IN_PAIRS if fits_16_bits(weight, words=1) else numbers.WIDENED_BYTES


def _scaled(s: Scheduler, node: Node, axis: int, zero_point: int, finish: Finish) -> Finish:
    """The kernel sums x * weight, so the zero point's share comes off the bias."""
    weight, bias, scale = (value.data for value in node.inputs[1:])
    assert weight is not None and bias is not None and scale is not None
    if zero_point:
        totals = weight.reshape(len(weight), -1).sum(axis=1, dtype=np.float64)
        bias = (bias - zero_point * totals * scale).astype(np.float32)
    factor, offset = s.read(node.inputs[3]), s.read(constant(bias), (0,))

    def value(index: Shape, sums: Expr) -> Expr:
        channel = (index[axis],)
        return finish.value(index, loops.apply("mul_add", sums, factor(channel), offset(channel)))

    return replace(finish, value=value)


def _in_whole_words(s: Scheduler, x: Value, order: Order) -> View:
    """A pixel's last word may hold more than its channels: their weights are zero."""
    view, per_word = s.view(x), 4 // x.dtype.itemsize
    places = [view.memory.offset, *(view.strides[a] for a in order[:-1] if x.shape[a] != 1)]
    is_aligned = per_word == 1 or view.memory.buffer.space != Space.port
    is_aligned &= all(place % per_word == 0 for place in places)
    return view if is_aligned and view.is_contiguous_along(order[-1]) else _copied(s, x, order)


def _copied(s: Scheduler, x: Value, order: Order) -> View:
    shape, axis = list(x.shape), order[-1]
    shape[axis] = round_up(shape[axis], 4 // x.dtype.itemsize)
    copy = temporary(x.dtype, tuple(shape), order).slice(axis, 0, x.shape[axis])
    s.copy(s.view(x), copy)
    return copy


def packer(s: Scheduler, weight: Value, groups: int, kind: Numbers) -> direct.Packer:
    def entries() -> np.ndarray:
        """[group, output, *taps, word], each with the weights for one word of input."""
        assert weight.data is not None
        by_tap = np.moveaxis(weight.data.reshape(groups, -1, *weight.data.shape[1:]), 2, -1)
        spare = [(0, 0)] * (by_tap.ndim - 1) + [(0, -by_tap.shape[-1] % kind.per_word)]
        whole = np.ascontiguousarray(np.pad(by_tap, spare))
        if kind is numbers.NIBBLES:
            whole = np.ascontiguousarray(whole[..., 0::2] & 15 | whole[..., 1::2] << 4)
        return whole.view(f"i{kind.weight_bytes}")

    def pack(tile: Tile) -> direct.Panels:
        def packed() -> np.ndarray:
            return panels(entries(), tile.width).view(weight.dtype.numpy)

        buffer = s.weights((weight, groups, "words"), packed, weight.dtype)
        assert buffer.data is not None
        width = buffer.data.shape[-1] * weight.dtype.itemsize // kind.weight_bytes
        words = buffer.bytes // 4 // groups
        pitches = words, words // buffer.data.shape[1], width * kind.weight_bytes // 4
        return direct.Panels(Memory(buffer), *pitches, True, width)

    return pack
