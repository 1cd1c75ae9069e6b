"""Stands in for pooling where PyTorch's own would fix a dynamic size.

It takes a window's size as a plain number, even where the window is the whole input.
"""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from castiron._frontends.torch.stand_ins import stands_in_for


def _per_axis(option: Any, rank: int) -> list[Any]:
    given = list(option) if isinstance(option, list | tuple) else [option]
    return given * rank if len(given) == 1 else given


def _is_global(x: Tensor, rank: int, window: Any, padding: Any) -> bool:
    """Whether the window is dynamic, and covers the input."""
    sizes = _per_axis(window, rank)
    if not any(isinstance(size, torch.SymInt) for size in sizes) or any(_per_axis(padding, rank)):
        return False
    pairs = zip(sizes, x.shape[-rank:], strict=True)
    return all(statically_known_true(size == length) for size, length in pairs)


def _average(
    rank: int,
    input: Tensor,
    kernel_size: Any,
    stride: Any = (),
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Any:
    if divisor_override or not _is_global(input, rank, kernel_size, padding):
        return NotImplemented
    return input.mean(tuple(range(-rank, 0)), keepdim=True)


def _maximum(
    rank: int,
    input: Tensor,
    kernel_size: Any,
    stride: Any = (),
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
) -> Any:
    if _is_global(input, rank, kernel_size, padding) and set(_per_axis(dilation, rank)) == {1}:
        return input.amax(tuple(range(-rank, 0)), keepdim=True)
    if rank > 1 or all(isinstance(size, int) for size in input.shape):
        return NotImplemented
    # In one dimension, it fixes the input's sizes too.
    window, step = ([1, *_per_axis(x, 1)] for x in (kernel_size, stride or kernel_size))
    margin, gaps = [0, *_per_axis(padding, 1)], [1, *_per_axis(dilation, 1)]
    return F.max_pool2d(input.unsqueeze(-2), window, step, margin, gaps, ceil_mode).squeeze(-2)


for _rank in (1, 2, 3):
    stands_in_for(f"torch.nn.functional:avg_pool{_rank}d")(functools.partial(_average, _rank))
    stands_in_for(f"torch:max_pool{_rank}d")(functools.partial(_maximum, _rank))


@stands_in_for("torch.nn.functional:adaptive_avg_pool1d")
def _adaptive_average(input: Tensor, output_size: Any) -> Any:
    """It asks whether the length exceeds 1, which the tracer cannot say of a length from data."""
    if isinstance(input.shape[-1], int) or _per_axis(output_size, 1) != [1]:
        return NotImplemented
    return input.mean(-1, keepdim=True)
