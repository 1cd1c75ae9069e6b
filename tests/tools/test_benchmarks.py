"""The benchmark's own logic, with small NumPy functions as the engines."""

import os
import signal
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pytest

from benchmarks.answers import Answers
from benchmarks.comparison import Candidate, Outcome, compare, fastest_peer, speed_up
from benchmarks.report import Report, Row
from benchmarks.results import select
from harness.machine import Setup

Function = Callable[[np.ndarray], object]

SETUP = Setup("a CPU", "native", {})
X = np.linspace(1, 2, 8, dtype=np.float32)
DOUBLED = Answers([X], [2 * X], own_errors=[0.0])


def right(path: Path, threads: int) -> Function:
    def run(x: np.ndarray) -> np.ndarray:
        time.sleep(0.002)
        return 2 * x

    return run


def fast_but_wrong(path: Path, threads: int) -> Function:
    return lambda x: 2.001 * x


def crashing(path: Path, threads: int) -> Function:
    return lambda x: os.kill(os.getpid(), signal.SIGKILL)


def failing_once_timed(path: Path, threads: int) -> Function:
    calls = iter(range(50))
    return lambda x: 2 * x if next(calls, None) is not None else 1 / 0


@pytest.fixture(scope="module")
def outcomes() -> list[Outcome]:
    loaders = {
        "executorch": crashing,
        "onnxruntime": fast_but_wrong,
        "openvino": right,
        "ncnn": failing_once_timed,
        "castiron": right,
    }
    candidates = [Candidate(engine, "file", load, Path()) for engine, load in loaders.items()]
    return compare(candidates, DOUBLED, [min(os.sched_getaffinity(0))], seconds=0)


def test_only_a_correct_peer_is_the_baseline(outcomes: list[Outcome]) -> None:
    _, wrong, correct, _, ours = outcomes
    assert wrong.failure == "wrong result"
    assert wrong.error == pytest.approx(5e-4, rel=0.01)
    assert fastest_peer(outcomes) is correct
    assert speed_up(outcomes) == correct.median / ours.median


def test_failures_are_reported_and_the_run_goes_on(outcomes: list[Outcome]) -> None:
    report = Report(SETUP, [Row("model", 1, outcomes, 50.0, 50.0)])
    markdown = "\n".join(report.to_markdown())
    assert "ExecuTorch + XNNPACK from file: fails to run (`crashed with SIGKILL`)" in markdown
    assert "ncnn from file: fails to run (`ZeroDivisionError: division by zero`)" in markdown
    [row] = report.to_record()["rows"]
    assert [o["engine"] for o in row["outcomes"] if o["calls"]] == ["openvino", "castiron"]


def test_the_mean_takes_each_peers_faster_route_and_admits_missing_models() -> None:
    def row(ours: Outcome, *routes: float) -> Row:
        peers = [Outcome("openvino", "file", [seconds]) for seconds in routes]
        return Row("model", 2, [*peers, ours], 50.0, 50.0)

    rows = [
        row(Outcome("castiron", "iron", [0.01]), 0.03, 0.02),
        row(Outcome("castiron", "iron", [0.01]), 0.08, 0.09),
        row(Outcome("castiron", "iron", failure="wrong result"), 0.05),
    ]
    lines = "\n".join(Report(SETUP, rows).to_markdown()).splitlines()
    [mean] = [line for line in lines if "geometric mean (2 of 3)" in line]
    assert "4.00x" in mean


def test_the_summary_names_the_fastest_peer_for_each_count_of_threads() -> None:
    def row(model: str, threads: int, ncnn: float) -> Row:
        times = {"ncnn": ncnn, "mnn": 0.04, "castiron": 0.01}
        return Row(model, threads, [Outcome(x, "file", [times[x]]) for x in times], 50.0, 50.0)

    rows = [row("a", 1, 0.01), row("a", 2, 0.09), row("b", 1, 0.09), row("b", 2, 0.09)]
    report = Report(SETUP, rows)
    _, _, a, _, means = (" ".join(x.replace("|", "").split()) for x in report.summary().split("\n"))
    assert a == "a ncnn 10.0 10.0 1.00x MNN 40.0 10.0 4.00x"
    assert means == "geometric mean 2.00x 4.00x"
    assert report.mean_of(["a"])[0].endswith("1.00x on 1 thread and 4.00x on 2 threads.")
    assert report.mean_of(["a", "c"]) == []


def test_an_ill_conditioned_output_is_allowed_ten_times_its_own_error() -> None:
    answers = Answers([X], [X, X], own_errors=[0.0, 1e-4])
    assert answers.check([X, X * 1.0009])[0]
    assert not answers.check([X, X * 1.0011])[0]
    assert not answers.check([X * 1.0009, X])[0]
    assert not answers.check([X])[0]


def test_results_are_selected_by_path() -> None:
    result = ("a", {"boxes": "b", "features": ["c", "d"]})
    assert select(result, None) == ["a", "b", "c", "d"]
    assert select(result, ["1.features", "0"]) == ["c", "d", "a"]
