"""`weights[experts]` in a product reads the chosen experts in place, in any precision."""

import numpy as np
import pytest
import torch
from checking import assert_same
from torch.export import Dim

import castiron
from castiron._reference.answers import decibels
from castiron._runtime.program import describe, poison

EXPERTS, WIDTH, INNER, MOST_ROWS = 5, 40, 71, 300  # no size fills a panel or a group


class Experts(torch.nn.Module):
    def __init__(self):
        super().__init__()
        seeded = torch.Generator().manual_seed(0)
        self.up = torch.nn.Parameter(torch.randn(EXPERTS, INNER, WIDTH, generator=seeded))
        self.down = torch.nn.Parameter(torch.randn(EXPERTS, INNER, WIDTH, generator=seeded))
        self.eval()

    def forward(self, x, experts):
        inner = torch.bmm(self.up[experts], x[..., None]).mT
        return (inner @ self.down[experts])[:, 0]


def inputs(experts):
    seeded = torch.Generator().manual_seed(len(experts))
    return torch.randn(len(experts), WIDTH, generator=seeded), torch.as_tensor(experts)


def compiled(model=None, **options):
    rows = Dim("rows", min=1, max=MOST_ROWS)
    shapes = ({0: rows}, {0: rows})
    return castiron.compile(model or Experts(), inputs([3, 0, 3]), dynamic_shapes=shapes, **options)


@pytest.mark.parametrize(
    ("options", "least_decibels"),
    [
        ({}, 110),
        ({"precision": "float16"}, 60),
        ({"quantize": "w8"}, 38),
        ({"quantize": "w4"}, 16),
    ],
)
def test_a_row_has_the_same_answer_among_any_others(options, least_decibels):
    model, program = Experts(), compiled(**options)
    described = describe(program)
    assert described.routines[0].arena_bytes < 4 * MOST_ROWS * (INNER + WIDTH)
    # One expert gets several blocks of rows, one a lone row, one a short tile, and one none.
    x, experts = inputs([4, -1, 0, *[2, 2, 4] * 97, 1, 1, 1, 1])
    poison(program)
    together = np.asarray(program(x, experts))
    assert decibels(together, model(x, experts).detach().numpy()) > least_decibels
    for rows in (slice(0, 1), slice(0, 4), slice(290, None)):
        assert np.array_equal(program(x[rows], experts[rows]), together[rows])
    with pytest.raises(castiron.Error, match="out of range"):
        program(*inputs([0, EXPERTS]))


def test_an_expert_that_no_row_chooses_is_not_read():
    model = Experts()
    model.up.data[1] = model.down.data[4] = torch.nan
    given = inputs([3, 0, 3])
    assert_same(castiron.compile(model, given)(*given), model(*given))


@pytest.mark.parametrize("options", [{}, {"precision": "float16"}])
def test_a_gpu_multiplies_in_loops(options):
    program = compiled(target="cuda", **options)
    assert describe(program).routines[0].arena_bytes < 8 * MOST_ROWS * (INNER + WIDTH)
