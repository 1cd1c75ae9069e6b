"""Calls of several clones that run in step get the bits of calls that are made alone."""

import copy

import numpy as np
import pytest
import torch
from torch import nn

import castiron
from castiron._runtime.batch import Batcher
from castiron._runtime.program import poison


class Stepping(nn.Module):
    """Its widths leave part of a group, of a panel and of a vector, and give several tasks."""

    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(200, 1301), nn.Linear(1301, 200)
        self.register_buffer("memory", torch.zeros(1, 200))

    def forward(self, x):
        mixed = x.sum(0, keepdim=True) + self.memory
        self.memory.copy_(mixed + self.down(self.up(mixed).tanh()))
        return x * self.memory


class Branching(nn.Module):
    def forward(self, x, rows):
        y = torch.cond(x.sum() > 0, lambda x: x.softmax(0), lambda x: x.cumsum(0), (x,))
        return y[rows], y[y > 0.1]


def run_both_ways(program, rounds, threads):
    batcher, count = Batcher(program.clone(threads=threads)), max(map(len, rounds))
    pairs = [(batcher.clone(), program.clone()) for _ in range(count)]
    for arguments in rounds:
        some = pairs[-len(arguments) :]
        for clone, _ in pairs:
            poison(clone)
        results = batcher.run([(x, given) for (x, _), given in zip(some, arguments, strict=True)])
        for (_, alone), given, got in zip(some, arguments, results, strict=True):
            np.testing.assert_equal(got, alone(*given))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"quantize": "w4"},
        pytest.param({"quantize": "w8"}, marks=pytest.mark.slow),
        pytest.param({"quantize": "int8-dynamic"}, marks=pytest.mark.slow),
        pytest.param({"precision": "float16"}, marks=pytest.mark.slow),
        pytest.param({"precision": "bfloat16"}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_a_batch_has_the_bits_of_single_calls(options):
    torch.manual_seed(0)
    sizes = ({0: torch.export.Dim("rows", max=400)},)
    example = (torch.rand(3, 200),)
    program = castiron.compile(Stepping().eval(), example, dynamic_shapes=sizes, **options)
    random = np.random.default_rng(0)

    def arguments():
        return (random.standard_t(2, (random.integers(1, 400), 200)).astype(np.float32) / 20,)

    for threads in (1, 2, 7):
        rounds = [[arguments() for _ in range(count)] for count in (2, 1, 5, 16, 3, 35)]
        run_both_ways(program, rounds, threads)


def test_calls_may_branch_apart_and_a_fault_fails_the_batch():
    program = castiron.compile(Branching().eval(), (torch.rand(9), torch.tensor([1, 2])))
    random, rows = np.random.default_rng(0), np.array([8, 0])
    calls = [(random.standard_normal(9, np.float32), rows) for _ in range(9)]
    assert len({x.sum() > 0 for x, _ in calls}) == 2
    run_both_ways(program, [calls], 2)

    batcher = Batcher(program)
    host, other = batcher.clone(), batcher.clone()
    with pytest.raises(castiron.RunError, match="out of range"):
        batcher.run([(host, calls[0]), (other, (calls[1][0], rows + 1))])
    with pytest.raises(castiron.InputError, match="an arena of its own"):
        batcher.run([(other, calls[0]), (other, calls[1])])
    with pytest.raises(castiron.InputError, match="clones of its host"):
        batcher.run([(host, calls[0]), (copy.copy(program), calls[1])])
    np.testing.assert_equal(host(*calls[2]), program(*calls[2]))
