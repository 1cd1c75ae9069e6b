"""What a call of one size leaves for a call of another."""

import pytest
import torch
from checking import assert_same, eager, net
from torch import nn
from torch.export import Dim

import castiron
from castiron._frontends.torch.size_coverage import capture_model
from castiron._frontends.torch.sources import quiet_torch

SHAPES = ({0: Dim("n", min=1, max=16)},)


def made(forward):
    model = net(forward, buffer=torch.ones(()), weight=nn.Parameter(torch.ones(())))
    vars(model).update(plain=torch.ones(()), table=torch.arange(8).cos(), nothing=None)
    vars(model).update(longest=8, count=8, is_set=False)
    return model


def assigns(self, x):
    if x.shape[0] > 8:
        self.plain, self.is_set = x.mean(), True
    return x + self.plain if self.is_set else x


def writes_buffers(self, x):
    if x.shape[0] > 8:
        self.buffer.add_(x.mean())
    return x + self.buffer


def writes_a_parameter(self, x):
    if x.shape[0] > 8:
        self.weight.data.mul_(0.5)
    return x * self.weight


def follows_the_longest(self, x):
    if x.shape[0] > self.longest:
        self.longest, self.plain = x.shape[0], torch.ones(()) / x.shape[0]
    return x * self.plain


def compares_the_last(self, x):
    y, self.count = x * 2 if self.count > 11 else x, x.shape[0]
    return y


def hands_a_size_on(self, x):
    y, self.count, self.longest = x * self.count, self.longest, x.shape[0]
    return y


def counts_single_tokens(self, x):
    y = x + self.count
    if x.shape[0] == 1:
        self.count += 1
    return y


def reads_a_count_late(self, x):
    if x.shape[0] > 8:
        self.count += 1
        return x + 1
    return x * 2 if self.count > 10 else x


@pytest.mark.parametrize(
    ("forward", "size"),
    [
        (assigns, 5),
        (writes_buffers, 5),
        (writes_a_parameter, 5),
        (follows_the_longest, 5),
        (follows_the_longest, 12),
        (compares_the_last, 5),
        (hands_a_size_on, 8),
        (counts_single_tokens, 5),
        (reads_a_count_late, 5),
    ],
)
def test_calls_of_all_sizes_share_state(forward, size):
    model = made(forward)
    program = castiron.compile(model, (torch.zeros(size),), dynamic_shapes=SHAPES, verify=False)
    assert_same(model.state_dict(), made(forward).state_dict())
    for x in map(torch.randn, (5, 12, 1, 10, 1, 3, 16, 2)):
        assert_same(program(x), eager(model, x))


def test_a_table_that_is_only_extended_is_no_state():
    def forward(self, x):
        if x.shape[0] > self.longest:
            self.longest, self.table = x.shape[0], torch.arange(x.shape[0]).cos()
        return x * self.table[: x.shape[0]] + self.table[(x > 0).long()]

    shapes = ({0: Dim("n", min=2, max=16)},)
    with quiet_torch():
        assert not capture_model(made(forward), (torch.ones(5),), None, shapes, None).graph.state


def rescales_a_table(self, x):
    if x.shape[0] > self.longest:
        self.longest, self.table = x.shape[0], (torch.arange(x.shape[0]) / x.shape[0]).cos()
    return x * self.table[: x.shape[0]]


def starts_as_none(self, x):
    if x.shape[0] > 8:
        self.nothing = x.mean()
    return x if self.nothing is None else x + self.nothing


@pytest.mark.parametrize(
    ("forward", "name"), [(rescales_a_table, "table"), (starts_as_none, "nothing")]
)
def test_what_sizes_cannot_share_is_refused(forward, name):
    with pytest.raises(castiron.CompileError, match=rf"sizes.py:\d+: .*'{name}'.* earlier calls"):
        castiron.compile(made(forward), (torch.ones(5),), dynamic_shapes=SHAPES)
