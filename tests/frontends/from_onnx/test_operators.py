"""What ONNX's own node tests leave out: older opsets, dynamic sizes, and operators together."""

import subprocess
import sys

import numpy as np
import onnx
import pytest
import torch

import castiron
from castiron._frontends.onnx.capture import capture_onnx
from frontends.from_onnx.models import assert_agrees, check, expected, floats, model, rng


def test_opset_11_has_its_own_meanings():
    source = model(
        "float[n, 3, 4] x",
        """
        y0 = Softmax(x)
        y1 = LogSoftmax<axis=0>(x)
        y2 = Hardmax(x)
        u = Unsqueeze<axes=[-1, 0]>(x)
        y3 = Squeeze<axes=[0]>(u)
        y4 = ReduceSum<axes=[1], keepdims=0>(x)
        y5, y6 = Split<axis=2, split=[1, 3]>(x)
        y7 = Resize<coordinate_transformation_mode="tf_half_pixel_for_nn">(x, none, by)
        y8 = Clip(x, "", half)
        y9 = Gather<axis=1>(x, windows)
        block = Unsqueeze<axes=[0]>(x)
        deep = Transpose<perm=[0, 3, 1, 2]>(block)
        y10 = DepthToSpace<blocksize=2, mode="CRD">(deep)
        y11 = SpaceToDepth<blocksize=2>(y10)
        """,
        opset=11,
        none=np.zeros(0),
        by=[1, 1, 1.7],
        half=0.5,
        windows=[[0, 1], [1, 2]],
    )
    check(source, [floats(1, 3, 4)], [floats(5, 3, 4)], dynamic_shapes={"n": (1, 5)})


def test_shape_arithmetic_becomes_sizes():
    source = model(
        "float[1, 2, h, w] x",
        """
        shape = Shape(x)
        space = Slice(shape, two, end)
        rest = Mod(space, four)
        missing = Sub(four, rest)
        pads = Concat<axis=0>(zeros, missing)
        y0 = Pad<mode="edge">(x, pads)
        real = Cast<to=1>(space)
        scaled = Mul(real, factor)
        floor = Floor(scaled)
        whole = Cast<to=7>(floor)
        first = Slice(shape, zero, two)
        sizes = Concat<axis=0>(first, whole)
        y1 = Resize<mode="linear">(x, "", "", sizes)
        y2 = Resize<mode="cubic", coordinate_transformation_mode="align_corners">(x, "", by)
        y3 = Resize<mode="nearest", nearest_mode="ceil">(x, "", by)
        y4 = Slice(x, minus, start, three, step)
        y5 = Reshape(x, rows)
        y6 = MaxPool<kernel_shape=[3, 2], strides=[2, 2], ceil_mode=1, pads=[1, 1, 1, 1]>(x)
        y7 = Conv<auto_pad="SAME_LOWER", strides=[2, 3]>(x, filters)
        y8 = AveragePool<kernel_shape=[2, 2], pads=[0, 1, 1, 0], count_include_pad=1>(x)
        y9 = ConvTranspose<auto_pad="SAME_UPPER", strides=[2, 2]>(x, filters)
        width = Gather(shape, last)
        y10 = Range(width, none, down)
        y11 = Einsum<equation="bchw,bdhw->cd">(x, x)
        """,
        **{"zero": [0], "two": [2], "three": [3], "four": 4, "end": [2**63 - 1], "zeros": [0] * 6},
        **{"minus": [-2], "start": [-(2**63)], "step": [-2], "last": -1, "none": 0, "down": -3},
        factor=0.7,
        by=[1, 1, 1.5, 0.8],
        rows=[0, 0, -1],
        filters=floats(2, 2, 3, 3),
    )
    calls = ([floats(1, 2, h, w)] for h, w in ((3, 4), (10, 20), (17, 30)))
    check(source, *calls, dynamic_shapes={"h": (3, 20), "w": (4, 30)})


def test_branches_and_loops():
    source = model(
        "float[n, 3] x, int64 count",
        """
        total = ReduceSum<keepdims=0>(x)
        is_large = Greater(total, zero)
        y0 = If(is_large) <
            then_branch = a () => (both) { both = Concat<axis=0>(x, x) },
            else_branch = b () => (product) { product = MatMul(x, weight) }>
        y1, y2 = Loop(count, "", x) <body = counted (int64 i, bool go, old) => (same, new, row) {
            same = Identity(go)
            turn = Cast<to=1>(i)
            new = Add(old, turn)
            row = ReduceMax<keepdims=0>(new)
        }>
        y3, y4 = Loop(nine, yes, x) <body = growing (int64 i, bool go, old) => (again, new, row) {
            row = Gather(old, i)
            end = Unsqueeze(row, first)
            doubled = Add(end, end)
            new = Concat<axis=0>(old, doubled)
            peak = ReduceMax<keepdims=0>(doubled)
            again = Less(peak, limit)
        }>
        y5, y6 = Scan(start, x) <num_scan_inputs=1, scan_input_directions=[1], scan_output_axes=[1],
            body = running (old, entry) => (new, out) { new = Add(old, entry) out = Tanh(new) }>
        empty = SequenceEmpty()
        list = Loop(two, yes, empty) <body = listing (int64 i, bool go, old) => (same, new) {
            same = Identity(go)
            new = SequenceInsert(old, x)
        }>
        y7 = ConcatFromSequence<axis=1, new_axis=1>(list)
        """,
        **{"zero": 0.0, "limit": 5.0, "nine": 9, "two": 2, "yes": True, "first": [0]},
        weight=floats(3, 3),
        start=floats(3),
    )
    calls = [(np.abs(floats(4, 3)), np.array(3)), (-np.abs(floats(1, 3)), np.array(12))]
    program = check(source, *calls, dynamic_shapes={"n": (1, 4), "Loop_y1": (0, 12)})
    with pytest.raises(castiron.Error, match="Loop_y1"):
        program(calls[0][0], np.array(13))


def test_a_loop_that_made_up_inputs_never_end_is_not_run(monkeypatch):
    monkeypatch.setattr("castiron._verify.loops._WITH_NO_EXAMPLE", 1000)
    source = model(
        "float x",
        """
        y = Loop("", yes, x) <body = squaring (int64 i, bool go, old) => (again, new) {
            new = Mul(old, old)
            again = Less(new, limit)
        }>
        """,
        yes=True,
        limit=100.0,
    )
    with pytest.raises(castiron.CompileError, match="Give typical ones with --example"):
        castiron.compile(source)


def test_functions_take_their_callers_attributes():
    source = model(
        "float[2, 5] x",
        """
        y0 = local.Twice<slope=0.5>(x)
        y1 = local.Twice(x)
        """,
        functions="""
        <domain: "local", opset_import: ["": 18, "local": 1]>
        Twice<slope: float = 0.25>(a) => (c) {
            b = local.Once<s: float = @slope>(a)
            c = local.Once<s=2.0>(b)
        }
        <domain: "local", opset_import: ["": 18]>
        Once<s>(a) => (b) { b = LeakyRelu<alpha: float = @s>(a) }
        """,
    )
    program, x = castiron.compile(source, verify=False), floats(2, 5)
    assert np.array_equal(program(x).y0, x)
    assert np.array_equal(program(x).y1, np.where(x > 0, x, x / 2))


def test_recurrent_layers_and_fourier_transforms():
    source = model(
        "float[time, 2, 4] x, int32[2] lengths",
        """
        y0, y1, y2 = LSTM<hidden_size=3, direction="bidirectional">(x, w4, r4, b4, lengths)
        y3, y4 = GRU<hidden_size=3, direction="reverse">(x, w3, r3, b3)
        y5 = GRU<hidden_size=3, linear_before_reset=1>(x, w3, r3, b3, lengths)
        signal = Reshape(x, rows)
        y6 = STFT(signal, hop, window)
        wide = Cast<to=11>(signal)
        y7 = DFT<axis=1>(wide)
        y8 = DFT<axis=1, onesided=1>(signal, points)
        """,
        **{"w4": floats(2, 12, 4), "r4": floats(2, 12, 3), "b4": floats(2, 24)},
        **{"w3": floats(1, 9, 4), "r3": floats(1, 9, 3), "b3": floats(1, 18)},
        **{"rows": [2, -1, 1], "hop": 3, "points": 16, "window": floats(8)},
    )
    calls = ((floats(time, 2, 4), np.int32([time, 2])) for time in (2, 7))
    check(source, *calls, dynamic_shapes={"time": (2, 8)})


def test_the_check_does_not_blame_castiron_for_onnx_runtimes_rough_dft():
    x = floats(1, 400, 1)
    y = castiron.compile(model("float[1, 400, 1] x", "y = DFT<axis=1>(x)"))(x)
    np.testing.assert_allclose(y[..., 0] + 1j * y[..., 1], np.fft.fft(x[..., 0]), atol=1e-4)


@pytest.mark.parametrize("opset", [17, 18])
def test_nor_for_its_long_sums(opset):
    source = model(
        "float[1, 1, 700, 700] x",
        """
        y0 = InstanceNormalization(x, one, one)
        y1 = GlobalAveragePool(x)
        y2 = ReduceMean<keepdims=0>(x)
        y3 = LayerNormalization<axis=2>(x, one)
        """,
        opset,
        one=[1.0],
    )
    x = np.full((1, 1, 700, 700), 0.37, np.float32)
    x[..., :200] += floats(700, 200)
    norm, mean, *others = next(
        capture_onnx(source, [x], None, None, None).answers([[torch.tensor(x)]])
    )
    exact = (x - x.mean(dtype=float)) / np.sqrt(x.var(dtype=float) + 1e-5)
    np.testing.assert_allclose([mean.item(), others[0]], x.mean(dtype=float), rtol=1e-6)
    np.testing.assert_allclose([norm - 1, others[1]], [exact] * 2, atol=1e-5)


def test_boxes_and_masks_give_sizes():
    source = model(
        "float[2, 12, 4] boxes, float[2, 3, 12] scores",
        """
        y0 = NonMaxSuppression(boxes, scores, most, overlap, least)
        is_sure = Greater(scores, least)
        places = NonZero(is_sure)
        rows = Transpose(places)
        y1 = GatherND(scores, rows)
        ones = Cast<to=7>(is_sure)
        count = ReduceSum<keepdims=0>(ones)
        y2 = Range(zero, count, one)
        """,
        **{"most": [3], "overlap": [0.2], "least": [0.3], "zero": 0, "one": 1},
    )
    check(source, *((floats(2, 12, 4), floats(2, 3, 12) - shift) for shift in (0, 9)))


_INTERPRET = """
import sys
{}
import onnx
from castiron._frontends.onnx.capture import capture_onnx
from castiron._reference.interpreter import interpret
found = capture_onnx(onnx.load(sys.argv[1]), None, None, None, None)
print(interpret(found.graph, found.example)[found.graph.outputs[0]].shape[1])
"""


@pytest.mark.parametrize(
    ("body", "columns"),
    [("y = NonMaxSuppression(boxes, scores, most)", 3), ("y = RoiAlign(x, rois, images)", 2)],
    ids=["nms", "pooling"],
)
def test_boxes_need_no_earlier_import_of_torchvision(body, columns, tmp_path):
    inputs = "float[1, 12, 4] boxes, float[1, 3, 12] scores, float[1, 2, 8, 8] x"
    source = model(inputs, body, most=[3], rois=[[1.0, 1.0, 5.0, 6.0]], images=[0])
    onnx.save(source, path := tmp_path / "boxes.onnx")

    def run(first):
        command = [sys.executable, "-c", _INTERPRET.format(first), path]
        return subprocess.run(command, capture_output=True, text=True)

    assert run("").stdout == f"{columns}\n"
    assert "Run: pip install torchvision" in run("sys.modules['torchvision'] = None").stderr


def test_onnx_runtime_gets_the_same_draws():
    source = model(
        "float[n, 50] x",
        """
        noise = RandomNormalLike<mean=1.0, scale=2.0>(x)
        y0 = Add(x, noise)
        y1 = RandomUniform<shape=[400], low=-3.0, high=-1.0>()
        """,
    )
    program, zeros = (
        castiron.compile(source, dynamic_shapes={"n": (1, 64)}),
        np.zeros((64, 50), "f"),
    )
    (normal, uniform), again = program(zeros), program(zeros)
    assert abs(normal.mean() - 1) < 0.15 and abs(normal.std() - 2) < 0.15
    assert -3 <= uniform.min() < -2.9 and -1.1 < uniform.max() < -1
    assert not np.array_equal(normal, again.y0)


def test_half_precision_is_rounded_only_where_it_is_stored():
    source = model(
        "float16[4, 32] x",
        """
        product = MatMul(x, weight)
        turned = Transpose(product)
        y = Softmax(turned)
        """,
        weight=floats(32, 16).astype(np.float16),
    )
    x, weight = floats(4, 32).astype(np.float16), source.graph.initializer[0].raw_data
    scores = np.exp((x.astype(float) @ np.frombuffer(weight, np.float16).reshape(32, 16)).T)
    want = scores / scores.sum(1, keepdims=True)
    np.testing.assert_allclose(castiron.compile(source)(x), want, rtol=2**-10, atol=1e-7)


def test_what_onnx_runtimes_optimiser_fuses():
    source = model(
        "int32[2, 6] ids, int32[2, 6] mask, float[1, 2, 5, 5] image",
        """
        y0, y1 = com.microsoft.EmbedLayerNormalization(ids, "", table, table, "", gain, shift, mask)
        y2 = com.microsoft.Attention<num_heads=2>(y0, qkv, biases, y1)
        y3 = com.microsoft.SkipLayerNormalization(y2, y0, gain, shift, shift)
        y4 = com.microsoft.MultiHeadAttention<num_heads=4, scale=0.3>(y0, y2, y3, biases, mask)
        y5 = com.microsoft.BiasGelu(y3, shift)
        y6 = com.microsoft.FastGelu(y3)
        y7 = com.microsoft.QuickGelu(y3)
        y8 = com.microsoft.FusedMatMul<alpha=0.5, transB=1>(y0, y3)
        y9 = com.microsoft.FusedConv<activation="Clip", activation_params=[-1.0, 2.0]>(image, w)
        y10 = com.microsoft.MatMulNBits<K=16, N=4, bits=4, block_size=16>(y3, nibbles, steps)
        y11 = SimplifiedLayerNormalization(y3, gain)
        """,
        **{"table": floats(9, 16), "gain": floats(16), "shift": floats(16), "steps": floats(4)},
        **{"qkv": floats(16, 48) / 4, "biases": floats(48), "w": floats(3, 2, 3, 3)},
        nibbles=rng.integers(256, size=(4, 1, 8), dtype=np.uint8),
    )
    mask = np.int32([[1] * 6, [1] * 4 + [0] * 2])
    check(source, (rng.integers(9, size=(2, 6), dtype=np.int32), mask, floats(1, 2, 5, 5)))


def test_an_input_that_must_be_constant_takes_the_examples_value(caplog):
    source, x = model("float[2, 3] x, int64[1] axes", "y = ReduceSum(x, axes)"), floats(2, 3)
    with pytest.raises(castiron.CompileError, match=r"axes must be constant\. Make 'axes' an"):
        castiron.compile(source)
    program = castiron.compile(source, (x, np.array([1])))
    assert "takes only the example's value for it, [1]" in caplog.text
    assert_agrees(program, source, floats(2, 3), np.array([1]))
    with pytest.raises(castiron.Error, match=r"'axes' was fixed to \[1\]"):
        program(x, np.array([0]))


def test_a_size_from_data_gets_a_default_bound_or_an_outputs(caplog):
    source = model(
        "int64 n", "line = Range(zero, n, one)\ny = Concat<axis=0>(line, line)", zero=0, one=1
    )
    program = castiron.compile(source)
    assert "--dim Range_line=0..N" in caplog.text
    assert np.array_equal(program(np.array(5000)), expected(source, np.array(5000))[0])

    source.graph.output[0].type.tensor_type.elem_type = 7
    source.graph.output[0].type.tensor_type.shape.dim.add().dim_param = "length"
    program = check(source, [np.array(10)], [np.array(-2)], dynamic_shapes={"length": (0, 21)})
    with pytest.raises(castiron.Error, match="Range_line <= 10"):
        program(np.array(11))


def test_resizing_at_near_ties_at_unchanged_sizes_and_of_bytes():
    source = model(
        "float[1, 1, n] x, uint8[1, 1, 2, 3] bytes",
        """
        y0 = Resize(x, "", "", sizes)
        y1 = Resize<nearest_mode="round_prefer_ceil">(x, "", "", two)
        y2 = Resize<mode="linear">(x, "", little)
        y3 = Resize<mode="linear">(bytes, "", whole)
        """,
        **{"sizes": [1, 1, 21], "two": [1, 1, 2], "little": [1, 1, 1.2], "whole": [1, 1, 2, 4.0]},
    )
    pixels = rng.integers(0, 256, (1, 1, 2, 3), np.uint8)
    check(source, *([floats(1, 1, n), pixels] for n in range(2, 57)), dynamic_shapes={"n": (2, 56)})
    old = model("float[1, 1, 8, 8] x", "y = Resize(x, by)", opset=10, by=[1, 1, 0.6, 1.5])
    check(old, [floats(1, 1, 8, 8)])


def test_reductions_of_nothing_and_operands_of_another_precision():
    source = model(
        "float[n, 3] x",
        """
        y0 = ReduceMax<keepdims=0>(x)
        whole = Cast<to=7>(x)
        y1 = ReduceMin(whole, first)
        y2 = ReduceMean(x, first)
        y3 = Pow(x, two)
        """,
        first=[0],
        two=np.float16(2),
    )
    check(source, *([floats(n, 3)] for n in (0, 1, 4)), dynamic_shapes={"n": (0, 4)})


def test_a_scripted_loop_appends_to_a_list():
    source = model(
        "float[t, 2, 3] x",
        """
        shape = Shape(x)
        count = Gather(shape, zero)
        first = Gather(x, zero)
        start = SequenceConstruct(first)
        list, end, rows = Loop(count, "", start, first) <
            body = turn(int64 i, bool go, seq(float[2, 3]) xs, float[2, 3] h) => (on, ys, g, r) {
                row = Gather(x, i)
                g = Add(h, row)
                ys = SequenceInsert(xs, g)
                r = Neg(g)
                on = Identity(go)
            }
        >
        y2 = ConcatFromSequence<axis=1, new_axis=1>(list)
        longer = SequenceInsert(list, first)
        y3 = ConcatFromSequence<axis=-1>(longer)
        y4 = SequenceAt(list, last)
        y5 = SequenceLength(list)
        y0 = Identity(end)
        y1 = Identity(rows)
        """,
        zero=0,
        last=-1,
    )
    check(source, [floats(1, 2, 3)], [floats(5, 2, 3)], dynamic_shapes={"t": (1, 5)})


def test_an_input_switches_off_a_branch_that_cannot_be_compiled():
    source = model(
        "float[1, 8] x, int64 rate",
        """
        is_usual = Equal(rate, usual)
        y = If(is_usual) <
            then_branch = wide() => (a) { a = MatMul(x, weight) },
            else_branch = narrow() => (b) { b = Reshape(x, shape) }
        >
        """,
        **{"usual": 16000, "weight": floats(8, 4), "shape": [1, 4]},
    )
    rate = np.array(16000)
    program = check(source, [floats(1, 8), rate], args=(floats(1, 8), rate))
    with pytest.raises(castiron.Error, match="fixed to 16000"):
        program(floats(1, 8), np.array(8000))


def test_the_check_does_not_blame_castiron_for_onnx_runtimes_rough_sigmoid():
    body = "low = Sub(x, shift)\nscores = Sigmoid(low)\ny0, y1 = TopK(scores, k)"
    x = floats(50)
    best = castiron.compile(model("float[50] x", body, shift=17.0, k=[9]))(x).y1
    assert best.tolist() == np.argsort(-x)[:9].tolist()
