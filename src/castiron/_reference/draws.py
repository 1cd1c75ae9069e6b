"""The numbers that a program draws, for whatever its answers are compared with."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from castiron._ir.draws import GAMMA, ROUNDS, RandomBits
from castiron._reference.distributions import is_draw, sample
from castiron._reference.modes import NestingMode
from castiron._reference.operators import defines


class SameDraws(NestingMode):
    """Has PyTorch draw what a program does in call `call`, from its draw `number` on.

    Both count from 0, and draws count in the order in which they run. So the numbers of draw `k`
    in call `c` are `torch.randn(shape)`, or whatever it is, under `SameDraws(c, k)`.
    """

    def __init__(self, call: int, number: int = 0, seed: int = 0) -> None:
        super().__init__()
        self._stream, self._number = torch.tensor([seed, call, 0]), number

    def dispatch(self, func: Any, args: Any, kwargs: Any) -> Any:
        if not is_draw(func, args, kwargs):
            return func(*args, **kwargs)
        draw = functools.partial(random_bits, self._stream, self._number)
        self._number += 1
        return sample(draw, func, args, kwargs)


def random_bits(stream: Tensor, number: int, shape: Sequence[int]) -> Tensor:
    key = _split_mix(_split_mix(stream[0], stream[1]), stream[2] + number)
    return _split_mix(key, torch.arange(math.prod(shape)).reshape(shape))


def _split_mix(seed: Tensor, place: Tensor) -> Tensor:
    x = seed + (place + 1) * GAMMA
    for shift, factor in ROUNDS:
        x = (x ^ (torch.bitwise_right_shift(x, shift) & (2 ** (64 - shift) - 1))) * factor
    return x


defines(RandomBits)(lambda op, stream: random_bits(stream, op.number, op.shape))
