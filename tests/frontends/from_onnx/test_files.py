"""ONNX files as users have them: their sizes, names and weights, and what is wrong with them."""

import numpy as np
import onnx
import pytest
from torch.export import Dim

import castiron
from castiron._cli import main
from castiron._frontends.onnx.capture import capture_onnx
from castiron._runtime.program import describe
from frontends.from_onnx.models import assert_agrees, check, expected, floats, layers, model


def encoder():
    source = model(
        "int64[batch, tokens] ids, int64[batch, tokens] mask, float[?, 8] offset",
        """
        [embed] rows = Gather(table, ids)
        y0 = MatMul(rows, weight)
        y1 = Mul(ids, mask)
        y2 = Relu(offset)
        """,
        table=floats(50, 8),
        weight=floats(8, 40),
    )
    source.graph.node[1].name = "/head/MatMul"
    source.graph.node[-1].output[0] = source.graph.output[-1].name = "scores:0"
    return source


def saved(folder, source):
    folder.mkdir(exist_ok=True)
    options = {"save_as_external_data": True, "location": "weights.bin", "size_threshold": 0}
    onnx.save(source, path := folder / "model.onnx", **options)
    return path


def test_the_commands_take_a_file_with_external_data(tmp_path, capsys):
    path, iron = saved(tmp_path, encoder()), str(tmp_path / "model.iron")
    assert main(["compile", str(path), "-o", iron])
    advice = "--dim batch=1..8 --dim tokens=1..512 --dim offset.0=1..8"
    assert advice in capsys.readouterr().err
    dims = "--dim batch=1..4 --dim tokens=8..64:8 --dim offset.0=2".split()
    assert not main(["compile", str(path), "-o", iron, *dims])

    program, ids = castiron.load(iron), np.arange(48).reshape(3, 16)
    assert_agrees(program, path, ids, ids % 2, floats(2, 8))
    assert [port.name for port in describe(program).method.outputs] == ["y0", "y1", "scores:0"]
    assert "/head/MatMul" in {layer.module for layer in layers(program)}
    with pytest.raises(castiron.InputError):
        program(ids=ids[:, :9], mask=ids[:, :9], offset=floats(2, 8))

    assert not main(["verify", iron, str(path)])
    assert "the same as ONNX Runtime's" in capsys.readouterr().out
    with pytest.raises(castiron.VerifyError, match=r"ONNX Runtime's(?s:.*)/head/MatMul"):
        other = onnx.load(path)
        other.graph.initializer[1].raw_data = floats(8, 40).tobytes()
        castiron.verify(program, other)

    again = str(tmp_path / "again.onnx")
    assert not main(["export", "--to", "onnx", str(path), "-o", again, "--outputs", "y0", *dims])
    inputs = (ids, ids, floats(2, 8))
    np.testing.assert_allclose(expected(again, *inputs)[0], expected(path, *inputs)[0], atol=1e-5)


@pytest.mark.parametrize(
    ("args", "shapes"),
    [
        (None, {"batch": Dim("b", max=4), "tokens": 8 * Dim("t", max=2), "offset.0": 3}),
        (None, ({0: (1, 4), 1: range(8, 17, 8)}, None, [3, None])),
        ((*np.ones((2, 2, 8), int), floats(3, 8)), {"ids": {0: (1, 4), -1: range(8, 17, 8)}}),
    ],
)
def test_ways_to_give_sizes(args, shapes):
    ports = capture_onnx(encoder(), args, None, shapes, None).method("forward").inputs
    assert [(x.lower, x.upper) for x in ports[1].shape] == [(1, 4), (8, 16)]
    assert ports[2].upper_shape == (3, 8)


def test_made_up_inputs_are_valid():
    sizes = {"batch": (1, 4), "tokens": (1, 512), "offset.0": 1}
    ids, mask, _ = capture_onnx(encoder(), None, None, sizes, None).example
    assert ids.min() >= 0 and 40 < ids.max() < 50 and mask.all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dynamic_shapes": {"n": 2, "m": 3}}, "no open dimension named 'm'. It has: n"),
        ({"dynamic_shapes": {"n": Dim.DYNAMIC}}, "'n' needs a size, or a least and a greatest"),
        ({"dynamic_shapes": {"n": (3, 1)}}, "'n' needs a size"),
        ({"dynamic_shapes": {"x": {1: 4}}}, "fixes axis 1 of 'x' at 3"),
        ({"args": [floats(2, 4)]}, r"is float32\[n = 2, 3\], and its example is float32\[2, 4\]"),
        ({"args": [floats(9, 3)], "dynamic_shapes": {"n": (1, 8)}}, "example has n = 9"),
        ({"kwargs": {"z": floats(2, 3)}}, "inputs are 'x', and the example gives 'z'"),
        ({"args": [floats(2, 3)], "outputs": ["z"]}, "no output named z. Its outputs are: y"),
    ],
)
def test_wrong_options(options, message):
    with pytest.raises(castiron.CompileError, match=message):
        castiron.compile(model("float[n, 3] x", "y = Relu(x)"), **options)


def test_a_dimension_that_the_nodes_fix():
    source = model("float[n, 3] x", "y = Reshape(x, shape)", shape=[3, 2])
    with pytest.raises(castiron.CompileError, match="work only where that is 2"):
        castiron.compile(source, dynamic_shapes={"n": (1, 4)})


def test_all_that_is_refused_is_listed_together():
    source = model(
        "float[2, 3] x",
        """
        [first] a = com.microsoft.BeamSearch(x)
        [second] b = local.Unknown(a)
        y0 = Relu(b)
        y1 = Add(x, four)
        y2 = Relu<novel=1>(x)
        y3 = Cast<to=8>(x)
        y4 = Abs(x)
        """,
        four=floats(4),
    )
    with pytest.raises(castiron.CompileError) as caught:
        castiron.compile(source)
    for part in ("BeamSearch\n    in first", "local.Unknown\n    in second", "do not fit", "novel"):
        assert part in str(caught.value)
    assert "string tensors" in str(caught.value)
    assert capture_onnx(source, None, None, None, ["y4"]).signature.output_names == ("y4",)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("y = Relu(z)", "reads 'z', which nothing defines"),
        ("z = Relu(y)\ny = Relu(z)", "in a circle"),
        ("y = local.Again(x)", "nest more than 32 deep"),
    ],
)
def test_damaged_graphs(body, message):
    again = '<domain: "local", opset_import: ["local": 1]> Again(a) => (b) { b = local.Again(a) }'
    with pytest.raises(castiron.CompileError, match=message):
        castiron.compile(model("float[2] x", body, functions=again))


def test_weights_are_read_only_from_the_models_folder(tmp_path):
    path = saved(tmp_path / "folder", model("float[8] x", "y = Add(x, w)", w=floats(8)))
    source, weights = onnx.load(path, load_external_data=False), path.with_name("weights.bin")
    outside = weights.rename(tmp_path / "outside.bin")

    def refusal(location):
        source.graph.initializer[0].external_data[0].value = location
        path.write_bytes(source.SerializeToString())
        with pytest.raises(castiron.CompileError) as caught:
            castiron.compile(path)
        return str(caught.value)

    assert "no such file beside model.onnx" in refusal("weights.bin")
    weights.symlink_to(outside)
    for location in ("weights.bin", "../outside.bin", str(outside)):
        assert "outside its folder" in refusal(location)
    path.with_name("short.bin").write_bytes(bytes(31))
    assert "cut short" in refusal("short.bin")
    with pytest.raises(castiron.CompileError, match="Give the model's path"):
        castiron.compile(source)
    path.write_bytes(path.read_bytes()[:40])
    with pytest.raises(castiron.CompileError, match="damaged or cut short"):
        castiron.compile(path)


def test_a_model_and_its_weights_may_both_be_links_as_in_the_hubs_cache(tmp_path):
    blob = saved(tmp_path / "blobs", model("float[8] x", "y = Add(x, w)", w=np.arange(8.0)))
    (tmp_path / "snapshot").mkdir()
    for name in ("model.onnx", "weights.bin"):
        (tmp_path / "snapshot" / name).symlink_to(blob.with_name(name))
    program = castiron.compile(tmp_path / "snapshot" / "model.onnx")
    assert program(np.ones(8, np.float32)).tolist() == list(range(1, 9))


def test_axes_with_one_name_have_one_size_unless_it_is_no_name():
    shapes = {"x": {0: (1, 2), 1: (1, 9)}}
    check(model("float[None, None] x", "y = Relu(x)"), [floats(2, 7)], dynamic_shapes=shapes)
    with pytest.raises(castiron.CompileError, match="several axes 'n'"):
        castiron.compile(model("float[n, n] x", "y = Relu(x)"), dynamic_shapes=shapes)
