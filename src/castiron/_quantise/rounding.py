"""Rounds weights to integers. Each scale is the one of several that leaves the least error."""

from collections.abc import Callable, Iterable

import torch
import torch.nn.functional as F
from torch import Tensor

from castiron._ir.quantised import GROUP, MOST_IN_16_BITS, by_16_bit_sums

_AT_ONCE = 1 << 17  # weights, so that the work stays in the cache
_TINY = 1e-30

Rounded = tuple[Tensor, Tensor]  # the integers, and their scales


def by_channel(weight: Tensor, limit: int) -> Rounded:
    """To -limit..limit. With few levels, it pays to clip the largest weights."""
    shares = (1.0,) if limit > 7 else (1, 0.9, 0.8, 0.7, 0.6, 0.5, 0.4)

    def candidates(rows: Tensor) -> Iterable[Rounded]:
        largest = rows.abs().amax(1, keepdim=True).clamp_min(_TINY)
        for scale in (largest * share / limit for share in shares):
            yield (rows / scale).round().clamp(-limit, limit), scale

    whole, scales = _best(weight.flatten(1), candidates)
    return whole.reshape(weight.shape), scales.flatten()


def by_channel_with_headroom(weight: Tensor, words: int = 2) -> Rounded:
    """To 8 bits, so that AVX2 can add neighbouring products in 16 bits and never saturate.

    Room for two `words` makes it faster than room for one, and the weights noisier.
    """
    runs = torch.from_numpy(by_16_bit_sums(weight.numpy(), 1 if weight.shape[1] % 8 else words))
    terms = runs.transpose(-3, -2)  # those of one sum are now neighbours
    count = terms.shape[-2] * terms.shape[-1]

    def candidates(rows: Tensor) -> Iterable[Rounded]:
        sums = rows.reshape(len(rows), -1, count)
        # Each weight's share of the room is set by those of its sign.
        above, below = (x.sum(-1, keepdim=True) for x in (sums.relu(), (-sums).relu()))
        needs = torch.where(sums > 0, above, below).flatten(1).clamp_min(_TINY)
        room = MOST_IN_16_BITS - count / 2  # rounding adds up to a half to each
        for share in (1, 0.97, 0.94, 0.9, 0.85):
            scale = needs.amax(1, keepdim=True) * share / room
            yield (rows / torch.maximum(scale, needs / room)).round(), scale

    whole, scales = _best(terms.flatten(1), candidates)
    by_tap = whole.reshape(terms.shape).transpose(-3, -2).flatten(-4)[..., : weight.shape[1]]
    return by_tap.movedim(-1, 1).contiguous(), scales.flatten()


def by_group(weight: Tensor, bits: int) -> Rounded:
    """The scales are bfloat16, and signed: the largest weight takes the longer, negative side."""
    lowest = -(1 << bits - 1)
    ends = (-1, -0.5, 0, 0.5, 1) if bits == 4 else (0, 1, 2)

    def candidates(groups: Tensor) -> Iterable[Rounded]:
        least, most = groups.aminmax(dim=1, keepdim=True)
        extreme = torch.where(most > -least, most, least)
        extreme = torch.where(extreme.abs() < _TINY, _TINY, extreme)
        for end in ends:
            whole = (groups * ((lowest + end) / extreme)).round_().clamp_(lowest, -lowest - 1)
            norms = torch.linalg.vecdot(whole, whole).clamp_min(1)
            yield whole, (torch.linalg.vecdot(groups, whole) / norms)[:, None].bfloat16().float()

    whole, scales = [], []
    for rows in weight.split(max(16 * _AT_ONCE // weight.shape[1], 1)):
        groups = F.pad(rows, (0, -rows.shape[1] % GROUP)).reshape(-1, GROUP)
        scale = _best(groups, candidates)[1]
        rounded = (groups / scale).nan_to_num_(0, 0, 0).round_().clamp_(lowest, -lowest - 1)
        whole.append(rounded.to(torch.int8).reshape(len(rows), -1)[:, : weight.shape[1]])
        scales.append(scale.bfloat16().reshape(len(rows), -1))
    return torch.cat(whole), torch.cat(scales)


def _best(rows: Tensor, candidates: Callable[[Tensor], Iterable[Rounded]]) -> Rounded:
    def best(part: Tensor) -> Rounded:
        tried = list(candidates(part))
        errors = [torch.addcmul(part, *x, value=-1).square_().sum(1) for x in tried]
        chosen, places = torch.stack(errors).argmin(0), torch.arange(len(part))
        whole, scales = (torch.stack(x)[chosen, places] for x in zip(*tried, strict=True))
        return whole.to(torch.int8), scales

    parts = map(best, rows.split(max(_AT_ONCE // rows.shape[1], 1)))
    whole, scales = map(torch.cat, zip(*parts, strict=True))
    return whole, scales
