"""The conformance command must tell a wrong answer from a refusal, and outlive a crash."""

import os
import signal
from types import SimpleNamespace

import pytest
import torch

from conformance.check import check_entry
from conformance.verdicts import Outcome, Verdict, run


def entry(function):
    samples = [SimpleNamespace(input=torch.eye(n) + 1, args=(), kwargs={}) for n in (1, 2, 3)]
    return SimpleNamespace(name="", full_name="", op=function, sample_inputs=lambda *_: samples)


def wrong_in_one_sample(x):
    return x + (1e-3 if torch.compiler.is_exporting() and len(x) == 2 else 0)


@pytest.mark.parametrize(
    ("function", "outcome"),
    [
        (torch.relu, Outcome.passed),
        (torch.special.airy_ai, Outcome.refused),
        (wrong_in_one_sample, Outcome.wrong),
        (lambda x: x + 1 if len(x) < 3 or x.sum() > 0 else x, Outcome.unexported),
        (lambda x: wrong_in_one_sample(x) if len(x) < 3 or x.sum() > 0 else x, Outcome.wrong),
    ],
)
def test_outcomes(function, outcome):
    assert check_entry(entry(function), torch.float32).outcome == outcome


def dies_in_int64(name, dtype):
    return os.kill(os.getpid(), signal.SIGKILL) if dtype == "int64" else Verdict(Outcome.passed)


def refuses(name, dtype):
    return Verdict(Outcome.refused)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_crash_costs_one_entry_and_only_that_is_resumed(tmp_path):
    chosen = [("max.binary", dtype) for dtype in ("float32", "int64", "bool")]
    first = run(dies_in_int64, chosen, tmp_path, resume=False)
    assert [x.outcome for x in first.values()] == ["passed", "crashed", "passed"]
    second = run(refuses, chosen, tmp_path, resume=True)
    assert [x.outcome for x in second.values()] == ["passed", "refused", "passed"]
