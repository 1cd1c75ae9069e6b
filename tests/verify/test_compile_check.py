"""The check that `compile` makes: it refuses wrong answers, and only those."""

import numpy as np
import pytest
import torch
from checking import Function
from stages import captured
from torch import nn

import castiron
from castiron._driver import pipeline
from castiron._frontends.torch.float64 import run_in_float64
from castiron._quantise.prepared import Prepared
from castiron._reference.answers import TOLERANCE, error


def substitute(monkeypatch, graph):
    def prepare(_, methods, *others):
        return {name: Prepared(x, x.graph, graph) for name, x in methods.items()}

    monkeypatch.setattr(pipeline, "prepare", prepare)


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
        target = ["aarch64" if pipeline.targets.native().architecture == "x86_64" else "x86_64-v3"]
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


ROWS = torch.arange(120.0).reshape(60, 2)
PICKS = {
    "topk": lambda x: x.topk(5).indices,
    "the least, unsorted": lambda x: x.topk(5, largest=False, sorted=False).indices,
    "argsort": lambda x: x.argsort(descending=True)[:5],
    "kthvalue": lambda x: x.kthvalue(7, keepdim=True).indices,
    "median": lambda x: x.median(0, keepdim=True).indices,
    "mode": lambda x: x.mode(keepdim=True).indices,
    "in a branch": lambda x: torch.cond(x[0] > 0, PICKS["topk"], lambda x: (-x).topk(5)[1], [x]),
    "integers": lambda x: (x * 0).long().topk(5).indices,
}


@pytest.mark.parametrize("pick", PICKS)
def test_any_use_of_tied_scores_is_accepted(pick):
    x, model = torch.zeros(60), Function(lambda x: ROWS[PICKS[pick](x + 1)].cumsum(0))
    program = castiron.compile(model, (x,))
    if pick in ("topk", "integers"):
        assert program(x).equal(ROWS[:5].cumsum(0))
    if pick in ("topk", "argsort", "kthvalue", "median"):
        x = torch.randperm(60).float()
        assert program(x).equal(model(x))


def test_a_fault_behind_scores_that_always_tie_is_caught(monkeypatch):
    def picking(factor):
        return lambda x: ROWS[(x * 0).topk(5).indices] * factor

    with pytest.raises(castiron.VerifyError, match="on the example inputs"):
        compile_with_fault(monkeypatch, picking(1.0), picking(1.001), torch.zeros(60))


def saturating(gain=1.0):
    """Its logits are in the hundreds, so few results are neither 0 nor 1."""
    torch.manual_seed(0)
    first, second = torch.randn(32, 3, 3, 3) / 9, torch.randn(8, 32, 3, 3) / 9
    convolve = nn.functional.conv2d
    return lambda x: (convolve(convolve(x, first).relu(), second) * gain).sigmoid()


@pytest.mark.parametrize("dtype", [torch.float32, torch.uint8])
def test_a_saturated_sigmoid_needs_no_strict_math(dtype, caplog):
    function, x = saturating(8), (torch.rand(1, 3, 24, 24) * 255).to(dtype)
    castiron.compile(Function(lambda x: function(x.float())), (x,))
    assert "strict_math" not in caplog.text


def test_a_fault_before_a_saturated_sigmoid_is_caught(monkeypatch):
    right, wrong, x = saturating(), saturating(1.002), torch.rand(1, 3, 24, 24) * 255
    with pytest.raises(castiron.VerifyError, match="on the example inputs"):
        compile_with_fault(monkeypatch, right, wrong, x)


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.total = nn.Buffer(torch.zeros(2))

    def forward(self, x):
        return self.total.add_(x) * 1


def test_the_check_leaves_no_trace_in_the_state():
    program = castiron.compile(Counter().eval(), (torch.ones(2),))
    assert [program(torch.ones(2)).tolist() for _ in range(2)] == [[1, 1], [2, 2]]


def test_a_program_that_remembers_what_the_model_does_not_is_refused(monkeypatch):
    x = torch.ones(2)
    substitute(monkeypatch, captured(Counter().eval(), x).graph)
    with pytest.raises(castiron.VerifyError, match="in a later call"):
        castiron.compile(torch.export.export(Function(lambda x: x * 1), (x,)))


TABLE = torch.arange(40.0).reshape(20, 2)
ONES = torch.ones(2, 12, dtype=torch.int64)
HIDDEN_BY_THE_EXAMPLE = {
    "zeros": (lambda x: x * 2, lambda x: x * 3, torch.zeros(2, 12)),
    "ones": (lambda x: x * x, lambda x: x * 1, torch.ones(2, 12)),
    "one token": (lambda x: TABLE[x], lambda x: TABLE[x.clamp_max(1)], ONES),
    "a full mask": (lambda x: x.cumsum(1), lambda x: (x * 0 + 1).cumsum(1), ONES),
    "no blank region": (lambda x: (x >= 0) * 1.0, lambda x: (x > 0) * 1.0, torch.randn(1, 3, 9, 9)),
    "small values": (lambda x: x * 2, lambda x: x.clamp(-6, 6) * 2, torch.randn(50)),
}


@pytest.mark.parametrize("example", HIDDEN_BY_THE_EXAMPLE)
def test_a_fault_that_the_example_hides_is_caught(example, monkeypatch):
    with pytest.raises(castiron.VerifyError, match=r"(?s)made-up inputs.*fault in castiron"):
        compile_with_fault(monkeypatch, *HIDDEN_BY_THE_EXAMPLE[example])


def checked(x):
    torch._assert_async((x.abs() < 1).all() & (x != 0).all(), "x is out of range")
    return x * 2


INVALID_PROBES = {
    "offsets": (
        lambda ids, offsets: nn.functional.embedding_bag(ids, TABLE, offsets),
        (torch.randint(20, (9,)), torch.tensor([0, 2, 2, 7])),
    ),
    "a check": (checked, (torch.rand(30) * 0.9 + 0.01,)),
    "a domain": (lambda x: x.acos().log(), (torch.rand(30) * 0.9,)),
    "a divisor": (lambda x, n: x // n, (torch.randint(99, (30,)), torch.randint(1, 9, (30,)))),
    "places written once": (
        lambda x, places: torch.zeros(8).scatter(0, places, x),
        (torch.randn(8), torch.randperm(8)),
    ),
    "equal scores": (lambda x: TABLE[x.topk(12).indices], (torch.randn(20),)),
}


@pytest.mark.parametrize("case", INVALID_PROBES)
def test_a_probe_that_is_no_valid_input_refuses_nothing(case):
    function, args = INVALID_PROBES[case]
    torch.testing.assert_close(castiron.compile(Function(function), args)(*args), function(*args))


def test_a_model_that_varies_by_itself_is_not_called_a_fault_in_castiron():
    model = Function(lambda x: x + np.random.default_rng().random())
    with pytest.raises(castiron.VerifyError, match="not deterministic") as failure:
        castiron.compile(model, (torch.ones(3),))
    assert "fault in castiron" not in str(failure.value)


def test_an_export_that_is_not_the_model_is_not_called_a_fault_in_castiron():
    model = Function(lambda x: x * (2 if torch.compiler.is_exporting() else 3))
    with pytest.raises(castiron.VerifyError, match="export's own program differs") as failure:
        castiron.compile(model, (torch.ones(3),))
    assert "fault in castiron" not in str(failure.value)


def test_strict_math_is_turned_on_where_only_it_is_right(caplog):
    x = 1e-40 * torch.randn(3, 20)  # denormals would flush to zero
    assert castiron.compile(Function(lambda x: x * 1e30), (x,))(x).equal(x * 1e30)
    assert "Only strict_math" in caplog.text
