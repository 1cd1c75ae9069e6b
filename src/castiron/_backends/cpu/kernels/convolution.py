"""Chooses a convolution's algorithm."""

from dataclasses import replace

import numpy as np

from castiron._backends.cpu.kernels import depthwise, direct, matrix, winograd
from castiron._backends.cpu.kernels.common import destination, epilogue, geometry_of
from castiron._backends.cpu.kernels.parts import Part, in_parts
from castiron._ir import ops
from castiron._ir.graph import Node, Value
from castiron._ir.quantised import has_few_lines, is_depthwise
from castiron._ir.sizes import Shape, Size, product, unflatten, upper
from castiron._lower.layout import FEW_CHANNELS, channels_last
from castiron._lower.memory import View
from castiron._lower.plan import Epilogue
from castiron._lower.scheduler import Finish, Scheduler


def launch(s: Scheduler, op: ops.Conv, node: Node, finish: Finish) -> View:
    x, weight = node.inputs[:2]
    if op.is_pointwise:
        return matrix.linear(s, x, 1, weight, finish)

    by_channel = is_depthwise(op, weight) and has_few_lines(weight) and weight.data is not None
    view, order = s.view(x), channels_last(x.rank)
    if not view.is_contiguous_along(1) and (by_channel or upper(x.shape[1]) > FEW_CHANNELS):
        view = s.copy_of(x, order)
    whole = _product(view, op, weight)

    if by_channel:
        to, finished = _ending(s, finish, 1)
        depthwise.add_step(s, view.memory, whole.geometry, weight, finished)
        return to

    if scheme := winograd.choose(s, whole, node):
        if whole.channel_pitch != 1:
            whole = _product(s.copy_of(x, order), op, weight)
        wide = winograd.widened(whole, s.target.lanes)
        to, finished = _ending(s, finish, wide.groups)
        winograd.add_step(s, wide, weight, scheme, finished)
        return to

    def launch_part(part: Part, finish: Finish) -> View:
        first = view.slice(1, part.first, part.count).memory
        some, pack = replace(whole, x=first, channels=part.count), _packer(s, op, weight, part)
        to, finished = _ending(s, finish, op.groups)
        direct.add_step(s, some, pack, finished, "direct", part.share)
        return to

    return in_parts(s, weight, finish, order, launch_part)


def _product(x: View, op: ops.Conv, weight: Value) -> direct.Product:
    pitch = x.strides[1] if x.shape[1] != 1 else 1
    inputs, outputs = weight.shape[1], weight.shape[0] // op.groups
    geometry = geometry_of(x, op.window)
    return direct.Product(x.memory, geometry, inputs, pitch, outputs, op.groups, inputs * pitch)


def _ending(s: Scheduler, finish: Finish, groups: Size) -> tuple[View, Epilogue]:
    """Where the result goes, and the epilogue that takes it there."""
    batch, channels, *space = finish.home.shape
    to, outputs = destination(finish, channels_last(len(space) + 2)), channels // groups

    def place(group: Size, pixel: Size, channel: Size) -> Shape:
        image, *position = unflatten(pixel, (batch, *space))
        return (image, group * outputs + channel, *position)

    return to, epilogue(s, finish, to, (groups, product((batch, *space)), outputs), place)


def _packer(s: Scheduler, op: ops.Conv, weight: Value, part: Part) -> direct.Packer:
    def by_tap(data: np.ndarray) -> np.ndarray:
        return np.moveaxis(data.reshape(op.groups, -1, *data.shape[1:]), 2, -1)

    if weight.data is not None:
        return direct.constant_panels(s, weight, by_tap, op.groups, part)
    split = s.view(weight).reshape((op.groups, weight.shape[0] // op.groups, *weight.shape[1:]))
    assert split
    by_row = split.permute((0, *range(3, weight.rank + 1), 2, 1))
    return direct.run_time_panels(s, by_row, depth=weight.rank - 1)
