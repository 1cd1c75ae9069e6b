"""The command for a real GPU, rehearsed on the emulator. It must fail when an answer is wrong."""

import json
import shutil
import sys

import numpy as np
import pytest
import torch

from gpu_check import archive, models
from gpu_check.__main__ import main
from gpu_check.results import COMPILED, EAGER, OURS, Results, Row, report

CASE = "fault-float32"


@pytest.fixture(scope="module")
def prepared(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gpu_check")
    choice = ["--cases", CASE, "--models", "tiny", "--batches", "2"]
    assert main(["prepare", str(folder), "--emulated", *choice]) == 0
    return folder


@pytest.fixture
def run(prepared, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    shutil.copytree(prepared, tmp_path, dirs_exist_ok=True)

    def run(*options):
        status = main(["run", str(tmp_path), *options])
        return status, json.loads((tmp_path / "results" / "results.json").read_text())

    return run


@pytest.mark.slow
def test_a_rehearsal_passes_each_stage_and_gives_no_times(run, tmp_path, capsys):
    status, results = run()
    assert (status, results["failures"], results["notes"]) == (0, [], [])
    assert {"primitive mma", CASE, "tiny-batch2"} <= set(results["passed"])
    printed = capsys.readouterr().out
    assert f"{OURS}; {'; '.join(EAGER)}; {COMPILED} took turns" in printed
    assert " ms" not in printed and "speed-up" not in printed
    (row,) = results["rows"]
    assert not (row["seconds"] or row["cold_seconds"] or row["warm_seconds"])
    assert not (tmp_path / "results" / "profiles.txt").read_text()


def test_a_wrong_answer_fails_the_run(run, tmp_path):
    for name, bias in ((CASE, "parts.linear.bias"), ("tiny", "1.bias")):
        (files := tmp_path / name).mkdir()
        archive.unpack(tmp_path / f"{name}.xz", files)
        state = dict(np.load(files / f"{name}.npz"))
        state[bias][3] += 0.05
        np.savez(files / f"{name}.npz", **state)
        archive.pack(tmp_path / f"{name}.xz", {x.name: x.read_bytes() for x in files.iterdir()})
    status, results = run("--stages", "kernels", "models")
    kernel, model = results["failures"]
    assert status == 1 and kernel.startswith(f"{CASE}: a lookup: ")
    assert model.startswith("tiny-batch2: result 0 has ")


def test_what_the_deadline_cuts_off_has_not_passed(run):
    status, results = run("--seconds", "0")
    assert status == 1 and not results["passed"]
    assert f"{CASE}: no time was left" in results["failures"]


def test_an_archive_spends_a_bit_on_each_weight_and_stores_equal_ones_once(tmp_path):
    random = np.random.default_rng(0)
    rows = random.choice([-1, 1], (256, 2048)) * random.random((256, 1))
    weights = rows.astype(np.float16).tobytes()
    files = {"odd": b"\xff" * 33, "empty": b"", "one": weights, "other": bytes(64) + weights}
    archive.pack(tmp_path / "archive", files)
    archive.unpack(tmp_path / "archive", tmp_path)
    assert {name: (tmp_path / name).read_bytes() for name in files} == files
    assert (tmp_path / "archive").stat().st_size < 1.1 * rows.size / 8


def test_large_channels_hide_no_fault_in_a_small_one():
    want = torch.randn(1, 2, 100) * torch.tensor([[640], [1e-3]])
    lost = want * torch.tensor([[1], [0]])
    assert max(models.decibels([lost, want * torch.nan], [want, want])) < 4


@pytest.mark.parametrize(
    ("change", "mean", "least"),
    [
        ({}, "met, at 2.000", "met, at 2.000"),
        ({"seconds": {OURS: 16, EAGER[1]: 2, COMPILED: 3}}, "missed, at 1.000", "missed, at 0.125"),
        ({"seconds": {OURS: 1, EAGER[0]: 9}}, "unknown", "unknown"),
        ({"is_right": False}, "unknown", "unknown"),
    ],
)
def test_targets_count_only_right_answers_against_the_faster_of_both_peers(change, mean, least):
    usual = {"is_right": True, "seconds": {OURS: 1, EAGER[0]: 3, COMPILED: 2}}
    rows = [Row("a", 1, **usual | change), *(Row(name, 1, **usual) for name in "bcdef")]
    text = " ".join(report(Results(False, rows), list("abcdef")).split())
    assert f"1.3 or more: {mean}" in text and f" 1 or more: {least}" in text
