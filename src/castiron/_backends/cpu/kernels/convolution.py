"""Chooses a convolution's algorithm."""

from dataclasses import replace

from castiron._backends.cpu.kernels import depthwise, direct, winograd
from castiron._backends.cpu.kernels.common import CpuScheduler, Geometry, fuse
from castiron._backends.cpu.kernels.split_k import KSlice, accumulate, split_k
from castiron._backends.cpu.kernels.split_taps import TapRun, split_taps
from castiron._backends.cpu.kernels.tiles import typical
from castiron._backends.cpu.kernels.winograd_precision import is_magnified
from castiron._backends.cpu.targets import Options
from castiron._ir import ops
from castiron._ir.graph import Node, Value
from castiron._ir.sizes import product, upper
from castiron._lower.layout import channels_last
from castiron._lower.memory import View, temporary
from castiron._lower.requests import Convolution, Epilogue

_FEW_WEIGHTS, _MANY_ROWS = 1 << 15, 256


def launch(s: CpuScheduler, request: Convolution, epilogue: Epilogue) -> View:
    op, x, weight = request.op, request.x, request.weight
    by_channel = depthwise.suits(op, weight, s.target.lanes)
    view, order = s.view(x), channels_last(x.rank)
    if not view.is_contiguous_along(1) and (by_channel or upper(x.shape[1]) > s.few_channels):
        view = s.copy_of(x, order)
    if by_channel:
        geometry = Geometry.of(view, op.window)
        return depthwise.add_step(s, view.memory, geometry, weight, fuse(s, epilogue, order))

    may_round = not (s.options.strict_math or is_magnified(s.graph, request.result))
    pixels = Geometry.of(view, op.window).pixels
    runs = split_taps(op, weight, pixels) if may_round else [TapRun(op, weight)]

    def launch_run(run: TapRun, epilogue: Epilogue) -> View:
        p = _problem(view, run.op, run.weight)
        if not (may_round and (scheme := winograd.choose(p, run.weight, s.options))):
            return _launch_direct(s, view, run, epilogue)
        if p.channel_pitch != 1:
            p = _problem(s.copy_of(x, order), run.op, run.weight)
        wide = winograd.widened(p, s.target.lanes)
        fused = fuse(s, epilogue, order, groups=wide.groups)
        return winograd.add_step(s, wide, run.weight, scheme, fused, run.share)

    return accumulate(runs, epilogue, order, launch_run)


def _launch_direct(s: CpuScheduler, x: View, run: TapRun, epilogue: Epilogue) -> View:
    op, weight, order = run.op, run.weight, channels_last(len(x.shape))
    whole = _problem(x, op, weight)

    def launch_slice(part: KSlice, epilogue: Epilogue) -> View:
        some = replace(whole, x=x.slice(1, part.first, part.count).memory, channels=part.count)
        pack, fused = _packer(s, op, weight, part), fuse(s, epilogue, order, groups=op.groups)
        return direct.add_step(s, some, pack, fused, "direct", run.share * part.share)

    return split_k(s, weight, epilogue, order, launch_slice)


def is_faster_in_float32(layer: Node, precision: str, options: Options, speed: float = 1) -> bool:
    """Than in `precision`, whose products are `speed` times as fast.

    Winograd is both less work and more precise. And a few halves would spare little memory, but
    would keep the layer from the kernels for planes, and from line buffers. Only floats have a
    kernel for narrow groups.
    """
    op, (x, weight, *_) = layer.op, layer.inputs
    if 0 in layer.output.shape + weight.shape:
        return False
    rows = typical(product(layer.output.shape)) // upper(weight.shape[0])
    if precision == "float16" and upper(product(weight.shape)) < _FEW_WEIGHTS and rows > _MANY_ROWS:
        return True
    if not isinstance(op, ops.Conv):
        return False
    if weight.shape[1] != 1 and depthwise.suits(op, weight, options.target.lanes):
        return True
    is_3x3 = op.window.kernel[-2:] == (3, 3) and set(op.window.stride) == {1}
    if precision == "bfloat16" and not is_3x3:
        return False
    view = temporary(x.dtype, x.shape, channels_last(x.rank))
    return all(
        winograd.choose(_problem(view, run.op, run.weight), run.weight, options, speed)
        for run in split_taps(op, weight, Geometry.of(view, op.window).pixels)
    )


def _problem(x: View, op: ops.Conv, weight: Value) -> direct.GemmProblem:
    pitch = x.strides[1] if x.shape[1] != 1 else 1
    inputs, outputs = weight.shape[1], weight.shape[0] // op.groups
    geometry = Geometry.of(x, op.window)
    return direct.GemmProblem(x.memory, geometry, inputs, pitch, outputs, op.groups, inputs * pitch)


def _packer(s: CpuScheduler, op: ops.Conv, weight: Value, part: KSlice) -> direct.Packer:
    if weight.data is not None:
        return direct.constant_panels(s, weight, part, op.groups)
    split = s.view(weight).reshape((op.groups, weight.shape[0] // op.groups, *weight.shape[1:]))
    assert split
    return direct.run_time_panels(s, split.permute((0, *range(3, weight.rank + 1), 2, 1)))
