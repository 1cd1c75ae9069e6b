"""Linear layers, 1x1 convolutions and batched GEMMs."""

from castiron._backends.cpu.kernels import direct
from castiron._backends.cpu.kernels.common import (
    CpuScheduler,
    Geometry,
    as_matrices,
    flattened,
    fuse,
)
from castiron._backends.cpu.kernels.split_k import KSlice, split_k
from castiron._ir.graph import Value
from castiron._ir.sizes import Size, product, upper
from castiron._lower.memory import View, row_major, with_innermost
from castiron._lower.requests import BatchedGemm, Epilogue, Gemm


def linear(s: CpuScheduler, request: Gemm, epilogue: Epilogue) -> View:
    x, axis, weight = request.x, request.axis, request.weight
    view, outputs = s.view(x), weight.shape[0]
    # Where only the result is planar, the smaller of it and the input is rearranged.
    spares_a_copy = not view.is_contiguous_along(axis) or 2 * upper(outputs) >= upper(x.shape[axis])
    if spares_a_copy and is_planar(epilogue.destination, axis, s.target.lanes):
        return _transposed(s, x, axis, weight, epilogue)
    order = with_innermost(view.order, axis)
    rows = as_matrices(s, x, order, few=s.few_channels)

    def launch(part: KSlice, epilogue: Epilogue) -> View:
        if weight.data is not None:
            pack = direct.constant_panels(s, weight, part)
        else:
            pack = direct.run_time_panels(s, _weight_matrix(s, weight).permute((0, 2, 1)))
        some = _problem(rows.slice(2, part.first, part.count), outputs)
        return direct.add_step(s, some, pack, fuse(s, epilogue, order), "gemm", part.share)

    return split_k(s, weight, epilogue, order, launch)


def batched(s: CpuScheduler, request: BatchedGemm, epilogue: Epilogue) -> View:
    order, batch = row_major(request.left.rank), request.left.rank - 2
    problem = _problem(as_matrices(s, request.left, order, batch), request.right.shape[-1])
    fused = fuse(s, epilogue, order, (batch, -1))
    pack = direct.run_time_panels(s, s.view(request.right), batch)
    return direct.add_step(s, problem, pack, fused, "gemm")


def is_planar(view: View, axis: int, lanes: int) -> bool:
    """Whether the axes after `axis` form one contiguous run, long enough for vectors."""
    planes = None if view.is_contiguous_along(axis) else flattened(view, *range(1, axis + 2))
    return planes is not None and planes.strides[-1] == 1 and upper(planes.shape[-1]) >= 2 * lanes


def _transposed(s: CpuScheduler, x: Value, axis: int, weight: Value, epilogue: Epilogue) -> View:
    """Put vectors along the pixels, with the weights as rows. Only the input is rearranged."""
    order, cuts = row_major(x.rank), range(1, axis + 2)
    columns = flattened(s.view(x), *cuts) or flattened(s.copy_of(x, order), *cuts)
    assert columns
    rows = _weight_matrix(s, weight)
    problem = _problem(rows.expand((product(x.shape[:axis]), *rows.shape[1:])), columns.shape[-1])
    fused = fuse(s, epilogue, order, (axis, axis + 1))
    pack = direct.run_time_panels(s, columns, axis)
    return direct.add_step(s, problem, pack, fused, "transposed gemm")


def _weight_matrix(s: CpuScheduler, weight: Value) -> View:
    matrix = s.view(weight).reshape((1, *weight.shape[:2]))
    assert matrix
    return matrix


def _problem(rows: View, outputs: Size) -> direct.GemmProblem:
    """`rows` is [group, row, depth]."""
    (groups, count, depth), (apart, pitch, depth_pitch) = rows.shape, rows.strides
    geometry = Geometry.of_rows(count, pitch)
    return direct.GemmProblem(rows.memory, geometry, depth, depth_pitch, outputs, groups, apart)
