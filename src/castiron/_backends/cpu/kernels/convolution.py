"""Chooses a convolution's algorithm."""

from dataclasses import replace

from castiron._backends.cpu.kernels import depthwise, direct, winograd
from castiron._backends.cpu.kernels.common import CpuScheduler, Geometry, fuse
from castiron._backends.cpu.kernels.split_k import KSlice, accumulate, split_k
from castiron._backends.cpu.kernels.split_taps import TapRun, split_taps, take_taps
from castiron._backends.cpu.kernels.tiles import typical
from castiron._backends.cpu.kernels.winograd_precision import is_magnified
from castiron._backends.cpu.kernels.winograd_schemes import Scheme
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
    whole = _problem(view, op, weight)
    if by_channel:
        return depthwise.add_step(s, view.memory, whole.geometry, weight, fuse(s, epilogue, order))

    schemes = _winograd_schemes(view, op, weight, s.options)
    if schemes and not is_magnified(s.graph, request.result):
        if whole.channel_pitch != 1:
            view = s.copy_of(x, order)

        def launch_run(run: TapRun, epilogue: Epilogue) -> View:
            wide = winograd.widened(_problem(view, run.op, weight), s.target.lanes)
            fused = fuse(s, epilogue, order, groups=wide.groups)
            return winograd.add_step(s, wide, weight, schemes[run], fused, run.taps)

        return accumulate(list(schemes), epilogue, order, launch_run)

    def launch_slice(part: KSlice, epilogue: Epilogue) -> View:
        some = replace(whole, x=view.slice(1, part.first, part.count).memory, channels=part.count)
        pack, fused = _packer(s, op, weight, part), fuse(s, epilogue, order, groups=op.groups)
        return direct.add_step(s, some, pack, fused, "direct", part.share)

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
    return bool(_winograd_schemes(view, op, weight, options, speed))


def _winograd_schemes(
    x: View, op: ops.Conv, weight: Value, options: Options, rival: float = 1
) -> dict[TapRun, Scheme]:
    """One for each step. A filter is cut only if all of its runs beat direct convolution."""
    for runs in (split_taps(op, weight, Geometry.of(x, op.window).pixels), [TapRun(op)]):
        schemes = {}
        for run in runs:
            p, own = _problem(x, run.op, weight), take_taps(weight, run.taps)
            if scheme := winograd.choose(p, own, options, rival):
                schemes[run] = scheme
        if runs and len(schemes) == len(runs):
            return schemes
    return {}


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
