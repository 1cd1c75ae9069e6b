"""Where tensors go: the arena, and concats and splits that move nothing."""

import itertools
import random
import tracemalloc

import pytest
import torch
import torch.nn.functional as F
from checking import check, layers
from stages import planned
from torch import nn

from castiron._lower import arena


def random_lifetimes(seed):
    """As in a network: most tensors die young, and a few skip far ahead."""
    d = random.Random(seed)
    lifetimes = []
    for step in range(d.randint(0, 80)):
        span = d.choice([0, 1, 1, 1, 1, 2, 3, d.randint(0, 40)])
        size = arena.ALIGNMENT * d.choice([0, 1, 3, 25, 50, 100, 100, 200, d.randint(1, 400)])
        lifetimes.append(arena.Lifetime(size, step, step + span))
    d.shuffle(lifetimes)
    return lifetimes


def test_tensors_that_live_together_never_overlap():
    for seed in range(200):
        lifetimes = random_lifetimes(seed)
        offsets, size = arena.place(lifetimes)
        placed = list(zip(lifetimes, offsets, strict=True))
        assert all(at % arena.ALIGNMENT == 0 and 0 <= at <= size - x.size for x, at in placed), seed
        for (a, a_at), (b, b_at) in itertools.combinations(placed, 2):
            if a.size and b.size and a.first <= b.last and b.first <= a.last:
                assert a_at + a.size <= b_at or b_at + b.size <= a_at, seed


def test_the_arena_is_close_to_what_is_alive_at_one_step():
    for seed in range(200):
        lifetimes = random_lifetimes(seed)
        alive = (sum(x.size for x in lifetimes if x.first <= n <= x.last) for n in range(120))
        assert arena.peak(lifetimes)[1] == (most := max(alive))
        assert most <= arena.place(lifetimes)[1] <= 1.2 * most, seed


def test_a_deep_chain_needs_room_for_two_tensors():
    model = nn.Sequential(*(nn.Conv2d(8, 8, 5, padding=2) for _ in range(9))).eval()
    x = torch.randn(1, 8, 16, 16)
    assert planned(model, x).arena_bytes == 2 * x.nbytes


def channels_last(function):
    return lambda x: function(x.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)


def assert_only_kernels(program, count):
    steps = layers(program)
    assert [step.operators[0] for step in steps] == ["conv"] * count, steps


@pytest.mark.parametrize("batch", [1, 2])
def test_split_and_concat_around_a_branch_copy_nothing(batch):
    """The block that YOLO is made of."""
    first, last = nn.Conv2d(6, 20, 1), nn.Conv2d(40, 7, 1)
    branches = [nn.Conv2d(10, 10, 3, padding=1) for _ in range(2)]

    def block(x):
        parts = list(F.silu(first(x)).chunk(2, 1))
        for branch in branches:
            parts.append(parts[-1] + F.silu(branch(parts[-1])))
        return last(torch.cat(parts, 1))

    assert_only_kernels(check(channels_last(block), torch.randn(batch, 9, 11, 6)), 4)


def test_nested_concats_are_written_straight_into_the_output():
    a, b, c = (nn.Conv2d(6, outputs, 3) for outputs in (5, 9, 14))

    def block(x):
        top = torch.cat([a(x), b(x)], 1)
        return torch.cat([top, c(x[:, :, 2:])], 2)

    model, x = channels_last(block), torch.randn(1, 9, 11, 6)
    assert_only_kernels(check(model, x), 3)
    assert planned(model, x).arena_bytes == 0


def test_a_call_allocates_only_its_results():
    model = nn.Sequential(nn.Conv2d(8, 32, 3), nn.ReLU(), nn.Conv2d(32, 2, 3)).eval()
    x = torch.randn(1, 8, 100, 100)
    program, pixels = check(model, x), x.numpy()
    tracemalloc.start()
    try:
        result = program(pixels)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert result.nbytes <= peak < result.nbytes + 8192
