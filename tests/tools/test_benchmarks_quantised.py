"""How the benchmarks judge, report and cache what is less than float32."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import pytest

import castiron
from benchmarks import agreement, files, int8, samples
from benchmarks.answers import LowPrecisionAnswers
from benchmarks.comparison import Outcome
from benchmarks.quantisers.decoding import after_last_layers
from benchmarks.report import Report, Row
from tools.test_benchmarks import SETUP

# Like a detector's: a channel of pixel coordinates, and one of probabilities.
DETECTIONS = np.stack([np.linspace(1, 640, 32), np.linspace(0.1, 0.9, 32)])[np.newaxis]
ROUGH = LowPrecisionAnswers([], [DETECTIONS], own_errors=[0.0])


def test_a_rough_answer_counts_and_its_noise_is_measured() -> None:
    assert ROUGH.check([1.1 * DETECTIONS]) == (True, pytest.approx(0.1))
    assert ROUGH.decibels([1.1 * DETECTIONS]) == pytest.approx(20)


@pytest.mark.parametrize("factors", [(1, 0), (1, np.nan), (-1, 1)])
def test_one_broken_channel_is_a_wrong_answer(factors: tuple[float, float]) -> None:
    assert not ROUGH.check([DETECTIONS * np.reshape(factors, (2, 1))])[0]


@pytest.mark.parametrize("got", [[], [DETECTIONS[0]], [DETECTIONS, DETECTIONS]])
def test_misshapen_results_are_a_wrong_answer(got: list[np.ndarray]) -> None:
    assert not ROUGH.check(got)[0]
    assert ROUGH.decibels(got) == -np.inf


def report(precision: str, not_measured: str | None = None) -> Report:
    outcomes = [
        Outcome("openvino", "slow", [0.05], error=0.1, decibels=30),
        Outcome("openvino", "fast", [0.03], error=0.2, decibels=21.5),
        Outcome("castiron", "iron", [0.02], error=0.0, decibels=np.inf),
    ]
    return Report(SETUP, [Row("model", 1, outcomes, 9, 9)], precision, not_measured)


def test_a_time_is_shown_with_the_noise_of_the_same_route() -> None:
    markdown = " ".join(report("int8").to_markdown())
    assert "**30.0**, 21.5 dB, 2.0e-01, fast" in markdown
    assert "1.50x" in markdown
    assert "dB" not in " ".join(report("float32").to_markdown())


def test_no_speed_up_is_given_where_it_would_mislead() -> None:
    unmeasured = report("bfloat16", "the CPU lacks it.")
    assert "not measured:** the CPU lacks it." in " ".join(unmeasured.to_markdown())
    assert "1.50x" not in " ".join(unmeasured.to_markdown())
    document = json.loads(json.dumps(unmeasured.to_record(), allow_nan=False))
    assert document["geometric_means"] == {"1": None}
    assert document["rows"][0]["speed_up"] is None


def test_int8_has_no_mean_speed_up_if_a_model_failed() -> None:
    def row(threads: int, seconds: list[float]) -> int8.Row:
        rounded = Outcome("castiron", "int8", seconds, failure=None if seconds else "wrong result")
        return int8.Row("net", threads, Outcome("castiron", "iron", [8.0]), rounded)

    text = int8.to_table([row(1, [4.0]), row(1, [1.0]), row(2, [4.0]), row(2, [])])
    (mean,) = (line for line in text.splitlines() if "geometric mean" in line)
    assert "4.00x" in mean and "wrong result" in text


def test_decoding_is_what_feeds_no_layer() -> None:
    parents = {
        "image": [],
        "conv 1": ["image"],
        "silu": ["conv 1"],
        "scores": ["silu"],
        "conv 2": ["silu"],
        "join": ["conv 2", "scores"],
    }
    found = after_last_layers(list(parents), parents.get, lambda node: node.startswith("conv"))
    assert found == ["scores", "join"]


def test_agreement_counts_top_classes_and_refuses_what_is_not_finite() -> None:
    want = np.array([[3.0, 0], [0, 4], [0, 0.01]])
    got = want + np.array([[0, 0], [0, 0], [0.05, 0]])
    found = agreement.score("castiron", "iron", got, want)
    assert (found.same_class, found.decibels) == (2, pytest.approx(40, abs=0.01))
    assert agreement.score("castiron", "iron", got * np.nan, want).failure == "wrong result"


def test_the_timed_input_is_not_calibrated_on() -> None:
    [timed] = samples.MODELS["mobilenetv2"].inputs(seed=1)
    calibration = samples.calibration("mobilenetv2", "int8")
    assert len({x.tobytes() for [x] in calibration} - {timed.numpy().tobytes()}) == 8


def test_a_compiled_file_is_reused_until_its_makings_change(
    tmp_path: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    source = tmp_path / "castiron" / "kernels" / "tile.h"
    source.parent.mkdir(parents=True)
    source.write_text("old")
    compiles = []
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(castiron, "__file__", str(tmp_path / "castiron" / "__init__.py"))
    monkeypatch.setattr(files, "in_child", lambda write, path: compiles.append(path))
    monkeypatch.setattr(files, "version", lambda package: "1")

    def compiles_again(target: str = "native", **options: Any) -> bool:
        compiles.clear()
        files.castiron_file("model", target, **options)
        return bool(compiles)

    assert compiles_again(calibration=[(DETECTIONS,)])
    assert not compiles_again(calibration=[(DETECTIONS.copy(),)])
    assert compiles_again(calibration=[(2 * DETECTIONS,)])
    assert compiles_again("aarch64", calibration=[(DETECTIONS,)])
    assert compiles_again(calibration=[(DETECTIONS,)], quantize="int8")
    source.write_text("new")
    assert compiles_again(calibration=[(DETECTIONS,)])
