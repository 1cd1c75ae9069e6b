"""Sizes, numbers and branches that data decides."""

import itertools

import pytest
import torch
from checking import assert_same
from torch import nn
from torch._higher_order_ops import map as map_rows
from torch._higher_order_ops import scan
from torch.export import Dim
from torchvision.ops import batched_nms, nms

import castiron
from castiron import InputError
from castiron._reference.torch_private import RELEASE
from frontends.dynamic.sizing import agrees, compiled, saved

ROWS = ({0: Dim("rows", min=1, max=40)},)


def selecting(x):
    positive, weight = x[:, 0] > 0, torch.arange(24.0).reshape(6, 4)
    rows, changed = x[positive], x.clone()
    changed[positive] = rows.flip(1) * x[:, 1][positive, None]
    return (
        x.relu().nonzero(),
        torch.where(x > 1),
        x[x < 0].sum(),
        x.masked_select(x[:1] > 0),
        x[:, x[0] > 0],
        (rows @ weight).softmax(1)[:3],
        rows.T @ rows,
        torch.cat([x.T.tanh(), rows.T, x.T * 2], 1),
        x[:, torch.tensor([True, False, True, True, False, False])],
        changed,
        rows.shape[0],
    )


def test_masks_that_keep_none_some_and_all():
    program = compiled(selecting, torch.randn(9, 6), dims=ROWS, verify=True)
    for rows in (1, 2, 17, 40):
        for shift in (-9, 0, 9):
            agrees(program, selecting, torch.randn(rows, 6) + shift)


def test_a_count_is_bounded_by_its_operators_input():
    program = compiled(lambda x: x.nonzero(), torch.ones(9, 6), dims=ROWS)
    assert "int64[count1=0..240, 2]" in repr(program)


def boxes_and_scores(count):
    corners = 50 * torch.rand(count, 2)
    return torch.cat([corners, corners + 5 + 20 * torch.rand(count, 2)], 1), torch.rand(count)


def detecting(boxes, scores, classes, least, overlap):
    chosen = scores > least
    boxes, scores, classes = boxes[chosen], scores[chosen], classes[chosen]
    kept = batched_nms(boxes, scores, classes, overlap)[:50]
    return boxes[kept], classes[kept], nms(boxes, scores, 0.3)


def test_nms_with_thresholds_as_inputs():
    boxes, scores = boxes_and_scores(1500)
    scores[::7] = scores[0]
    classes = torch.randint(3, (1500,))
    program = compiled(detecting, boxes, scores, classes, torch.tensor(0.5), torch.tensor(0.5))
    best = scores.topk(2).values
    for least, overlap in [(0.0, 0.1), (0.9, 0.6), (best[1].item(), 0.5), (1.0, 0.5)]:
        thresholds = torch.tensor(least), torch.tensor(overlap)
        # torchvision leaves the order of equal scores open, unless it sorts them in one call.
        scores = scores if least else torch.rand(1500)
        agrees(program, detecting, boxes, scores, classes, *thresholds)
    assert nms.__code__.co_name == "nms"


def test_a_saved_nms_may_keep_one_box_or_none(tmp_path):
    def function(boxes, scores):
        kept = nms(boxes[scores > 0.5], scores[scores > 0.5], 0.4)
        return boxes[scores > 0.5][kept], torch.einsum("ij,i->j", boxes, scores)

    boxes, scores = boxes_and_scores(30)
    program = castiron.compile(saved(function, tmp_path / "m.pt2", boxes, scores))
    assert "=0..30, 4]" in repr(program)
    for variant in (scores, scores * 0, torch.eye(30)[3]):
        agrees(program, function, boxes, variant)


def test_scores_that_tie_but_for_rounding_are_no_fault():
    weight = 1 + torch.rand(64, 1)

    def function(boxes, parts):
        scores = (parts / weight.T @ weight).flatten()
        return boxes[nms(boxes, scores, 0.5)] * (1 if torch.compiler.is_exporting() else fault)

    boxes, parts = boxes_and_scores(200)[0], torch.rand(200, 64).softmax(1)  # each row sums to 1
    fault = 1
    program = compiled(function, boxes, parts, verify=True)
    assert not torch.equal(program(boxes, parts), function(boxes, parts))
    fault = 1.01
    with pytest.raises(castiron.VerifyError):
        compiled(function, boxes, parts, verify=True)


def test_numbers_from_tensors():
    def function(x, n):
        count, total = n.item(), x.sum().item()
        return x[:count], x[count], x * (total / 2), count * 2, total, x.gt(2).any().item()

    program = compiled(function, torch.randn(9, 4), torch.tensor(3), verify=True)
    for n in (0, 8, -2, -9):
        x = torch.randint(4, (9, 4)).float()
        agrees(program, function, x, torch.tensor(n))
    assert [type(number) for number in program(x, torch.tensor(1))[3:]] == [int, float, bool]
    for n in (9, -10, 2**62):
        with pytest.raises(InputError):
            program(x, torch.tensor(n))


@pytest.mark.parametrize("from_file", [False, True])
def test_assertions_are_input_errors(from_file, tmp_path):
    def function(x, n):
        count = n.item()
        torch._check(count >= 0)
        torch._check(count <= 6)
        torch._check(count % 2 == 0)
        torch._check(x.nonzero().shape[0] == 2)
        torch._assert_async(x.min() >= 0, 'x must not be "negative"')
        return torch.ones(count), torch.einsum("i,j", x, x)  # which has to be decomposed

    x = torch.tensor([0.0, 1, 2])
    example = (x, torch.tensor(2))
    program = (
        castiron.compile(saved(function, tmp_path / "m.pt2", *example))
        if from_file
        else compiled(function, *example)
    )
    agrees(program, function, x, torch.tensor(6))
    for given, n, message in [
        (x, 8, r"forward \(\w+.py:\d+\): the model needs 0 <= n <= 6"),
        (x, 3, r"n % 2\)? == 0"),
        (x + 1, 2, "2"),
        (-x, 2, 'x must not be "negative"'),
    ]:
        with pytest.raises(InputError, match=message):
            program(given, torch.tensor(n))


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(6, 6), nn.Linear(6, 6)

    def forward(self, x):
        def positive(x):
            return torch.cond(x[0, 0] > 0, self.first, torch.sin, (x,)), x[x[:, 1] > 0]

        y, rows = torch.cond(x.sum() > 0, positive, lambda x: (self.second(x), x[:1] * 2), (x,))
        return y + x, rows, torch.cond(x.shape[0] > 8, torch.cos, torch.tanh, (y,))


def test_branches_nest_and_may_differ_in_size():
    model = Branching().eval()
    program = compiled(model, torch.randn(9, 6), dims=ROWS)
    for rows, shift, corner in itertools.product((3, 40), (-1, 1), (-1, 1)):
        x = torch.randn(rows, 6) + shift
        x[0, 0] = corner
        agrees(program, model, x)


class Looping(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(6, 6)

    def forward(self, x, turns):
        bias = x.cos()  # made before the loop, and needed in every turn

        def turn(i, a, b):
            return i + 1, self.layer(b + bias).softmax(1) @ self.layer.weight, a * 0.5 + i

        return torch.while_loop(lambda i, a, b: i < turns, turn, (torch.tensor(0), x, -x))


def test_a_loop_runs_as_often_as_its_data_says():
    model = Looping().eval()
    program = compiled(model, torch.randn(9, 6), torch.tensor(2), dims=(*ROWS, None), verify=True)
    for turns in (0, 1, 5):
        agrees(program, model, torch.randn(3 + turns, 6), torch.tensor(turns))


def test_a_loop_over_a_python_integer():
    def function(x):
        return torch.while_loop(lambda i, x: i < 3, lambda i, x: (i + 1, x * 2 + i), (0, x))

    agrees(compiled(function, torch.randn(4), verify=True), function, torch.randn(4))


def test_scan_and_map():
    def function(x):
        scanned = scan(lambda total, row: (total / 2 + row, total * row), x[0] * 2, x)
        return *scanned, map_rows(lambda row, shift: row.sin() + shift, x, x[1] * 3)

    program, x = compiled(function, torch.randn(2, 4)), torch.randn(2, 4)
    totals = torch.stack([x[0] * 2, x[0] * 2])
    assert_same(program(x), (x[0] + x[1], totals * x, x.sin() + x[1] * 3))
    program = compiled(lambda x: map_rows(torch.sin, x), torch.ones(3, 2), dims=ROWS)
    for rows in (x[:1, :2], x[:, 2:]):
        assert_same(program(rows), rows.sin())


def test_unique():
    def function(x):
        return x.unique(), x.long().unique(return_inverse=True, return_counts=True)

    program = compiled(function, torch.ones(3, 2), dims=ROWS)
    for x in (torch.ones(1, 2), torch.randint(-9, 9, (40, 2)) / 2, 9 * torch.randn(5, 2)):
        agrees(program, function, x)


def test_slices_that_start_where_data_says():
    def function(x, first, last):
        i, j, y = first.item(), last.item(), x.clone()
        y[i:j] = 1
        by_tensors = x[first:last] if RELEASE >= (2, 13) else x  # earlier tracers reject it
        return x[i:j] * 2, y, x[i::2, 1:j], by_tensors, x.narrow(1, j, 2), x.narrow(1, 1, j * j)

    x = torch.randn(8, 10)
    program = compiled(function, x, torch.tensor(1), torch.tensor(2))
    for i, j in [(1, 3), (0, 0), (-7, -2), (5, 2), (20, 3), (-20, -3)]:
        agrees(program, function, x, torch.tensor(i), torch.tensor(j))
    for j in (-1, 4, -11):
        with pytest.raises(InputError):
            program(x, torch.tensor(0), torch.tensor(j))


def test_a_divisor_from_data_may_be_negative():
    def function(i, j):
        return i.item() // j.item(), i.item() % j.item()

    program = compiled(function, torch.tensor(7), torch.tensor(2))
    for i, j in itertools.product((-7, -6, 0, 7), (-2, -1, 3)):
        assert program(torch.tensor(i), torch.tensor(j)) == divmod(i, j)
    with pytest.raises(InputError):
        program(torch.tensor(1), torch.tensor(0))


def test_a_masked_assignment_takes_each_value_of_a_dynamic_length():
    class Splice(torch.nn.Module):
        def forward(self, x, mask, values):
            y = x.clone()
            y[mask] = values
            return y

    args = torch.zeros(5), torch.arange(5) % 2 == 0, torch.tensor([1.0, 2, 3])
    shapes = (None, None, {0: torch.export.Dim("n", min=1, max=5)})
    program = castiron.compile(Splice().eval(), args, dynamic_shapes=shapes, verify=False)
    assert program(*args).tolist() == [1, 0, 2, 0, 3]
