"""The start-up, batch and chart commands, with small NumPy functions as the engines."""

import json
import os
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

import castiron
from benchmarks import batch, chart, startup
from benchmarks.answers import Answers
from benchmarks.comparison import Candidate, Outcome, compare
from benchmarks.engines import ENGINES, OURS
from benchmarks.report import Report, Row
from benchmarks.startup import Starts
from harness.machine import Setup
from tools.test_benchmarks import DOUBLED, X, right

CPUS = [min(os.sched_getaffinity(0))]


def test_a_start_counts_only_with_the_right_answer(tmp_path):
    for name, module in (("right", torch.nn.ReLU()), ("wrong", torch.nn.Tanh())):
        castiron.compile(module.eval(), (X,), verify=False).save(tmp_path / name)
    candidates = [
        Candidate(OURS, name, ENGINES[OURS].load, tmp_path / name)
        for name in ("right", "wrong", "missing")
    ]
    good, wrong, missing = startup.measure(candidates, Answers([X], [X], [0.0]), CPUS, count=1)
    assert len(good.seconds) == 1
    # This process holds torch, and the measured one must not be charged for that.
    assert 10e6 < good.peak[0] < 150e6
    assert (wrong.failure, wrong.seconds) == ("wrong result", [])
    assert "LoadError" in missing.detail


def test_only_a_peer_far_behind_another_peer_stops_starting():
    row = [
        Starts("ncnn", "best", [9.0, 1.0]),
        Starts("executorch", "far", [3.0, 3.0]),
        Starts("executorch", "not yet counted", [3.0]),
        Starts("openvino", "unlucky", [1.2, 9.0, 9.0, 9.0]),
        Starts("openvino", "behind, briefly", [2.0] * 3),
        Starts("openvino", "behind", [2.0] * 4),
        Starts(OURS, "slow", [9.0] * 4),
        Starts(OURS, "quick", [0.1] * 4),
    ]
    assert [x.route for x in row if startup.is_far_behind(x, row)] == ["far", "behind"]


def test_a_peer_is_credited_with_its_best_route_for_each_figure():
    row = [
        Starts("openvino", "ir", [0.8], [200_000_000]),
        Starts("openvino", "ir, cached", [0.4], [300_000_000]),
        Starts("ncnn", "pnnx", failure="wrong result"),
        Starts(OURS, "iron", [0.1, 0.2, 0.9], [250_000_000] * 3),
    ]
    lines = " ".join(" ".join(startup.to_markdown({"net": row})).split())
    assert "| net | **400** | wrong result | 200 | 2.00x |" in lines
    assert "| net | **200** | wrong result | 250 | 0.80x |" in lines


def test_a_batch_is_checked_against_its_own_answers_and_timed_by_item():
    many = np.stack([X, -X])
    candidate = Candidate(OURS, "single", right, Path())
    single = batch.one_by_one(candidate, Answers([many], [2 * many], [0.0]))
    wrong = replace(candidate, route="batch", answers=Answers([many], [2 * many[::-1]], [0.0]))
    outcomes = compare([single, wrong], DOUBLED, CPUS, seconds=0)
    assert "batch: wrong result" in batch.Row.of("net", 1, *outcomes, batch=2).cells()[-1]

    outcomes = Outcome(OURS, "single", [0.080]), Outcome(OURS, "batch", [0.072])
    assert batch.Row.of("net", 1, *outcomes, batch=8).cells()[2:] == ["10.00", "9.00", "0.90"]


def saved_report(path, cpu="a $CPU$ <b>"):
    def row(model, ours):
        return Row(model, 1, [Outcome("ncnn", "pnnx", [1.0]), ours], 50.0, 50.0)

    rows = [
        row("wins", Outcome(OURS, "iron", [0.5])),
        row("loses", Outcome(OURS, "iron", [1.25])),
        row("fails", Outcome(OURS, "iron", failure="wrong result")),
    ]
    path.write_text(json.dumps(Report(Setup(cpu, "native", {}), rows).to_record()))
    return path


def test_the_chart_shows_losses_and_failures(tmp_path):
    [axes] = chart.draw([chart.Panel.read(saved_report(tmp_path / "speed.json"))]).axes
    win, loss, _ = axes.patches
    assert (win.get_height(), loss.get_height()) == (2.0, 0.8)
    assert win.get_facecolor() != loss.get_facecolor()
    assert axes.texts[2].get_text() == "no result"
    assert list(axes.lines[0].get_ydata()) == [1, 1]
    assert "a $CPU$ <b>" in axes.get_xlabel()


def test_the_chart_refuses_to_mix_machines(tmp_path, monkeypatch):
    reports = [str(saved_report(tmp_path / name, cpu=name)) for name in ("one", "other")]
    monkeypatch.setattr(sys, "argv", ["chart", *reports, "-o", str(tmp_path / "chart.svg")])
    with pytest.raises(SystemExit, match="same CPU"):
        chart.main()
