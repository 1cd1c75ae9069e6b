"""Each kind of operator, in ONNX Runtime against PyTorch. Many share one export."""

import copy
import math
import os
from dataclasses import replace

import onnx
import pytest
import torch
import torch.nn.functional as F
from checking import Function, assert_same, eager
from frontends.operators.together import all_pairs, named
from random_programs import RandomProgram
from random_steps import MIXES
from stages import captured
from torch.export import Dim

import castiron
from castiron._driver.export_onnx import cleaned
from castiron._interop.onnx.model import to_model
from castiron._support.onnx_packages import onnx_runtime


def run(model, *args):
    session = onnx_runtime().InferenceSession(model)
    feed = {port.name: x.numpy() for port, x in zip(session.get_inputs(), args, strict=True)}
    return tuple(map(torch.from_numpy, session.run(None, feed)))


@pytest.fixture
def check_all(tmp_path):
    def check(functions, *args, calls=(), **options):
        model = Function(lambda *xs: {name: f(*xs) for name, f in functions.items()})
        path = tmp_path / "model.onnx"
        castiron.export(model, args, to="onnx", path=path, verify=False, **options)
        wrong = []
        for call in (args, *calls):
            for (name, want), got in zip(
                eager(model, *call).items(), run(path, *call), strict=True
            ):
                try:
                    assert_same(got, want)
                except AssertionError as failure:
                    wrong.append(f"{name} at {[list(x.shape) for x in call]}: {failure}")
        assert not wrong, "\n".join(wrong)
        return [node.op_type for node in onnx.load(path).graph.node]

    return check


def test_functions_of_floats(check_all):
    unary = """abs neg sqrt rsqrt reciprocal exp exp2 expm1 log log2 log10 log1p erf tanh sigmoid
        relu sin cos tan asin acos atan sinh cosh asinh acosh atanh floor ceil round trunc sign
        signbit isnan"""
    binary = (
        "add sub mul div maximum minimum atan2 hypot copysign fmod remainder floor_divide ne le"
    )
    functions = {
        **named(torch, unary),
        **named(torch, binary, 2),
        **named(F, "silu gelu hardswish hardsigmoid relu6 leaky_relu elu softplus mish"),
        "small log1p": lambda x, _: (x * 1e-7).log1p(),
        "small expm1": lambda x, _: (x * 1e-7).expm1(),
        "gelu_tanh": lambda x, _: F.gelu(x, approximate="tanh"),
        "clamp_min": lambda x, _: x.clamp(min=0.25),
        "clamp_max": lambda x, _: x.clamp(max=0.25),
    }
    values = [0.0, -0.0, 1.0, -1.0, 0.5, -0.5, 2.5, -3.0, 0.1, 7.25]
    check_all(functions, *all_pairs(values, torch.float32))


@pytest.mark.parametrize("dtype", [torch.int64, torch.int8, torch.uint8])
def test_functions_of_integers(check_all, dtype):
    binary = "add sub mul maximum fmod remainder floor_divide bitwise_and bitwise_xor eq gt"
    functions = {
        **named(torch, "abs neg relu bitwise_not sum amax argmin any"),
        **named(torch, binary, 2),
        "left": lambda x, y: x << (y & 7),
        "right": lambda x, y: x >> (y & 7),
        "trunc": lambda x, y: torch.div(x, y, rounding_mode="trunc"),
        "logic": lambda x, y: torch.where(x > 2, (x > y) | (y > 3), ~(x < 7) ^ (y == 1)),
        "cumsum": lambda x, _: x.cumsum(0),
        "sort": lambda x, _: x.sort(stable=True, descending=True).indices,
    }
    values = [1, 2, 7, 100, 127] + ([255] if dtype == torch.uint8 else [-1, -7, -100])
    check_all(functions, *all_pairs(values, dtype))


def test_indexing(check_all):
    def strided_write(x, *_):
        y = x.clone()
        y[:, 1::2] = x[:, :2] * 3
        return y

    functions = {
        "rows": lambda x, i, _: x[i],
        "columns": lambda x, _, j: x[:, j],
        "pairs": lambda x, i, j: x[i, j],
        "apart": lambda x, i, j: x[i, :, j],
        "gather": lambda x, *_: x.gather(2, x.argsort(2)[:, :2]),
        "put": lambda x, i, j: x.index_put((i, j), x[0, 0], accumulate=True),
        "put rows": lambda x, _, j: x.index_put((j,), x[1], accumulate=True),
        "scatter": lambda x, *_: x.scatter(1, x.argsort(1), x * 2),
        "amax": lambda x, *_: x.scatter_reduce(2, (x > 0).long(), -x, "amax"),
        "flip": lambda x, *_: x.flip(1, 2),
        "unfold": lambda x, *_: x.unfold(2, 3, 2),
        "strided write": strided_write,
        "top": lambda x, *_: x.topk(2, 1).values,
        **{
            mode: lambda x, *_, mode=mode: F.pad(x, (2, -1), mode)
            for mode in ("constant", "reflect", "replicate", "circular")
        },
    }
    rows, columns = torch.tensor([0, -1, 2]), torch.tensor([[1, 1, -2], [0, 2, 1]])
    check_all(functions, torch.randn(4, 5, 6), rows, columns)


def test_windows_at_dynamic_sizes(check_all):
    weight = torch.randn(4, 2, 3, 3)
    functions = {
        "conv": lambda x: F.conv2d(F.pad(x, (x.shape[3] % 2, 1)), weight, stride=2, groups=2),
        "transposed": lambda x: F.conv_transpose2d(x, weight, None, 2, 0, 1),
        "max": lambda x: F.max_pool2d(x, 3, 2, ceil_mode=True),
        "argmax": lambda x: F.max_pool2d(x, 3, 2, 1, return_indices=True)[1],
        "mean": lambda x: F.avg_pool2d(x, 3, 2, 1, count_include_pad=False),
        "hanging": lambda x: F.avg_pool2d(x, 3, 2, 1, ceil_mode=True),
        "divisor": lambda x: F.avg_pool2d(x, 2, divisor_override=3),
        "adaptive": lambda x: F.adaptive_avg_pool2d(x, (3, 5)),
        "adaptive max": lambda x: F.adaptive_max_pool2d(x, (4, 3)),
        "nearest": lambda x: F.interpolate(x, size=(2, 5)),
        "flat": lambda x: x.flatten(2).roll(3, 2) * x.shape[3],
    }
    sizes = (({0: Dim.DYNAMIC(max=4), 3: Dim.DYNAMIC(min=8, max=40)},),)
    calls = [(torch.randn(3, 4, 10, width),) for width in (14, 34)]
    check_all(functions, torch.randn(2, 4, 10, 12), calls=calls, dynamic_shapes=sizes)


def test_each_interpolation_is_one_resize(check_all):
    ways = [
        {"mode": "nearest", "scale_factor": 2},
        {"mode": "nearest-exact", "size": (15, 28)},
        {"mode": "bilinear", "scale_factor": 1.7},
        {"mode": "bilinear", "scale_factor": 0.7},
        {"mode": "bilinear", "scale_factor": 1.09},
        {"mode": "bilinear", "size": (1, 9)},
        {"mode": "bilinear", "scale_factor": 1.7, "align_corners": True},
        {"mode": "bilinear", "size": (4, 5), "antialias": True},
        {"mode": "bicubic", "scale_factor": 1.5},
        {"mode": "bicubic", "size": (7, 20), "align_corners": True},
        {"mode": "bicubic", "size": (4, 21), "antialias": True},
    ]
    functions = {str(way): lambda x, *_, way=way: F.interpolate(x, **way) for way in ways}
    functions["linear"] = lambda _, x, __: F.interpolate(x, size=11, mode="linear")
    functions["trilinear"] = lambda *xs: F.interpolate(xs[2], scale_factor=2, mode="trilinear")
    shapes = [(1, 2, 10, 14), (2, 3, 7), (1, 2, 3, 4, 5)]
    assert check_all(functions, *map(torch.randn, shapes)) == ["Resize"] * len(functions)


def test_nearest_gathers_where_a_resize_would_read_other_cells(check_all):
    functions = {"shrunk": lambda x: F.interpolate(x, size=2)}
    assert check_all(functions, torch.randn(1, 2, 14)) == ["Gather"]


def test_a_factor_that_keeps_or_doubles_a_size(check_all):
    ways = [
        {"scale_factor": 2.03},
        {"scale_factor": (1.1, 2.0), "mode": "bicubic"},
        {"scale_factor": 1.1, "mode": "bicubic"},
        {"scale_factor": (1.1, 2.0), "mode": "bicubic", "antialias": True},
    ]
    functions = {str(way): lambda x, way=way: F.interpolate(x, **way) for way in ways}
    check_all(functions, torch.randn(1, 2, 7, 9))


def test_an_image_of_bytes_is_resized(check_all):
    functions = {"bilinear": lambda x: F.interpolate(x, scale_factor=2, mode="bilinear")}
    check_all(functions, torch.randint(256, (1, 2, 5, 6), dtype=torch.uint8))


def test_norms_stay_whole(check_all):
    weight, bias = torch.randn(2, 6)
    functions = {
        "group": lambda x: F.group_norm(x, 2, weight, bias),
        "instance": lambda x: F.instance_norm(x, weight=weight, bias=bias),
        "layer": lambda x: F.layer_norm(x, (5, 7)),
        "batch": lambda x: F.batch_norm(x, bias, weight.abs(), weight, bias),
    }
    kinds = check_all(functions, torch.randn(2, 6, 5, 7) + 3)
    assert kinds == [f"{name.capitalize()}Normalization" for name in functions]


def test_attention(check_all):
    attend = F.scaled_dot_product_attention
    functions = {
        "plain": lambda q, _: attend(q, q * 2, q),
        "causal": lambda q, _: attend(q, q * 2, q, is_causal=True),
        "masked": lambda q, mask: attend(q, q * 2, q, mask),
        "grouped": lambda q, _: attend(q, q[:, :2], q[:, 2:], enable_gqa=True),
    }
    mask = torch.rand(5, 5) > 0.4
    mask[2] = False
    check_all(functions, torch.randn(2, 4, 5, 8), mask)


def test_sizes_and_work_that_depend_on_data(check_all):
    from torchvision.ops import batched_nms

    def kept(x):
        boxes = torch.cat([x[:, :2], x[:, :2] + 2 + x[:, 2:].abs()], 1)
        return batched_nms(boxes, x.sum(1), (x[:, 0] > 0).long(), 0.3)

    def doubled(x):
        start = (x.abs(),)
        return torch.while_loop(lambda y: y.sum() < 999, lambda y: (y * 2 + x.abs(),), start)[0]

    functions = {
        "mask": lambda x: x[x[:, 0] > 0].exp(),
        "nms": kept,
        "cond": lambda x: torch.cond(x.sum() > 0, lambda y: y[:3] + 1, lambda y: y * math.pi, (x,)),
        "loop": doubled,
    }
    x = torch.randn(20, 4)
    check_all(functions, x, calls=[(-x,), (-x.abs(),)])


@pytest.mark.parametrize("seed", range(int(os.environ.get("CASTIRON_TEST_PROGRAMS", "4"))))
@pytest.mark.parametrize("mix", ["views", "images", "everything"])
def test_random_program(mix, seed):
    drawn = RandomProgram((mix, seed), MIXES[mix])
    capture = captured(drawn.model(), *copy.deepcopy(drawn.args))
    names = capture.signature.input_names, capture.signature.output_names
    try:
        model = to_model(cleaned(replace(capture.graph, writes=())), *names).serialised()
        onnx.checker.check_model(model, full_check=True)
        assert_same(run(model, *drawn.args), eager(drawn.model(), *drawn.args))
    except Exception as failure:
        failure.add_note(str(drawn))
        raise
