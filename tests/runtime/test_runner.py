"""castiron-run, under sanitizers."""

import dataclasses
import json
import resource
import subprocess
from pathlib import Path

import numpy as np
import pytest

from castiron._cli.reports.times import file_hash
from castiron._runtime.program import from_bundle
from castiron._support.dtypes import DType

from . import sample
from .native import complaint_of, finished, output_of, runner


@pytest.fixture(autouse=True)
def in_folder(path, monkeypatch):
    monkeypatch.chdir(path.parent)
    path.rename("model.iron")
    np.save("x.npy", sample.X)
    sample.X.tofile("x.bin")


def run(flags=""):
    return output_of(runner(), *flags.split())


def printed_numbers(text):
    rows = [line for line in text.splitlines() if line.startswith(" ") and "..." not in line]
    return [float(word) for row in rows for word in row.split()]


def save_copier(*ports):
    from_bundle(sample.copying(ports)).save("model.iron")


def test_raw_files_go_in_and_out_as_with_executor_runner():
    flags = "--model_path=model.iron -inputs x.bin --output_file out --cpu_threads 3 --mmap"
    assert run(f"{flags} --print_output none") == ""
    assert Path("out-0.bin").read_bytes() == sample.AFFINE_OF_X.tobytes()


@pytest.mark.parametrize("version", [1, 2, 3])
@pytest.mark.parametrize(("dtype", "order"), [("<f4", "C"), (">f4", "C"), ("<f4", "F")])
def test_a_npy_file_is_read_however_numpy_wrote_it(version, dtype, order):
    save_copier(sample.port("x", "float32", 2, 3, 4))
    x = np.arange(24).reshape(2, 3, 4).astype(dtype, order=order)
    with open("x", "wb") as file:
        np.lib.format.write_array(file, x, (version, 0))
    run("--method_name forward --inputs x --output_file y.npy")
    np.testing.assert_array_equal(np.load("y-0.npy"), x)


def test_every_type_is_read_printed_and_written_and_has_its_one():
    save_copier(*(sample.port(each.name, each.name, 3) for each in DType), sample.port("s", "int8"))
    values = {each: np.array([-2, 0, 1]).astype(each.numpy) for each in DType}
    values[DType.bfloat16] = np.array([0xC000, 0, 0x3F80], np.uint16)
    values[DType.float16] = np.array([-np.inf, 2**-24, 65504], np.float16)
    arrays = [*values.values(), np.array(7, np.int8)]
    for place, array in enumerate(arrays):
        np.save(f"{place}.npy", array)
    printed = run(f"--output_file y.npy --inputs {','.join(f'{i}.npy' for i in range(11))}")
    for place, array in enumerate(arrays):
        np.testing.assert_array_equal(np.load(f"y-{place}.npy"), array, strict=True)
    arrays[3] = np.array([-2, 0, 1])
    wanted = np.concatenate([each.reshape(-1).astype(float) for each in arrays])
    np.testing.assert_allclose(printed_numbers(printed), wanted, rtol=1e-8)
    assert printed_numbers(run()) == [1] * 31


def test_a_summary_prints_both_ends():
    save_copier(sample.port("x", "int32", 305))
    np.save("x.npy", np.arange(305, dtype=np.int32))
    summary = run("--inputs x.npy")
    assert summary.startswith("Output 0 '0': int32 [305]\n")
    assert printed_numbers(summary) == [*range(100), *range(205, 305)]
    assert printed_numbers(run("--inputs x.npy --print_output=all")) == list(range(305))


def test_sizes_come_from_a_raw_files_length_and_from_data():
    np.array([0, 5, 0, 7], np.int32).tofile("x.bin")
    run("--method_name positives --inputs x.bin --output_file y.npy")
    assert np.load("y-0.npy").tolist() == [[1, 3], [5, 7]]


def test_executions_share_state_but_each_gets_the_inputs_afresh():
    run("--method_name accumulate --num_executions 3 --output_file y.npy")
    np.testing.assert_array_equal(np.load("y-0.npy"), sample.INITIAL_STATE + 3)
    assert np.load("y-input-0.npy").tolist() == [2] * 4


def test_a_profile_has_each_step_of_each_execution_and_names_stay_text():
    name = 'a"\\\x1b[2J\x9bé'
    bundle = sample.bundle(target=name)
    methods = (bundle.methods[0]._replace(name=name), *bundle.methods[1:])
    from_bundle(dataclasses.replace(bundle, methods=methods)).save("model.iron")
    done = finished(runner(), "--profile", "times.json", "--num_executions=4", "--cpu_threads=3")
    assert r"\x1b[2J\x9bé ran 4 time" in done.stderr
    profile = json.loads(Path("times.json").read_text())
    runs = np.array(profile.pop("runs"))
    assert profile.pop("file") == file_hash(memoryview(Path("model.iron").read_bytes()))
    assert profile == {"method": name, "target": name, "threads": 3}
    assert runs.shape == (4, 3) and (runs > 0).all()


@pytest.mark.parametrize("redirection", ["/dev/stdout >> log", "/dev/fd/3 3>> log"])
def test_a_profile_sent_to_a_log_is_added_to_it(redirection):
    Path("log").write_text("earlier\n")
    script = f'"$0" --print_output none --profile {redirection}'
    subprocess.run(["sh", "-c", script, runner()], check=True)
    earlier, _, profile = Path("log").read_text().partition("\n")
    assert earlier == "earlier"
    assert len(json.loads(profile)["runs"]) == 1


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("model.iron", "'model.iron' follows no flag"),
        ("--fast", "there is no flag --fast"),
        ("--inputs", "--inputs needs a value"),
        ("--mmap=0", "takes no value"),
        ("--num_executions 0", "--num_executions needs a whole number from 1"),
        ("--cpu_threads two", "--cpu_threads needs a whole number"),
        ("--print_output some", "needs none, summary or all"),
        ("--self-test --inputs x.npy", "--self-test takes no --inputs"),
        ("--model_path gone.iron", "gone.iron: cannot read the file: No such file"),
        ("--model_path x.npy", "x.npy: not a .iron file"),
        ("--method_name decode", "no method 'decode'; the program has affine, gather"),
        ("--inputs x.npy,x.npy", "affine takes 1 input, and --inputs names 2; each comma ends"),
        ("--inputs gone.npy", "gone.npy: cannot read the file: No such file"),
        ("--inputs .", ".: cannot read the file: Is a directory"),
        ("--inputs /dev/zero", "float32 [8, 16], which at least"),
        ("--inputs model.iron", "input 'x' is float32 [8, 16], which"),
        ("--inputs empty.npy", "empty.npy: it is not a .npy file"),
        ("--inputs cut.npy", "cut.npy: it is truncated"),
        ("--inputs twice.npy", "twice.npy: it holds more than one array"),
        ("--inputs objects.npy", "objects.npy: it does not hold plain numbers"),
        ("--inputs double.npy", "double.npy: input 'x' needs dtype float32, got float64"),
        ("--inputs bias.npy", "bias.npy: input 'x' needs shape [8, 16], got [1]"),
        ("--method_name positives --inputs ids.CSV", "ids.CSV: give a .npy file"),
        ("--inputs all.npz", "give a .npy for each input"),
        ("--method_name gather --inputs index.npy,x.bin", "index and bias must be equally long"),
        ("--method_name gather --inputs index.npy,bias.npy", "gather.0 (model.py:10): an index is"),
        ("--inputs y-0.npy --output_file y.npy", "would overwrite the input y-0.npy"),
        ("--profile ./model.iron", "would overwrite the input model.iron"),
        ("--profile .", ".: it is a directory"),
        ("--output_file gone/y", "gone/y-0.bin: cannot write the file: No such file"),
    ],
)
def test_a_mistake_is_one_line_and_writes_nothing(flags, message):
    good = Path("x.npy").read_bytes()
    for name, contents in {"empty": b"", "cut": good[:-1], "twice": good * 2, "y-0": good}.items():
        Path(f"{name}.npy").write_bytes(contents)
    np.save("objects.npy", np.array([{}]), allow_pickle=True)
    np.save("double.npy", np.zeros((300, 300)))
    np.save("index.npy", np.array([9]))
    Path("ids.CSV").write_text("0,5,0,7\n")
    np.save("bias.npy", np.ones(1, np.float32))
    before = {each: each.read_bytes() for each in Path().iterdir()}
    assert message in complaint_of("--output_file", "y", *flags.split())
    assert {each: each.read_bytes() for each in Path().iterdir()} == before


def test_the_draft_of_another_run_is_no_obstacle_and_is_left_alone():
    Path("y-0.bin.0.tmp").write_bytes(b"half")
    run("--inputs x.bin --output_file y")
    assert Path("y-0.bin").read_bytes() == sample.AFFINE_OF_X.tobytes()
    assert Path("y-0.bin.0.tmp").read_bytes() == b"half"


def test_a_failed_write_leaves_the_old_file_and_nothing_else():
    Path("y-0.bin").write_bytes(b"old")
    before = set(Path().iterdir())

    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))

    done = finished(runner(), "--output_file", "y", preexec_fn=limit)
    assert done.returncode == 1 and "y-0.bin: cannot write the file: File too large" in done.stderr
    assert (set(Path().iterdir()), Path("y-0.bin").read_bytes()) == (before, b"old")
