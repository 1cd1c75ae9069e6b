"""Linear layers, 1x1 convolutions and batched matrix products."""

from collections.abc import Sequence

from castiron._backends.cpu.kernels import direct
from castiron._backends.cpu.kernels.common import Axis, Geometry, as_rows, destination, epilogue
from castiron._backends.cpu.kernels.parts import Part, in_parts
from castiron._ir.graph import Value
from castiron._ir.sizes import Shape, Size, product, unflatten, upper
from castiron._lower.layout import FEW_CHANNELS
from castiron._lower.memory import View, inverse, row_major, with_innermost
from castiron._lower.scheduler import Finish, Scheduler


def linear(s: Scheduler, x: Value, axis: int, weight: Value, finish: Finish) -> View:
    """Multiply `x` along `axis` by `weight`, which is [outputs, inputs] and perhaps some ones."""
    home, outputs = finish.home, weight.shape[0]
    view = s.view(x)
    # Where only the result is planar, the smaller of it and the input is rearranged.
    spares_a_copy = not view.is_contiguous_along(axis) or 2 * upper(outputs) >= upper(x.shape[axis])
    if (
        spares_a_copy
        and not home.is_contiguous_along(axis)
        and _is_planar(home, axis, s.target.lanes)
    ):
        return _transposed(s, x, axis, weight, finish)
    order = with_innermost(view.order, axis)
    rows = as_rows(view, order)
    if not rows or not (rows.is_contiguous_along(1) or upper(rows.shape[1]) <= FEW_CHANNELS):
        rows = as_rows(s.copy_of(x, order), order)
    assert rows

    def place(_: Size, pixel: Size, channel: Size) -> Shape:
        index = (*unflatten(pixel, [x.shape[a] for a in order[:-1]]), channel)
        return tuple(index[a] for a in inverse(order))

    def launch_part(part: Part, finish: Finish) -> View:
        if weight.data is not None:
            pack = direct.constant_panels(s, weight, lambda data: data[None], 1, part)
        else:
            pack = direct.run_time_panels(s, _weight_matrix(s, weight).permute((0, 2, 1)))
        some, to = rows.slice(1, part.first, part.count), destination(finish, order)
        finished = epilogue(s, finish, to, (1, rows.shape[0], outputs), place)
        direct.add_step(s, _product(some, outputs), pack, finished, "matrix", part.share)
        return to

    return in_parts(s, weight, finish, order, launch_part)


def batched(s: Scheduler, left: Value, right: Value, finish: Finish) -> View:
    order, batch = row_major(left.rank), left.shape[:-2]
    rows = _matrix(s.view(left), len(batch))
    if not rows or not rows.is_contiguous_along(2):
        rows = _matrix(s.copy_of(left, order), len(batch))
    assert rows
    to, outputs = destination(finish, order), right.shape[-1]
    finished = epilogue(
        s, finish, to, (*rows.shape[:2], outputs), lambda g, m, n: (*unflatten(g, batch), m, n)
    )
    pack = direct.run_time_panels(s, s.view(right), groups=len(batch))
    direct.add_step(s, _product(rows, outputs), pack, finished, "matrix")
    return to


def _is_planar(home: View, axis: int, lanes: int) -> bool:
    """Whether the axes after `axis` form one contiguous run, long enough for vectors."""
    planes = home.reshape((*home.shape[: axis + 1], product(home.shape[axis + 1 :])))
    return planes is not None and planes.strides[-1] == 1 and upper(planes.shape[-1]) >= 2 * lanes


def _transposed(s: Scheduler, x: Value, axis: int, weight: Value, finish: Finish) -> View:
    """Put vectors along the pixels, with the weights as rows. Only the input is rearranged."""
    batch, space = x.shape[:axis], x.shape[axis + 1 :]
    flat = (*x.shape[: axis + 1], product(space))
    columns = s.view(x).reshape(flat) or s.copy_of(x, row_major(x.rank)).reshape(flat)
    assert columns
    rows = _weight_matrix(s, weight)
    rows = rows.expand((product(batch), *rows.shape[1:]))

    def place(image: Size, channel: Size, pixel: Size) -> Shape:
        return (*unflatten(image, batch), channel, *unflatten(pixel, space))

    finished = epilogue(s, finish, finish.home, (*rows.shape[:2], flat[-1]), place)
    pack = direct.run_time_panels(s, columns, groups=axis)
    direct.add_step(s, _product(rows, flat[-1]), pack, finished, "transposed matrix")
    return finish.home


def _weight_matrix(s: Scheduler, weight: Value) -> View:
    matrix = s.view(weight).reshape((1, *weight.shape[:2]))
    assert matrix
    return matrix


def _matrix(view: View, group_axes: int) -> View | None:
    """As [group, row, depth], if strides allow."""
    parts: Sequence[Shape] = (view.shape[:group_axes], view.shape[group_axes:-1], view.shape[-1:])
    return view.reshape(tuple(map(product, parts)))


def _product(rows: View, outputs: Size) -> direct.Product:
    """`rows` is [row, depth], or [group, row, depth]."""
    groups, count, depth = (1, *rows.shape)[-3:]
    group_pitch, pitch, depth_pitch = (0, *rows.strides)[-3:]
    geometry = Geometry(Axis(count, pitch, count))
    return direct.Product(rows.memory, geometry, depth, depth_pitch, outputs, groups, group_pitch)
