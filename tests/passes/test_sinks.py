"""Attention with sinks is one kernel."""

import pytest
import torch
from checking import assert_same

import castiron
from castiron._runtime.program import describe


class Sinks(torch.nn.Module):
    def forward(self, q, k, v):
        k, v = (x[:, :, None].expand(1, 2, 2, -1, 16).reshape(1, 4, -1, 16) for x in (k, v))
        sinks = torch.tensor([-200, 0.5, 6, 200]).reshape(1, 4, 1, 1)
        scores = torch.cat([q @ k.mT * 0.5, sinks.expand(1, 4, q.shape[2], 1)], -1)
        return (scores - scores.max(-1, keepdim=True).values).softmax(-1)[..., :-1] @ v


@pytest.mark.parametrize("queries", [1, 21])
def test_sinks_take_their_share(queries):
    given = (torch.randn(1, 4, queries, 16), *torch.randn(2, 1, 2, 150, 16))
    program = castiron.compile(model := Sinks().eval(), given)
    assert_same(program(*given), model(*given))
    assert any("attention" in layer.kernel for layer in describe(program).routines[0].layers)
