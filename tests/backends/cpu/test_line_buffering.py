"""Layers that go through an image together, row by row."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from checking import eager
from stages import (
    TARGETS,
    assert_each_same,
    bundled,
    captured,
    planned,
    run_at_every_thread_count,
    runnable,
)
from torch import nn

from castiron._backends.cpu.work import LineBuffered


class Block(nn.Module):
    """Expand, depthwise and project, with what real blocks put between and beside them."""

    def __init__(self, kernel=3, stride=1, dilation=1, padding=None, extra=""):
        super().__init__()
        padding = dilation * (kernel // 2) if padding is None else padding
        self.expand = nn.Conv2d(8, 27, 1)
        self.depthwise = nn.Conv2d(27, 27, kernel, stride, padding, dilation, groups=27)
        self.project = nn.Conv2d(27, 8, 1)
        self.extra = extra

    def forward(self, x):
        x = x.permute(0, 3, 1, 2)
        wide = F.silu(self.expand(x))
        mixed = F.relu6(self.depthwise(wide))
        if self.extra == "inner skip":
            mixed = mixed + wide
        if self.extra == "gate":
            mixed = mixed * mixed.mean((2, 3), keepdim=True).sigmoid()
        if self.extra == "flipped":
            mixed = mixed + mixed.flip(2)
        y = self.project(mixed)
        y = y + x if y.shape == x.shape else y
        return y.permute(0, 2, 3, 1), (wide if self.extra == "expansion read" else x).amax()


BLOCKS = {
    "plain": {},
    "strided": {"stride": 2},
    "stride past the window": {"stride": 4, "padding": 0},
    "wide": {"kernel": 5, "stride": 2},
    "one row high": {"kernel": (1, 5), "padding": (0, 2)},
    "one column wide": {"kernel": (5, 1), "padding": (2, 0)},
    "one cell": {"kernel": 1, "stride": 2},
    "dilated": {"dilation": 2},
    "rows of padding alone": {"padding": 4},
    **{extra: {"extra": extra} for extra in ("inner skip", "gate", "flipped", "expansion read")},
}


class Blocks(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(Block(**options) for options in BLOCKS.values())

    def forward(self, x):
        return tuple(result for i, block in enumerate(self.blocks) for result in block(x + i))


def with_small_cache(target):
    return replace(runnable(target), l2_bytes=1 << 16)


@pytest.mark.parametrize(("target", "batch"), list(zip(TARGETS, (3, 1, 3), strict=True)))
def test_line_buffers_give_the_same_bits_however_threads_split_them(target, batch):
    model, x = Blocks().eval(), torch.randn(batch, 37, 35, 8)
    bundle = bundled(captured(model, x), with_small_cache(target))
    fused = {
        layer.module.split(".")[1]
        for layer in bundle.builds[0].routines[0].layers
        if "line-buffered" in layer.kernel
    }
    assert len(fused) == len(BLOCKS)
    names = [name for name in BLOCKS for _ in range(2)]
    assert_each_same(run_at_every_thread_count(bundle, (x,)), eager(model, x), names)


def test_the_expanded_tensors_take_no_arena():
    plan = planned(Block().eval(), torch.randn(1, 96, 96, 8))
    (fused,) = (step.work for step in plan.steps if isinstance(step.work, LineBuffered))
    assert sorted(buffer.rows for buffer in fused.buffers.values()) == [1, 3]
    assert plan.arena_bytes < 96 * 96 * 27


def test_tensors_that_fit_the_cache_are_left_whole():
    plan = planned(Block().eval(), torch.randn(1, 16, 16, 8))
    assert not any(isinstance(step.work, LineBuffered) for step in plan.steps)
