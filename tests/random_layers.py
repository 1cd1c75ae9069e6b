"""Layers of seeded random shapes for the kernel tests, and one model that holds many of them."""

import itertools
import math
import os
import random
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from checking import Function, eager, layers
from stages import assert_each_same, bundled, captured, run_at_every_thread_count, runnable
from torch import nn

from castiron._runtime.program import from_bundle

# Another number draws other shapes, for a longer search than the suite has time for.
SEED = int(os.environ.get("CASTIRON_TEST_SEED", "0"))


@dataclass(frozen=True)
class Case:
    name: str
    function: Callable
    args: tuple[torch.Tensor, ...]
    kernel: str  # words that the name of its kernel must hold
    channel_axis: int = -1  # of the result


def dice(*purpose):
    """Python's generator for shapes; PyTorch's, for values, is seeded from it."""
    generator = random.Random(repr((SEED, *purpose)))
    torch.manual_seed(generator.getrandbits(32))
    return generator


def weights(*shape):
    return torch.randn(shape) / math.sqrt(math.prod(shape[1:]))


def convolution(
    kernel_name,
    inputs,
    outputs,
    space,
    kernel,
    *,
    batch=1,
    stride=1,
    dilation=1,
    groups=1,
    padding=0,
    bias=True,
    planar=False,
    run_time_weights=False,
):
    """`padding` is PyTorch's, or a list for `F.pad`. Channels come last unless `planar`."""
    name = ", ".join(f"{key}={value}" for key, value in locals().items())
    convolve = getattr(F, f"conv{len(space)}d")
    weight = weights(outputs, inputs // groups, *kernel)
    shift = torch.randn(outputs) if bias else None

    def function(x, weight=weight):
        x = x if planar else x.movedim(-1, 1)
        x, own_padding = (F.pad(x, padding), 0) if isinstance(padding, list) else (x, padding)
        y = convolve(x, weight, shift, stride, own_padding, dilation, groups)
        return y if planar else y.movedim(1, -1)

    x = torch.randn((batch, inputs, *space) if planar else (batch, *space, inputs))
    args = (x, weight) if run_time_weights else (x,)
    return Case(name, function, args, kernel_name, 1 if planar else -1)


def linear(rows, inputs, outputs, *, bias=True, run_time_weights=False):
    name = ", ".join(f"{key}={value}" for key, value in locals().items())
    weight, shift = weights(outputs, inputs), torch.randn(outputs) if bias else None
    args = (torch.randn(*rows, inputs), weight)[: 1 + run_time_weights]
    return Case(name, lambda x, weight=weight: F.linear(x, weight, shift), args, "gemm")


def with_silu(case):
    return replace(case, name=f"{case.name}, silu", function=lambda *x: F.silu(case.function(*x)))


def with_residual(case):
    return replace(
        case,
        name=f"{case.name}, silu, residual",
        function=lambda residual, *x: F.silu(case.function(*x)) + residual,
        args=(torch.randn_like(case.function(*case.args)), *case.args),
    )


def in_concat(case):
    """Both neighbours are written first, so that a store that is too wide spoils them."""

    def function(neighbour, *x):
        left, right = neighbour * 2, neighbour + 1
        return torch.cat([left, case.function(*x), right], case.channel_axis)

    shape = list(case.function(*case.args).shape)
    shape[case.channel_axis] = 3
    args = (torch.randn(shape), *case.args)
    return replace(case, name=f"{case.name}, in a concat", function=function, args=args)


def with_each_ending(cases):
    endings = itertools.cycle([in_concat, with_silu, lambda case: case, with_residual])
    return [ending(case) for case, ending in zip(cases, endings, strict=False)]


class Together(nn.Module):
    """Independent cases as one model, which takes all their arguments in a row."""

    def __init__(self, cases):
        super().__init__()
        self.cases = cases
        self.parts = nn.ModuleList(Function(case.function) for case in cases)
        self.counts = [len(case.args) for case in cases]
        self.eval()

    def __getstate__(self):
        return {name: value for name, value in vars(self).items() if name != "cases"}

    @property
    def args(self):
        return tuple(arg for case in self.cases for arg in case.args)

    def forward(self, *args):
        given = iter(args)
        parts = zip(self.parts, self.counts, strict=True)
        return tuple(part(*itertools.islice(given, count)) for part, count in parts)


def check_cases(cases, targets):
    """On each target, every case uses its kernel and gives PyTorch's answer at 1 to 5 threads."""
    model = Together(cases)
    capture, want = captured(model, *model.args), eager(model, *model.args)
    for target in targets:
        bundle = bundled(capture, runnable(target))
        steps = layers(from_bundle(bundle, 1))
        for place, case in enumerate(cases):
            used = [step.kernel for step in steps if step.module == f"parts.{place}"]
            assert any(case.kernel in kernel for kernel in used), (target.name, case.name, used)
        got = run_at_every_thread_count(bundle, model.args)
        assert_each_same(got, want, [f"{target.name}, {case.name}" for case in cases])
