"""Chooses a convolution's algorithm."""

import numpy as np

from castiron._graph import ops
from castiron._graph.graph import Node, Value
from castiron._graph.quantised import has_few_lines, is_depthwise
from castiron._graph.sizes import Shape, Size, unflatten, upper
from castiron._schedule.kernels import depthwise, direct, matrix, winograd
from castiron._schedule.kernels.common import destination, epilogue, geometry_of
from castiron._schedule.layout import FEW_CHANNELS, channels_last
from castiron._schedule.memory import View
from castiron._schedule.plan import Epilogue
from castiron._schedule.scheduler import Finish, Scheduler


def launch(s: Scheduler, op: ops.Conv, node: Node, finish: Finish) -> View:
    x, weight = node.inputs[:2]
    w, groups, order = op.window, op.groups, channels_last(x.rank)
    if op.is_pointwise:
        return matrix.linear(s, x, 1, weight, finish)

    batch, channels, *space = node.output.shape
    outputs = channels // groups
    by_channel = is_depthwise(op, weight) and has_few_lines(weight) and weight.data is not None
    view = s.view(x)
    if not view.is_contiguous_along(1) and (by_channel or upper(x.shape[1]) > FEW_CHANNELS):
        view = s.copy_of(x, order)
    geometry, to = geometry_of(view, w), destination(finish, order)

    def finished(groups: Size, outputs: Size) -> Epilogue:
        def place(group: Size, pixel: Size, channel: Size) -> Shape:
            image, *position = unflatten(pixel, (batch, *space))
            return (image, group * outputs + channel, *position)

        return epilogue(s, finish, to, (groups, geometry.pixels, outputs), place)

    if by_channel:
        depthwise.add_step(s, view.memory, geometry, weight, finished(1, channels))
        return to

    product = _product(view, op, weight)
    if scheme := winograd.choose(s, product, weight):
        if product.channel_pitch != 1:
            product = _product(s.copy_of(x, order), op, weight)
        wide = winograd.widened(product, s.target.lanes)
        winograd.add_step(s, wide, weight, scheme, finished(wide.groups, wide.outputs))
        return to

    if weight.data is not None:

        def by_tap(data: np.ndarray) -> np.ndarray:
            return np.moveaxis(data.reshape(groups, -1, *data.shape[1:]), 2, -1)

        pack = direct.constant_panels(s, weight, by_tap, groups)
    else:
        split = s.view(weight).reshape((groups, outputs, *weight.shape[1:]))
        assert split
        by_row = split.permute((0, *range(3, weight.rank + 1), 2, 1))
        pack = direct.run_time_panels(s, by_row, depth=weight.rank - 1)
    direct.add_step(s, product, pack, finished(groups, outputs), "direct")
    return to


def _product(x: View, op: ops.Conv, weight: Value) -> direct.Product:
    pitch = x.strides[1] if x.shape[1] != 1 else 1
    inputs, outputs = weight.shape[1], weight.shape[0] // op.groups
    geometry = geometry_of(x, op.window)
    return direct.Product(x.memory, geometry, inputs, pitch, outputs, op.groups, inputs * pitch)
