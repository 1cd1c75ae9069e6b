"""The check that `compile` makes: it refuses wrong answers, and only those."""

import math

import numpy as np
import pytest
import torch
from checking import Function
from stages import captured
from torch import nn

import castiron
from castiron import _pipeline
from castiron._answers import TOLERANCE, error
from castiron._capture.sources import copy_module
from castiron._prepare import Prepared
from castiron._verify import reference
from castiron._verify.float64 import run_in_float64
from castiron._verify.repeats import fingerprint


def substitute(monkeypatch, graph):
    def prepare(methods, *_):
        return {name: Prepared(x, x.graph, graph) for name, x in methods.items()}

    monkeypatch.setattr(_pipeline, "prepare", prepare)


def compile_with_fault(monkeypatch, right, wrong, x, **options):
    """Compile `right`, with a compiler that turns it into `wrong`."""
    substitute(monkeypatch, captured(wrong, x).graph)
    return castiron.compile(Function(right), (x,), **options)


BOXES_AND_SCORES = torch.tensor([500.0, 1.0])[:, None]
FAULTS = {
    "slightly off": (lambda x: x * 2, lambda x: x * 2.001),
    "a later output": (lambda x: (x + 1, x + 2), lambda x: (x + 1, x + 3)),
    "a small channel": (
        lambda x: x * BOXES_AND_SCORES,
        lambda x: x * torch.tensor([500.0, 1.01])[:, None],
    ),
    "a lost NaN": (lambda x: x.sqrt(), lambda x: x.relu().sqrt()),
    "a new NaN": (lambda x: x.relu().sqrt(), lambda x: x.sqrt()),
    "an index": (lambda x: x.exp().argmax(2), lambda x: x.exp().argmin(2)),
    "a boolean": (lambda x: x.exp() > 1, lambda x: x.exp() > 1.5),
    "a changed input": (lambda x: x.mul_(2) * 0, lambda x: x.mul_(3) * 0),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_caught(fault, monkeypatch):
    with pytest.raises(castiron.VerifyError, match="differ from PyTorch's"):
        compile_with_fault(monkeypatch, *FAULTS[fault], torch.randn(1, 2, 40))


def test_a_fault_is_caught_for_a_target_that_cannot_run_here(monkeypatch):
    with pytest.raises(castiron.VerifyError):
        target = ["aarch64" if _pipeline.targets.native().architecture == "x86_64" else "x86_64-v3"]
        compile_with_fault(monkeypatch, *FAULTS["slightly off"], torch.randn(3), target=target)


def test_the_check_can_be_turned_off(monkeypatch):
    x = torch.ones(3)
    program = compile_with_fault(monkeypatch, lambda x: x * 2, lambda x: x * 3, x, verify=False)
    assert program(x).tolist() == [3] * 3


def test_an_ill_conditioned_model_is_accepted():
    weight, x = torch.randn(16, 300), torch.randn(8, 300)
    weight -= weight.mean(1, keepdim=True)
    model = Function(lambda x: (x + 1e4) @ weight.T)
    program = castiron.compile(model, (x,))
    assert error(program(x).numpy(), model(x).numpy()) > TOLERANCE


def test_large_layers_run_in_float64_without_being_kept_in_it():
    model = nn.Sequential(
        nn.Embedding(1024, 1024), nn.Linear(1024, 1024, False), nn.Linear(1024, 1024)
    )
    tokens = torch.randint(1024, (2, 3))
    got, _ = run_in_float64(model, ((tokens,), {}))
    assert {x.dtype for x in model.parameters()} == {torch.float32}
    assert error(got.numpy(), model.double()(tokens).detach().numpy()) < 1e-12


def test_an_argmax_may_differ_at_a_tie():
    """Each score is the same sum in another order, so rounding alone picks the winner.

    The sums are long, since PyTorch may add short ones in castiron's own order.
    """
    terms = torch.randn(1400)
    weight = torch.stack([terms[torch.randperm(1400)] for _ in range(24)])
    model, x = Function(lambda x: (x @ weight.T).argmax(1)), torch.rand(64, 1).repeat(1, 1400)
    assert not castiron.compile(model, (x,))(x).equal(model(x))


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.total = nn.Buffer(torch.zeros(2))

    def forward(self, x):
        return self.total.add_(x) * 1


def test_the_check_leaves_no_trace_in_the_state():
    program = castiron.compile(Counter().eval(), (torch.ones(2),))
    assert [program(torch.ones(2)).tolist() for _ in range(2)] == [[1, 1], [2, 2]]


def test_an_exported_graph_that_keeps_nothing_runs_once_in_pytorch(monkeypatch):
    runs, run = [], reference._run_eagerly
    monkeypatch.setattr(reference, "_run_eagerly", lambda *given: runs.append(1) or run(*given))
    model, x = nn.Sequential(nn.BatchNorm1d(3), nn.ReLU(inplace=True)).eval(), torch.randn(2, 3)
    castiron.compile(torch.export.export(model, (x,)))
    assert len(runs) == 1
    castiron.compile(model, (x,))  # its Python code might remember the first call
    assert len(runs) == 3


def test_a_program_is_called_twice_even_if_pytorch_is_not(monkeypatch):
    x = torch.ones(2)
    substitute(monkeypatch, captured(Counter().eval(), x).graph)
    with pytest.raises(castiron.VerifyError, match="in a second call"):
        castiron.compile(torch.export.export(Function(lambda x: x * 1), (x,)))


@torch.library.custom_op("verify_test::opaque", mutates_args=())
def opaque(x: torch.Tensor) -> torch.Tensor:
    return x.clone()


opaque.register_fake(torch.empty_like)


class Holder(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.body, self.mean, self.variance = (
            body,
            nn.Buffer(torch.zeros(2)),
            nn.Buffer(torch.ones(2)),
        )

    def forward(self, x):
        return self.body(self, x)


TRACES = {
    "a write through a view": lambda m, x: m.mean[:1].add_(1) + x,
    "a write that changes nothing this time": lambda m, x: m.mean.add_(x[0] * 0) + x,
    "a write that keeps the version": lambda m, x: torch.native_batch_norm(
        x, None, None, m.mean, m.variance, True, 0.1, 1e-5
    )[0],
    "random numbers": lambda m, x: x + torch.rand(2),
    "a custom operator": lambda m, x: opaque(x),
}


@pytest.mark.parametrize("trace", TRACES)
def test_a_call_that_may_leave_a_trace_is_not_taken_to_repeat(trace):
    x = torch.randn(3, 2)
    model = copy_module(torch.export.export(Holder(TRACES[trace]), (x,)).module())
    before = fingerprint(model)
    model(x)
    assert (before is None) == (trace == "a custom operator")
    assert before is None or before != fingerprint(model)


@pytest.mark.parametrize(
    ("got", "want", "expected"),
    [
        ([1.0, 4.5], [1.0, 4.0], 0.125),
        ([math.nan, math.inf, 2.0], [math.nan, math.inf, 2.0], 0),
        ([-math.inf], [math.inf], math.inf),
        ([1e-30], [0.0], math.inf),
        ([1.0], [[1.0]], math.inf),
        ([1000001], [1000000], math.inf),
    ],
)
def test_the_error_of_an_answer(got, want, expected):
    assert error(np.array(got), np.array(want)) == expected


def test_strict_math_is_turned_on_where_only_it_is_right(caplog):
    conv, x = torch.nn.Conv2d(32, 32, 3, padding=1).eval(), torch.randn(1, 32, 24, 24)
    x[0, 0, 5, 5] = torch.nan  # Winograd would spread this over its whole patch
    assert castiron.compile(conv, (x,))(x).isnan().sum() == 32 * 9
    assert "Only strict_math" in caplog.text
