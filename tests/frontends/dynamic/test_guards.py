"""A size at which the program would be wrong is refused, in the user's words."""

import pytest
import torch
from torch import nn
from torch.export import Dim

import castiron
from castiron import CompileError, InputError, VerifyError
from castiron._reference.torch_private import RELEASE
from frontends.dynamic.sizing import agrees, compiled, module_of, saved


def test_bounds_multiples_and_equalities():
    batch, k = Dim("batch", min=1, max=4), Dim("k", min=1, max=3)
    dims = ({0: batch, 1: 8 * k}, {0: batch, 1: 2 * k + 1})
    program = compiled(lambda x, y: x + y[:, :1], torch.ones(2, 16), torch.ones(2, 5), dims=dims)
    for shapes, message in [
        (((5, 8), (5, 3)), r"input 'x' needs shape \[batch=1..4, k \* 8=8..24\], got \[5, 8\]"),
        (((0, 8), (0, 3)), r"batch=1..4"),
        (((1, 32), (1, 9)), r"8..24"),
        (((1, 12), (1, 3)), "dimension 1 of input 'x' must be a multiple of 8; got 'x' .1, 12."),
        (((2, 8), (3, 3)), "input 'y' must be batch, where batch comes from dimension 0 of .*'x'"),
        (((1, 8), (1, 5)), r"dimension 1 of input 'y' must be k \* 2 \+ 1"),
    ]:
        with pytest.raises(InputError, match=message):
            program(*map(torch.ones, shapes))


def branching(x, y):
    is_special = x.shape[0] % 3 == 0 and x.shape[0] > y["a"].shape[0] and x.shape[0] / 2 != 6
    return (x * 2 if is_special else x), y["a"] + 1


def test_what_the_tracer_of_a_file_saw_is_enforced(tmp_path):
    example = (torch.ones(6), {"a": torch.ones(4)})
    dims = ({0: Dim.AUTO(max=20)}, {"a": {0: Dim.AUTO(max=20)}})
    program = castiron.compile(saved(branching, tmp_path / "m.pt2", *example, dims=dims))
    agrees(program, branching, torch.ones(18), {"a": torch.ones(17)})
    for sizes, message in [
        ((7, 4), r"x.shape\[0\] % 3 == 0"),
        ((6, 6), r"x.shape\[0\] > y.a.shape\[0\]"),
        ((12, 4), r"x.shape\[0\] / 2 != 6"),
    ]:
        with pytest.raises(InputError, match=message):
            program(torch.ones(sizes[0]), {"a": torch.ones(sizes[1])})


@pytest.mark.skipif(RELEASE < (2, 14), reason="torch.export rejects such dynamic_shapes")
@pytest.mark.parametrize("strict", [False, True])
def test_guards_on_starred_arguments(strict):
    class Model(nn.Module):
        def forward(self, *inputs, **named):
            return inputs[1] if inputs[1].shape[0] > named["z"].shape[0] else inputs[0]

    args, kwargs = (torch.ones(2), torch.ones(6)), {"z": torch.ones(3)}
    dims = torch.export.ShapesCollection()
    dims[args[1]] = dims[kwargs["z"]] = {0: Dim.AUTO(max=9)}
    exported = torch.export.export(Model(), args, kwargs, dynamic_shapes=dims, strict=strict)
    program = castiron.compile(exported, verify=False)
    assert program(torch.ones(2), torch.ones(5), z=torch.ones(4)).shape == (5,)
    with pytest.raises(InputError, match="was exported for sizes with"):
        program(torch.ones(2), torch.ones(4), z=torch.ones(5))


@pytest.mark.parametrize("code", ["math.sin(L['x'].size()[0]) > 0", "L['other'].size()[0] == 3"])
def test_a_guard_that_cannot_be_checked_is_refused(code):
    dims = ({0: Dim("n", max=8)},)
    exported = torch.export.export(module_of(lambda x: -x), (torch.ones(2),), dynamic_shapes=dims)
    exported._guards_code = [code]
    with pytest.raises(CompileError, match="castiron cannot check that"):
        castiron.compile(exported)


def test_a_guard_on_strides_does_not_bar_a_size_of_one():
    dims = ({0: Dim("n", max=8)},)
    exported = torch.export.export(module_of(lambda x: -x), (torch.ones(2),), dynamic_shapes=dims)
    n = "L['x'].size()[0]"
    stride = f"torch.sym_max(1, {n})"
    exported._guards_code = [f"{stride} != {n} * {stride}", f"{stride} != 5", f"{n} > 0"]
    program = castiron.compile(exported)
    agrees(program, torch.neg, torch.ones(1))
    for size in (0, 5):
        with pytest.raises(InputError, match="was exported for sizes with"):
            program(torch.ones(size))


@pytest.mark.parametrize("dim", [Dim("n"), Dim.DYNAMIC, 2 * Dim("n")])
def test_a_missing_upper_bound(dim):
    with pytest.raises(CompileError, match=r"(?s)Dimension 1 of input 'x' .*Dim\('n', max=64\)"):
        compiled(lambda x: -x, torch.ones(2, 4), dims=({1: dim},))


def test_an_exported_program_takes_no_dynamic_shapes():
    exported = torch.export.export(nn.ReLU(), (torch.ones(2),))
    with pytest.raises(CompileError, match="already exported"):
        castiron.compile(exported, dynamic_shapes=({0: Dim("n", max=4)},))


def test_the_tracer_assumes_two_rows_and_says_nothing(tmp_path):
    def file(dim):
        return saved(lambda x: x[:2] + 1, tmp_path / "m.pt2", torch.ones(4), dims=({0: dim},))

    with pytest.raises(CompileError, match=r"(?s)does not hold at x.shape\[0\] = 1.*min=2"):
        castiron.compile(file(Dim("n", min=1, max=8)))
    program = castiron.compile(file(Dim("n", max=8)), verify=False)
    agrees(program, lambda x: x[:2] + 1, torch.ones(2))
    with pytest.raises(InputError, match="must have 2 elements"):
        program(torch.ones(1))


def test_a_squeeze_would_change_the_rank_at_a_size_of_one(caplog):
    program = compiled(lambda x: x.squeeze(), torch.ones(4, 1), dims=({0: Dim("n", max=8)},))
    assert "A call with n = 1 will be refused" in caplog.text
    with pytest.raises(InputError, match="squeeze needs n != 1"):
        program(torch.ones(1, 1))
    with pytest.raises(CompileError, match=r"(?s)at n = 1.*differ in number, rank.*min=2"):
        compiled(lambda x: x.squeeze(), torch.ones(4, 1), dims=({0: Dim("n", min=1, max=8)},))


@pytest.mark.parametrize(
    ("wrong_at", "place"),
    [
        ((8, 9), "h = 8, w = 9"),
        ((8, 2), "h = 8, w = 2"),
        ((2, 9), "h = 2, w = 9"),
        ((5, 4), "h = 5, w = 4"),
    ],
)
def test_verify_tries_the_bounds_and_swapped_sizes(wrong_at, place):
    def function(x):
        return x + (not torch.compiler.is_exporting() and x.shape == wrong_at)

    dims = ({0: Dim("h", min=2, max=8), 1: Dim("w", min=2, max=9)},)
    with pytest.raises(VerifyError, match=f"at {place}"):
        compiled(function, torch.randn(4, 5), dims=dims, verify=True)


def test_a_size_that_pytorch_cannot_run_is_reported(caplog):
    dims = ({0: Dim("n", min=2, max=9)}, None)
    compiled(lambda x, i: x[i], torch.randn(6), torch.tensor([5]), dims=dims, verify=True)
    assert "fails at n = 2" in caplog.text and "not checked" in caplog.text


class Head(nn.Module):
    """Keeps its anchors from call to call, and reads its strides as floats, as YOLO's does."""

    def __init__(self):
        super().__init__()
        self.stride, self.shape, self.anchors = torch.tensor([8.0]), None, None
        self.eval()

    def forward(self, x):
        if self.shape != x.shape:
            anchors = torch.arange(x.shape[1]) * x.new_full((x.shape[1],), self.stride[0])
            self.shape, self.anchors = x.shape, anchors
        return x + self.anchors


WIDTH = ({1: Dim.AUTO(min=2, max=20)},)


def test_a_fresh_model_with_a_cache_works_at_every_size_and_is_left_alone():
    model = Head()
    program = compiled(model, torch.ones(1, 6), dims=WIDTH, verify=True)
    assert model.anchors is None
    agrees(program, model, torch.ones(1, 11))


@pytest.mark.parametrize("cached", [2, 6])
def test_a_model_that_has_run_works_at_every_size(cached):
    model = Head()
    model(torch.ones(1, cached))
    program = compiled(model, torch.ones(1, 6), dims=WIDTH, verify=True)
    for width in (2, 3, 6, 20):
        agrees(program, model, torch.ones(1, width))


def test_a_guard_that_pins_the_size_of_a_file_is_refused(tmp_path):
    def function(x):
        return x if x.shape[0] % 16 == 6 else -x

    file = saved(function, tmp_path / "m.pt2", torch.ones(6), dims=({0: Dim.AUTO(max=20)},))
    with pytest.raises(CompileError, match="holds only where it is 6"):
        castiron.compile(file)
