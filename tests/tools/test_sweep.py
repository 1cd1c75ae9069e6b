"""The sweep keeps its outcomes apart, so that its counts can be trusted."""

import os
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from torch import Tensor, nn

import castiron
from benchmarks import scaling
from benchmarks.engines import PNNX, PTE
from benchmarks.models import MODELS
from harness import cache
from sweep import correctness, files, peer, race, report, timing, workloads
from sweep.catalogue import AUDIO, DRAWN, ENTRIES, HELD_OUT, TEXT, Entry
from sweep.records import PROFILE, Check, Outcome, Peer, Timing, folder_of

ENTRY = Entry("timm", "small")
CheckModel = Callable[[Callable[[Tensor], Tensor]], Check]


class Function(nn.Module):
    def __init__(self, function: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.function = function
        self.eval()

    def forward(self, x: Tensor) -> Tensor:
        return self.function(x)


@torch.library.custom_op("sweep_test::opaque", mutates_args=())
def opaque(x: Tensor) -> Tensor:
    return x + 1


opaque.register_fake(torch.empty_like)


def draw(seed: int) -> list[Tensor]:
    return [torch.randn(1, 8, generator=torch.Generator().manual_seed(seed))]


@pytest.fixture
def check_model(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> CheckModel:
    monkeypatch.setattr("sweep.records.root", lambda: tmp_path)
    # ONNX Runtime is no part of the test extra.
    monkeypatch.setattr(peer, "convert", lambda *_: Peer(failure="left out"))
    folder_of(ENTRY).mkdir(parents=True)

    def run(function: Callable[[Tensor], Tensor]) -> Check:
        monkeypatch.setattr(
            workloads, "build", lambda _: workloads.Workload(Function(function), draw)
        )
        correctness.run(ENTRY)
        check = Check.load(ENTRY)
        assert check
        return check

    return run


def test_the_list_has_a_hundred_different_models() -> None:
    assert len({entry.title for entry in ENTRIES}) == len(ENTRIES) >= 100


def test_the_held_out_models_are_new_and_varied() -> None:
    names = {entry.name for entry in HELD_OUT}
    assert len(names) == 20 and set(HELD_OUT).isdisjoint(DRAWN) and names.isdisjoint(MODELS)
    assert len(names.intersection(AUDIO)) == len(names.intersection(TEXT)) == 3
    # A change to the list must not draw them again.
    assert cache.digest(*sorted(names)) == "90975dd79bee2e44"


def test_a_pass_is_profiled_timed_and_reported(
    check_model: CheckModel, monkeypatch: pytest.MonkeyPatch
) -> None:
    check = check_model(torch.sigmoid)
    assert check.outcome == Outcome.PASSES
    assert check.error < 1e-5 < check.contrast
    assert "sigmoid" in (folder_of(ENTRY) / PROFILE).read_text()

    monkeypatch.setattr(timing, "SECONDS", 0)
    monkeypatch.setattr(os, "sched_setaffinity", lambda *_: None)
    timing.run(ENTRY)
    assert Timing.load(ENTRY).speed_up is None
    Timing(castiron=0.002, onnxruntime=0.005).save(ENTRY)
    text = " ".join(report.page([ENTRY]).split())
    assert "1 (100%) compile" in text
    assert "geometric mean is 2.50" in text


def test_a_refusal_names_the_operator(check_model: CheckModel) -> None:
    check = check_model(lambda x: opaque(x))
    assert check.outcome == Outcome.REFUSED
    assert "sweep_test.opaque" in check.detail
    assert "0 (0%) compile" in " ".join(report.page([ENTRY]).split())


def test_a_fault_of_the_compiler_is_not_a_refusal(
    check_model: CheckModel, monkeypatch: pytest.MonkeyPatch
) -> None:
    def fail(*_: object) -> None:
        raise castiron.InternalError("A pass", "KeyError")

    monkeypatch.setattr(castiron, "compile", fail)
    assert check_model(torch.neg).outcome == Outcome.CRASHED


def test_an_export_failure_is_not_a_refusal(check_model: CheckModel) -> None:
    assert check_model(lambda x: x if x.sum() > 0 else -x).outcome == Outcome.EXPORT_FAILS


def test_a_program_that_is_right_only_on_the_example_is_wrong(
    check_model: CheckModel, monkeypatch: pytest.MonkeyPatch
) -> None:
    (example,) = draw(0)
    assert example.max() != draw(1)[0].max()
    peak = example.max().item()
    baked = castiron.compile(Function(lambda x: x - peak), (example,))
    monkeypatch.setattr(castiron, "compile", lambda *_: baked)
    assert check_model(lambda x: x - x.max()).outcome == Outcome.WRONG


def test_scaling_tells_linear_growth_from_quadratic() -> None:
    measurements = [scaling.Measurement(n, {"a": 3 * n, "b": n * n}, 0) for n in (64, 128, 640)]
    assert scaling.exponent(measurements, "a") == pytest.approx(1)
    assert scaling.exponent(measurements, "b") == pytest.approx(2)


@pytest.mark.slow
def test_scaling_times_every_stage_of_the_real_compile() -> None:
    threads = torch.get_num_threads()
    try:
        seconds = scaling.measure(4).seconds
    finally:
        torch.set_num_threads(threads)
    total = seconds.pop("all")
    assert seconds.keys() == scaling._STAGES.keys()
    assert 0.7 * total < sum(seconds.values()) <= total


def spin(*_: object) -> None:
    while True:
        pass


def refuse(*_: object) -> None:
    raise ValueError("no such operator")


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_the_race_tells_why_a_peer_has_no_file(
    tmp_path: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    monkeypatch.setattr("sweep.records.root", lambda: tmp_path)
    monkeypatch.setattr(workloads, "build", lambda _: workloads.Workload(Function(torch.neg), draw))
    monkeypatch.setattr(files, "CONVERSION_CPU_SECONDS", 1)
    [compilation] = files.compilations([ENTRY], "native", reuse=False).values()
    files.conversion(ENTRY, replace(PTE, convert=spin)).run()
    files.conversion(ENTRY, replace(PNNX, convert=refuse)).run()
    engines = ["executorch", "ncnn", "openvino"]
    assert [x.failure for x in race.candidates_for(ENTRY, engines, "native", compilation)] == [
        "out of time",
        "fails to convert",
        "fails to convert",
    ]


def test_the_race_calls_a_model_that_takes_keywords(
    tmp_path: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    monkeypatch.setattr("sweep.records.root", lambda: tmp_path)
    [compilation] = files.compilations([ENTRY], "native", reuse=False).values()
    monkeypatch.setattr(
        workloads, "build", lambda _: workloads.Workload(Function(torch.neg), draw, ("x",))
    )
    compilation.folder.mkdir(parents=True)
    compilation.write(ENTRY, compilation.folder)
    [ours] = race.candidates_for(ENTRY, ["castiron"], "native", compilation)
    [x] = draw(5)
    [y] = ours.load(ours.path, 1)(x.numpy())
    assert torch.equal(torch.as_tensor(y), -x)
