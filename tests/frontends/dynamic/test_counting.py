"""Operators that count, and sizes from data for which the model states no bound."""

import re

import pytest
import torch

from castiron import InputError, RunError
from frontends.dynamic.sizing import agrees, compiled
from frontends.operators.together import check_all


def test_counts_decide_sizes():
    def function(x, counts):
        runs = counts.unique_consecutive(return_inverse=True, return_counts=True)
        rows = torch.stack([counts % 2, counts % 3, counts // 9], 1)
        return (
            x.repeat_interleave(counts, 0) * 2,
            torch.repeat_interleave(counts.int()),
            counts.bincount(),
            counts.to(torch.uint8).bincount(x[:, 0], minlength=6),
            runs,
            rows.unique(dim=0, return_inverse=True, return_counts=True),
            rows.T.unique_consecutive(dim=-1, return_counts=True),
        )

    length = torch.export.Dim("length", min=0, max=40)
    example = torch.randn(5, 3), torch.tensor([1, 2, 2, 0, 4])
    program = compiled(function, *example, dims=({0: length}, {0: length}), verify=True)
    for counts in ([0, 0, 0], [7], [3, 3, 0, 0, 200, 9, 3, 1, 12, 12], [*range(40)]):
        agrees(program, function, torch.randn(len(counts), 3), torch.tensor(counts))
    with pytest.raises(InputError, match="no negative count"):
        program(torch.randn(2, 3), torch.tensor([3, -1]))


def test_a_size_without_a_bound_gets_one_that_its_tensors_afford(caplog):
    def function(durations):
        frames = torch.arange(durations.sum(1).max().item())
        return (frames[:, None] - frames).abs().sum(1)

    program = compiled(function, torch.tensor([[1, 2], [4, 3]]), verify=True)
    note = re.search(r"\w+.py:\d+\): .* up to (\d+),.*torch._check", caplog.text)
    limit, large = int(note[1]), torch.tensor([[1, 2], [900, 3]])
    assert 1000 < limit < 20_000
    assert len(program(torch.tensor([[0, 0], [0, 0]]))) == 0
    assert torch.equal(program(large), function(large))
    with pytest.raises(RunError, match=rf"\w+.py:\d+.*0\.\.{limit}.*torch._check"):
        program(torch.tensor([[limit, 1], [0, 0]]))


def test_a_stated_bound_or_size_is_kept(caplog):
    def function(x, counts):
        repeated = x.repeat_interleave(counts)
        torch._check(repeated.shape[0] <= 9)
        return repeated, x.repeat_interleave(counts % 2 + 1, output_size=4)

    program = compiled(function, x := torch.randn(3), torch.tensor([2, 1, 0]))
    assert not caplog.text
    agrees(program, function, x, torch.tensor([0, 9, 0]))
    for counts, message in (([0, 9, 2], "<= 9"), ([1, 1, 1], "add up to 4")):
        with pytest.raises(InputError, match=message):
            program(x, torch.tensor(counts))


def test_histograms():
    """Tenths lie on the edges, where the order of the arithmetic chooses the bin."""
    x = torch.cat([torch.arange(-30, 31) / 10, torch.randn(200)])
    edges, gaps = torch.tensor([-2, -0.3, 0, 0.1, 3]), torch.tensor([torch.nan, torch.inf, 1.0])
    functions = {
        "own range": lambda x, _: x.histc(7),
        "tenths": lambda x, _: x.histc(30, -1.3, 1.7),
        "float64": lambda x, _: x.double().histc(60, -3, 3),
        "constant": lambda x, _: (x * 0 + 2).histc(4),
        "not finite": lambda _, gaps: gaps.histc(3, 0, 1),
        "edges": lambda x, _: tuple(x.histogram(edges, weight=x.abs(), density=True)),
        "even": lambda x, _: tuple(x.histogram(8, range=(-2, 2))),
    }
    check_all(functions, x, gaps)
