"""`scan`, `map` and `associative_scan`, as counted loops."""

import torch
from checking import Function, assert_same, check, eager, layers, net
from torch import nn
from torch._higher_order_ops import associative_scan, scan
from torch._higher_order_ops import map as map_rows
from torch.export import Dim

from castiron._runtime.program import poison


def test_scan_and_map_at_any_length():
    def forward(self, x):
        def step(carry, row):
            a, b = carry
            new = torch.tanh(self.linear(a + b).softmax(-1) + row)
            return (new, a.clone()), (new.sum(-1), (new * 2).flip(0) @ new.T)

        start = (torch.zeros(3, 16), torch.ones(3, 16))
        rows = map_rows(lambda row, bias: row.cumsum(0) + bias, x, self.linear.bias)
        return scan(step, start, x), scan(step, start, rows, reverse=True)[1][0].exp()

    model = net(forward, linear=nn.Linear(16, 16))
    program = check(model, torch.randn(4, 3, 16), dynamic_shapes=({0: Dim("time", max=500)},))
    assert len(layers(program)) < 60
    for length in (2, 3, 41):
        poison(program)
        assert_same(program(x := torch.rand(length, 3, 16)), eager(model, x))


def test_associative_scan():
    def combine(left, right):
        return left[0] * right[0], left[1] * right[0] + right[1]

    def recurrence(decay, x):
        return associative_scan(combine, (decay, x), dim=1, combine_mode="generic")

    check(Function(recurrence), torch.rand(2, 9, 4), torch.randn(2, 9, 4))
