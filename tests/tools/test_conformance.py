"""The conformance command must tell a wrong answer from a refusal, and outlive a crash."""

import os
import signal
from types import SimpleNamespace

import pytest
import torch

from conformance.judge import judge
from conformance.verdicts import Outcome, Verdict
from conformance.worker import Worker


def entry(function):
    samples = [SimpleNamespace(input=torch.eye(n) + 1, args=(), kwargs={}) for n in (1, 2, 3)]
    return SimpleNamespace(name="", full_name="", op=function, sample_inputs=lambda *_: samples)


def wrong_in_one_sample(x):
    return x + (1e-3 if torch.compiler.is_exporting() and len(x) == 2 else 0)


@pytest.mark.parametrize(
    ("function", "outcome"),
    [
        (torch.relu, Outcome.passed),
        (torch.linalg.inv, Outcome.refused),
        (wrong_in_one_sample, Outcome.wrong),
        (lambda x: x + 1 if len(x) < 3 or x.sum() > 0 else x, Outcome.unexported),
        (lambda x: wrong_in_one_sample(x) if len(x) < 3 or x.sum() > 0 else x, Outcome.wrong),
    ],
)
def test_outcomes(function, outcome):
    assert judge(entry(function), torch.float32).outcome == outcome


def test_a_crash_costs_one_entry():
    def answer(dies):
        return os.kill(os.getpid(), signal.SIGKILL) if dies else Verdict(Outcome.passed)

    worker = Worker(answer)
    outcomes = [worker.ask(dies).outcome for dies in (False, True, False)]
    worker.stop()
    assert outcomes == [Outcome.passed, Outcome.crashed, Outcome.passed]
