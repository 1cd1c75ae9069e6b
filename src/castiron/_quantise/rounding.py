"""Rounds weights to integers. Each scale is the one of several that leaves the least error."""

from collections.abc import Callable, Iterable

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.linalg import vecdot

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
    """Each weight goes to its nearest level."""
    lowest, scales = -(1 << bits - 1), group_scales(weight, bits, torch.ones(weight.shape[1]))
    whole = torch.empty(weight.shape, dtype=torch.int8)
    blocks = (x.split(_rows_at_once(weight)) for x in (weight, scales, whole))
    for rows, scale, to in zip(*blocks, strict=True):
        rounded = (_in_groups(rows) / scale[..., None]).nan_to_num_(0, 0, 0).round_()
        to.copy_(rounded.clamp_(lowest, -lowest - 1).flatten(1)[:, : weight.shape[1]])
    return whole, scales


def group_scales(weight: Tensor, bits: int, costs: Tensor) -> Tensor:
    """For the least squared error, where each column's counts by its cost.

    They are bfloat16, and signed: the largest weight takes the longer, negative side.
    """
    lowest, costs, found = -(1 << bits - 1), _in_groups(costs / costs.max()), []
    for groups in map(_in_groups, weight.split(_rows_at_once(weight))):
        least, most = groups.aminmax(dim=2, keepdim=True)
        extreme = torch.where(most > -least, most, least)
        extreme = torch.where(extreme.abs() < _TINY, _TINY, extreme)
        scales, errors = [], []
        for end in (-1, -0.5, 0, 0.5, 1) if bits == 4 else (0, 1, 2):
            whole = (groups * ((lowest + end) / extreme)).round_().clamp_(lowest, -lowest - 1)
            weighted = whole * costs
            scale = vecdot(groups, weighted) / vecdot(whole, weighted).clamp_min(_TINY)
            scales.append(scale.bfloat16()[..., None])
            missed = torch.addcmul(groups, whole, scales[-1].float(), value=-1)
            errors.append(missed.square_().mul_(costs).sum(2, keepdim=True))
        found.append(torch.cat(scales, 2).gather(2, torch.cat(errors, 2).argmin(2, keepdim=True)))
    return torch.cat(found)[..., 0]


def _in_groups(rows: Tensor) -> Tensor:
    return F.pad(rows, (0, -rows.shape[-1] % GROUP)).contiguous().view(*rows.shape[:-1], -1, GROUP)


def _rows_at_once(weight: Tensor) -> int:
    return max(_AT_ONCE // weight.shape[1], 1)


def _best(rows: Tensor, candidates: Callable[[Tensor], Iterable[Rounded]]) -> Rounded:
    def best(part: Tensor) -> Rounded:
        tried = list(candidates(part))
        errors = [torch.addcmul(part, *x, value=-1).square_().sum(1) for x in tried]
        chosen, places = torch.stack(errors).argmin(0), torch.arange(len(part))
        whole, scales = (torch.stack(x)[chosen, places] for x in zip(*tried, strict=True))
        return whole.to(torch.int8), scales

    parts = map(best, rows.split(_rows_at_once(rows)))
    whole, scales = map(torch.cat, zip(*parts, strict=True))
    return whole, scales
