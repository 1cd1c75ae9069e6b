"""Scans, sorting and searching."""

import pytest
import torch
import torch.nn.functional as F
from checking import Function

import castiron
from frontends.operators.together import EDGES, check_all


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.int8, torch.bool], ids=str)
def test_scans_and_sorts_with_ties_and_nan(dtype):
    pool = torch.tensor(EDGES if dtype.is_floating_point else range(-3, 4)).to(dtype)
    functions = {
        "sort": lambda x: tuple(x.sort(dim=1, stable=True)),
        "sort down": lambda x: tuple(x.sort(dim=0, descending=True, stable=True)),
        "cummax": lambda x: tuple(x.cummax(1)),
        "cummin": lambda x: tuple(x.cummin(0)),
        "cumsum": lambda x: x.cumsum(1),
        "cumprod": lambda x: x.cumprod(0),
        "of two": lambda x: (x[:2].cumsum(0), *x[:, :2].cummax(1)),
        "of one": lambda x: (*x[0, 0].sort(), x[0, 0].cumsum(0)),
        "of none": lambda x: (*x[:, :0].sort(), x[:0].cumsum(0)),
        "mode": lambda x: x.nan_to_num().mode(1).values,
    }
    if dtype != torch.bool:
        functions |= {
            "topk": lambda x: x.topk(5, largest=False).values,
            "kthvalue": lambda x: x.kthvalue(3, 0).values,
            "median": lambda x: (x.median(0).values, x.nanmedian(1).values, x.nanmedian()),
            "searchsorted": lambda x: torch.searchsorted(x.nan_to_num().sort().values, x),
        }
    check_all(functions, pool[torch.randint(len(pool), (6, 37))])


def test_long_rows():
    functions = {
        "topk": lambda x: tuple(x.topk(300)),
        "argsort": lambda x: x.argsort(),
        "cumsum": lambda x: (x * 1e-5 + 0.1).cumsum(1),
        "logcumsumexp": lambda x: (x / 100).logcumsumexp(1),
        "bucketize": lambda x: torch.bucketize(x, torch.arange(0.0, 9000, 100), right=True),
    }
    check_all(functions, torch.randperm(60_000).float().view(2, -1))


def test_repeat_interleave():
    functions = {"rows": lambda x, counts: x.repeat_interleave(counts, 0, output_size=6)}
    check_all(functions, torch.randn(5, 3), torch.tensor([0, 2, 0, 3, 1]))


def test_embedding_bags():
    functions = {
        f"{mode} {closed}": lambda table, places, starts, mode=mode, closed=closed: F.embedding_bag(
            places, table, starts, mode=mode, include_last_offset=closed, padding_idx=2
        )
        for mode in ("sum", "mean", "max")
        for closed in (False, True)
    }
    places, starts = torch.tensor([2, 4, 1, 2, 0, 4, 3]), torch.tensor([0, 1, 4, 4, 7])
    check_all(functions, torch.randn(5, 9), places, starts)


def test_verification_allows_any_order_of_equal_values():
    x = torch.randint(0, 3, (4, 50))
    program = castiron.compile(Function(lambda x: x.topk(20).indices), (x,))
    assert torch.equal(program(x), x.argsort(descending=True, stable=True)[:, :20])
