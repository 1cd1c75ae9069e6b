"""Gathers, scatters and strided views, and the faults that a bad index or divisor gives."""

import pytest
import torch
import torch.nn.functional as F
from checking import Function, check
from stages import TARGETS, assert_each_same, bundled, captured, run_at_every_thread_count, runnable
from torch import nn

import castiron
from frontends.operators.together import check_all


def assigned(x, key, value):
    x = x.clone()
    x[key] = value
    return x


@pytest.mark.parametrize("dtype", [torch.float32, torch.int16], ids=str)
def test_scatters(dtype):
    x, new = ((torch.randn(4, 5, 19) * 3).to(dtype) for _ in range(2))
    places, rows = torch.randint(0, 4, (3, 4, 11)), torch.tensor([3, 0, 3, 1])
    functions = {
        f"{kind} {own}": lambda x, new, places, _, kind=kind, own=own: x.scatter_reduce(
            1, places, new, kind, include_self=own
        )
        for kind in ("sum", "prod", "mean", "amax", "amin")
        for own in (True, False)
    } | {
        "scatter": lambda x, new, places, _: x.scatter(2, places, new),
        "scatter a number": lambda x, _, places, __: x.scatter(0, places, 7),
        "index_add": lambda x, new, _, rows: x.index_add(0, rows, new, alpha=2),
        "one place": lambda x, new, _, rows: x.index_add(0, rows[:1].expand(4), new),
        "accumulate": lambda x, new, _, rows: x.index_put((rows - 4, rows), new[0, 0], True),
        "apart": lambda x, new, _, rows: assigned(
            x, (rows[1:], slice(None), rows[1:]), new[1:, :, 0]
        ),
        "mask": lambda x, new, *_: assigned(x, new > 0, 2),
        "mask of rows": lambda x, new, *_: assigned(x, (slice(None), new[0, :, 0] > 0), new[0, 0]),
        "masked_scatter": lambda x, new, *_: x.masked_scatter(new[0] > 0, new),
        "nothing": lambda x, new, _, rows: x.index_add(0, rows[:0], new[:0]),
    }
    check_all(functions, x, new, places, rows)


def test_strided_views():
    def through_diagonal(x):
        x = x.clone()
        x.diagonal(1, 2, 0).mul_(3)
        return x

    functions = {
        "diagonal": lambda x: x.diagonal(-1, 0, 2),
        "write through it": through_diagonal,
        "unfold": lambda x: x.unfold(1, 3, 2) @ x[0, :3],
        "of a transpose": lambda x: (x + 1).transpose(0, 2).as_strided((3, 4), (7, 2), 5),
        "of a slice": lambda x: (x + 1)[1:, 2:].as_strided((3, 4), (7, 2)),
        "as_strided_scatter": lambda x: x.as_strided_scatter(x[0, :2, :3], (2, 3), (9, 2), 4),
        "repeat": lambda x: x[:, :1].repeat(2, 1, 3, 2),
        "crop, then wrap": lambda x: F.pad(x, (2, -1, -2, 3), "circular"),
        "bits": lambda x: x.view(torch.int32) >> 23,
    }
    check_all(functions, torch.randn(4, 7, 5))


def test_ordered_steps_give_the_same_bits_at_any_thread_count():
    def model(x, rows, places):
        return (
            torch.zeros(7, 700).index_add(0, rows, x),
            torch.zeros(900, 5).scatter_add(1, places, x),
            x.cumsum(0),
            x.cumsum(1),
            x.topk(9).values,
        )

    args = torch.randn(900, 700), torch.randint(0, 7, (900,)), torch.randint(0, 5, (900, 700))
    bundle = bundled(captured(model, *args), runnable(TARGETS[1]))
    assert_each_same(run_at_every_thread_count(bundle, args), model(*args), range(5))


class Faulty(nn.Module):
    """Each layer takes one of the indices."""

    def __init__(self):
        super().__init__()
        functions = {
            "gather": lambda x, i: x.gather(0, i[None].expand(1, 3)),
            "select_from_one": lambda x, i: x[:1].index_select(0, i),
            "select_from_constant": lambda x, i: torch.ones(4).index_select(0, i),
            "embedding": lambda x, i: F.embedding(i, x),
            "scatter": lambda x, i: x.scatter(0, i[None], 1.0),
            "add_to_one": lambda x, i: x[:1].index_add(0, i, x[:1]),
            "copy": lambda x, i: x.index_copy(0, i, x[:1]),
            "index": lambda x, i: x[i * 5],
            "put": lambda x, i: assigned(x, i * 5, 0.0),
        }
        self.layers = nn.ModuleDict({f"by_{name}": Function(f) for name, f in functions.items()})

    def forward(self, x, indices):
        return [layer(x, indices[n : n + 1]) for n, layer in enumerate(self.layers.values())]


def test_an_index_out_of_range_names_its_layer():
    model, x = Faulty().eval(), torch.randn(4, 3)
    good = torch.zeros(len(model.layers), dtype=torch.int64)
    program = check(model, x, good)
    for place, name in enumerate(model.layers):
        for bad in (4, -1, 2**40, -(2**63)):
            with pytest.raises(castiron.RunError, match=f"{name}.*out of range"):
                program(x, assigned(good, place, bad))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x, i: x[:0].index_select(0, i), "out of range for a dimension of size 0"),
        (lambda x, i: x[:0].index_add(0, i, x[:1]), "out of range for a dimension of size 0"),
        (lambda x, i: x.masked_scatter(x > i, x[:2]), "out of range"),
        (lambda x, i: x // i, "division by zero"),
    ],
)
def test_faults(function, message):
    args = torch.arange(1, 5), torch.zeros(1, dtype=torch.int64)
    program = castiron.compile(Function(function), args, verify=False)
    with pytest.raises(castiron.RunError, match=message):
        program(*args)
