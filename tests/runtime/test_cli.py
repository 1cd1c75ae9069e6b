"""The `castiron` command."""

import dataclasses
import json
import resource
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import castiron
from castiron._cli import main
from castiron._cli.summary import say_outputs
from castiron._format.bundle import Layer, Port
from castiron._runtime.program import from_bundle
from castiron._support.dtypes import DType

from . import sample


@pytest.fixture(autouse=True)
def in_folder(path, monkeypatch):
    monkeypatch.chdir(path.parent)
    np.save("x.npy", sample.X)


@pytest.fixture
def compile_(program, monkeypatch):
    Path("model.pt2").write_bytes(b"exported")
    stand_in = mock.Mock(return_value=program)
    monkeypatch.setitem(vars(castiron), "compile", stand_in)
    return stand_in


def status_of(command):
    try:
        return main(command.split())
    except SystemExit as exit_:
        return exit_.code


def test_run_writes_outputs_by_name():
    command = [sys.executable, "-m", "castiron", "run", "sample.iron", "x.npy", "-o", "out.npz"]
    subprocess.run(command, check=True)
    np.testing.assert_equal(dict(np.load("out.npz")), {"y": sample.AFFINE_OF_X})


def test_a_disk_that_fills_after_the_header_leaves_the_old_file(capsys):
    Path("y.npy").write_bytes(b"old")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (200, limits[1]))
    try:
        status = status_of("run sample.iron x.npy -o y.npy")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (status, capsys.readouterr().err) == (1, "castiron: y.npy: File too large\n")
    assert Path("y.npy").read_bytes() == b"old"


def test_run_takes_inputs_by_name_and_writes_one_array():
    np.savez("in.npz", bias=np.ones(2, np.float32), index=np.array([0, 3]))
    np.savez("unnamed.npz", sample.X)
    assert status_of("run sample.iron unnamed.npz -o y.npy") == 0
    np.testing.assert_equal(np.load("y.npy"), sample.AFFINE_OF_X)
    assert status_of("run sample.iron --method gather in.npz --threads 3 -o y.npy") == 0
    assert np.load("y.npy").tolist() == [2, 5]


def test_run_reads_bfloat16_as_ml_dtypes_saves_it():
    from_bundle(sample.copying([sample.port("x", "bfloat16", 2)])).save("copy.iron")
    np.save("x.npy", np.array([0xC000, 0x3F80], np.uint16).view("V2"))
    assert status_of("run copy.iron x.npy -o y.npy") == 0
    assert np.load("y.npy").tolist() == [0xC000, 0x3F80]


def test_run_saves_the_inputs_that_the_model_writes():
    np.save("x.npy", np.arange(4, dtype=">f4"))
    command = "run sample.iron x.npy --method accumulate -o y.npy --written-inputs after.npz"
    assert status_of(command) == 0
    np.testing.assert_equal(dict(np.load("after.npz")), {"x": [0, 2, 4, 6]})
    assert np.load("x.npy").tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("", "required: COMMAND"),
        ("run sample.iron x.npy -o out.npz --fast", "unrecognized arguments: --fast"),
        ("inspect sample.iron x.npy", "unrecognized arguments: x.npy"),
        ("run gone.iron x.npy -o out.npz", "gone.iron: cannot read the file: No such file"),
        ("run x.npy x.npy -o out.npz", "x.npy: not a .iron file"),
        ("run sample.iron -o out.npz", "affine takes the inputs 'x'; got 0"),
        ("run sample.iron gone.npy -o out.npz", "gone.npy: No such file"),
        ("run sample.iron sample.iron -o out.npz", "sample.iron: not a .npy or .npz file"),
        ("run sample.iron cut.npy -o out.npz", "cut.npy: cannot read its arrays"),
        ("run sample.iron twice.npy -o out.npz", "twice.npy: it holds more than one array"),
        ("run sample.iron objects.npy -o out.npz", "objects.npy: cannot read its arrays"),
        ("run sample.iron bad.npz -o out.npz", "needs the arrays ['x'], got ['index', 'bias']"),
        ("run sample.iron bad.npz x.npy -o out.npz", "must be the only file"),
        ("run sample.iron x.npy --method positives -o out.npz", "needs dtype int32, got float32"),
        ("run sample.iron bad.npz --method gather -o out.npz", "gather.0 (model.py:10): an index"),
        ("run sample.iron x.npy --method relay -o out.npy", "relay returns 2; name a .npz"),
        ("run sample.iron x.npy -o ./x.npy", "would overwrite the input x.npy"),
        ("run sample.iron x.npy -o gone/out.npz", "gone/out.npz: No such file"),
        ("run sample.iron x.npy -o o.npz --written-inputs ./o.npz", "need a file each"),
        ("run sample.iron x.npy -o o.npz --written-inputs x.npy", "would overwrite the input"),
        ("run sample.iron x.npy -o o.npz --written-inputs w.npy", "affine changes 0; name a .npz"),
        ("runner --target z80", "There is no target 'z80'"),
        ("runner --target arm64", "64-bit Arm is aarch64"),
        ("runner -o gone/castiron-run", "gone/castiron-run: No such file"),
        ("runner --library -o x.npy", "x.npy: File exists"),
        ("bench sample.iron --threads 0", "threads must be"),
        ("bench sample.iron --seconds nan", "needs a number of seconds"),
        ("bench sample.iron --method decode", "there is no method 'decode'"),
        ("inspect gone.iron", "gone.iron: No such file"),
        ("inspect .", "not a regular file"),
        ("inspect empty", "empty: not a .iron file: it is empty"),
        ("inspect cut.iron", "cut.iron: the file is truncated"),
        ("compile gone.pt2 -o out.iron", "gone.pt2: No such file"),
        ("compile model.pt2 -o model.pt2", "would overwrite the input model.pt2"),
        ("compile model.pt2 -o gone/out.iron", "gone/out.iron: No such file"),
        ("compile model.pt2 -o .", ".: Is a directory"),
    ],
)
def test_a_mistake_is_one_line_and_writes_nothing(command, message, capsys, compile_):
    Path("empty").touch()
    Path("cut.npy").write_bytes(Path("x.npy").read_bytes()[:-1])
    Path("twice.npy").write_bytes(Path("x.npy").read_bytes() * 2)
    Path("cut.iron").write_bytes(Path("sample.iron").read_bytes()[:-1])
    np.save("objects.npy", np.array([{}]), allow_pickle=True)
    np.savez("bad.npz", index=np.array([9]), bias=np.ones(1, np.float32))
    before = {each: each.read_bytes() for each in Path().iterdir()}

    assert status_of(command) in (1, 2)
    out, error = capsys.readouterr()
    assert (out, error.count("\n")) == ("", 1)
    assert message in error
    assert {each: each.read_bytes() for each in Path().iterdir()} == before
    compile_.assert_not_called()


def test_compile_passes_its_flags_on_and_saves(compile_):
    def assert_passed(**wanted):
        assert {name: compile_.call_args.kwargs[name] for name in wanted} == wanted

    assert status_of("compile model.pt2 -o out.iron") == 0
    assert_passed(source="model.pt2", args=None, outputs=None, target="native")
    assert_passed(strict_math=False, verify=True)
    assert Path("out.iron").read_bytes() == Path("sample.iron").read_bytes()

    flags = "--target a --target b --outputs 0 --outputs 1.boxes --strict-math --no-verify"
    assert status_of(f"compile model.pt2 -o out.iron {flags}") == 0
    assert_passed(outputs=["0", "1.boxes"], target=["a", "b"], strict_math=True, verify=False)


def test_a_compile_error_keeps_its_lines_but_no_escapes(compile_, capsys):
    compile_.side_effect = castiron.CompileError("unsupported:\n  \x1b[2Jfft")
    assert status_of("compile model.pt2 -o out.iron") == 1
    assert capsys.readouterr().err == "castiron: unsupported:\n  \\x1b[2Jfft\n"
    assert not Path("out.iron").exists()


def test_inspect_lists_ports_and_layers(capsys):
    assert status_of("inspect sample.iron") == 0
    lines = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert ["input", "index", "int64", "[n=0..1000]"] in lines
    assert ["2", "loop", "mul", "add", "256", "affine.1", "model.py:11"] in lines


def test_inspect_reads_a_file_that_cannot_run_here(capsys):
    from_bundle(sample.bundle(features=("avx1024",), image=b"not code")).save("future.iron")
    assert status_of("inspect future.iron --json") == 0
    report = json.loads(capsys.readouterr().out)
    assert report["runs_here_as"] is None
    assert "needs avx1024" in report["cannot_run_because"]
    assert report["methods"][1]["inputs"][0]["shape"] == [{"lower": 0, "upper": 1000, "name": "n"}]
    assert report["targets"][0]["methods"][0]["layers"][1]["module"] == "affine.0"


@pytest.mark.parametrize("command", ["inspect", "inspect --json", "bench --seconds 0"])
def test_names_cannot_control_the_terminal(command, capsys):
    name = "a\x1b[2J\x9b\r\n\x7f\u202e\0z"
    bundle = sample.copying([sample.port(name, "float32", 2)])
    [build], [method] = bundle.builds, bundle.methods
    routine = dataclasses.replace(
        build.routines[0], layers=(Layer(name, (name,), name, name, 0),) * 2
    )
    bundle = dataclasses.replace(
        bundle,
        methods=(method._replace(name=name),),
        builds=(dataclasses.replace(build, target=name, routines=(routine,)),),
        producer=name,
    )
    from_bundle(bundle).save("names.iron")
    assert status_of(f"{command} names.iron") == 0
    out = capsys.readouterr().out
    assert "1b[2J" in out
    assert out.replace("\n", "").isprintable()


def test_bench_reports_latency_and_memory(capsys):
    assert status_of("bench sample.iron --method gather --threads 2 --seconds 0 --json") == 0
    report = json.loads(capsys.readouterr().out)
    assert (report["method"], report["threads"], report["calls"]) == ("gather", 2, 3)
    assert (report["arena_bytes"], report["scratch_bytes"]) == (16000, 144)
    assert 0 < report["min_ms"] <= report["median_ms"] <= report["p90_ms"]
    assert report["peak_resident_bytes"] > report["file_bytes"]


def test_run_prints_a_summary_without_an_output_file(program, capsys):
    y = program(sample.X)
    assert status_of("run sample.iron x.npy") == 0
    expected = f"min {y.min():.5g}, mean {y.mean():.5g}, max {y.max():.5g}"
    assert capsys.readouterr().out == f"y  float32  {list(y.shape)}  {expected}\n"


def test_a_summary_suits_any_output(capsys):
    outputs = [
        (DType.float64, np.array([1e308, 1e308, np.nan, -np.inf] * 3), "e+308, 3 NaN, 3 infinite"),
        (DType.float32, np.full(11, np.nan, np.float32), "]  11 NaN"),
        (DType.bfloat16, np.array([0x3FC0, 0xC000], np.uint16), "1.5 -2"),
        (DType.int64, np.array(2**62 + 1), str(2**62 + 1)),
        (DType.bool, np.arange(12) < 5, "5 of 12 true"),
        (DType.int8, np.zeros((0, 4), np.int8), "[0, 4]  empty"),
    ]
    for dtype, array, ending in outputs:
        say_outputs([Port("y", dtype, ())], [array])
        assert capsys.readouterr().out.endswith(f"{ending}\n")
