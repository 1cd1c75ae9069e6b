"""Every size in a declared range gives eager PyTorch's answer, or the compile says why not."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from checking import assert_same, eager, layers, net
from interop.onnx.test_operators import run
from torch import nn
from torch.export import Dim

import castiron
from castiron import CompileError, InputError
from castiron._frontends.torch.size_coverage import capture_model
from castiron._interop.pte import runtime
from castiron._interop.pte.calls import Calls, exported
from castiron._interop.pte.child import Session
from castiron._interop.pte.contents import read_contents
from castiron._interop.sizes import assumptions
from castiron._reference.answers import decibels
from frontends.dynamic.sizing import agrees, compiled, module_of, saved


def between(low, high):
    return Dim.DYNAMIC(min=low, max=high)


def ramp(*shape):
    """Unlike noise, it shows which elements were taken."""
    return torch.arange(torch.Size(shape).numel()).reshape(shape).cos() + 2


def last_ten(x):
    return x[:, -10:].mean(1)


def by_length(x):
    return x.cumsum(1) if x.shape[1] > 12 else x[:, :1] * x.shape[1]


@pytest.mark.parametrize(
    ("function", "dim", "example"),
    [
        (last_ten, between(2, 24), 20),
        (last_ten, Dim("n", min=1, max=24), 4),
        (lambda x: x[:, 3:9].sum(1) / x[:, :5].shape[1], between(1, 24), 20),
        (by_length, Dim("n", min=1, max=24), 20),
        (lambda x: x.T.squeeze().reshape(-1, 2).flip(0), Dim("n", min=1, max=24), 5),
    ],
)
def test_slices_and_branches_at_every_length(function, dim, example):
    program = compiled(function, ramp(2, example), dims=({1: dim},))
    for length in range(dim.min, 25):
        agrees(program, function, ramp(2, length))


def test_a_branch_on_the_batch_behind_masked_logits():
    def forward(self, x, legal):
        y = self.head(x)
        return (-y if x.shape[0] == 1 else y).masked_fill(~legal, -1e9)

    def arguments(count):
        return ramp(count, 16), (torch.arange(6) < 4).repeat(count, 1)

    model, batch = net(forward, head=nn.Linear(16, 6)), {0: Dim("batch", min=1, max=8)}
    program = compiled(model, *arguments(4), dims=(batch, batch))
    for count in (1, 2, 8):
        assert_same(program(*arguments(count))[:, :4], eager(model, *arguments(count))[:, :4])
    assert sum("linear" in layer.operators for layer in layers(program)) == 1


def test_layers_after_a_branch_on_the_batch_are_stored_once_and_quantised():
    def forward(self, x):
        y = self.body(x.flip(1) if x.shape[0] == 1 else x * 2)
        return y + x[:, :8], y

    model = net(forward, body=nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 8)))
    dims = ({0: Dim("batch", min=1, max=8)},)
    program = castiron.compile(model, (ramp(4, 64),), dynamic_shapes=dims, quantize="w8")
    assert sum("linear" in "".join(layer.operators) for layer in layers(program)) == 2
    for count in (1, 5):
        for got, want in zip(program(ramp(count, 64)), eager(model, ramp(count, 64)), strict=True):
            assert 30 < decibels(got.numpy(), want.numpy()) < 70


def test_a_branch_on_the_batch_that_the_example_does_not_show():
    def function(x):
        return x.clamp(max=1000 if x.shape[0] == 1 else 2000)

    program = compiled(function, ramp(4, 3), dims=({0: Dim("batch", min=1, max=8)},))
    for count in (1, 2):
        agrees(program, function, 1000 * ramp(count, 3))


def test_a_branch_on_the_batch_may_write_state():
    def forward(self, x):
        self.total.add_(x[0] if len(x.shape) and x.shape[0] == 1 else -x.sum(0))
        return self.total * 2

    model = net(forward, total=torch.zeros(3))
    program = compiled(model, ramp(4, 3), dims=({0: Dim("batch", min=1, max=8)},))
    for count in (1, 3, 1):
        assert_same(program(ramp(count, 3)), eager(model, ramp(count, 3)))


@pytest.mark.parametrize("example", [(4, 4), (1, 1)])
def test_sizes_that_are_declared_apart_broadcast(example):
    def function(a, b):
        return (a - b).cumsum(0)

    dims = ({0: between(1, 8)}, {0: between(1, 8)})
    program = compiled(function, *(ramp(n, 3) for n in example), dims=dims, verify=True)
    for sizes in [(4, 4), (1, 4), (8, 1), (1, 1)]:
        agrees(program, function, ramp(sizes[0], 3), ramp(sizes[1], 3) * 2)
    with pytest.raises(InputError, match="the model fails at these sizes"):
        program(ramp(2, 3), ramp(3, 3))


@pytest.mark.slow
def test_a_mask_broadcasts_along_two_axes():
    def function(x, mask):
        return (x.exp() * mask[..., None]).sum(1) / mask.sum(1, True)

    dims = tuple({0: between(1, 8), 1: between(1, 16)} for _ in range(2))
    program = compiled(function, ramp(2, 9, 4), ramp(2, 9), dims=dims)
    for x, mask in itertools.product([(1, 1), (3, 1), (1, 7), (3, 7)], repeat=2):
        agrees(program, function, ramp(*x, 4), ramp(*mask))


def test_a_broadcast_that_cannot_be_exported_is_told(caplog):
    def function(a, b):
        return (a + b)[0] if b.shape[0] < a.shape[0] else a + b

    dims = ({0: between(1, 8)}, {0: between(1, 8)})
    agrees(compiled(function, ramp(4), ramp(4), dims=dims), function, ramp(3), ramp(3))
    assert "would broadcast a 1" in caplog.text


@pytest.mark.parametrize("count", [len, torch.numel, lambda x: x.shape[0]])
def test_a_branch_for_an_empty_input(count):
    def function(x):
        return x.sum(0) + 1 if count(x) == 0 else x.mean(0)

    program = compiled(function, ramp(2, 3), dims=({0: Dim("n", min=0, max=3)},), verify=True)
    for rows in range(4):
        agrees(program, function, ramp(rows, 3))


def test_an_empty_input_that_changes_the_signature_is_refused_for_that():
    def function(x):
        return x.sum() if x.numel() == 0 else x.mean(0)

    program = compiled(function, ramp(2, 3), dims=({0: Dim("n", max=3)},), verify=True)
    with pytest.raises(InputError, match="cannot be exported for n == 0"):
        program(ramp(0, 3))


def test_fold_with_a_dynamic_batch():
    model = nn.Fold((6, 6), 3, padding=1)
    program = compiled(model, ramp(2, 18, 36), dims=({0: Dim("batch", min=1, max=4)},))
    for count in (1, 3):
        agrees(program, model, ramp(count, 18, 36))


def test_an_operator_may_choose_its_algorithm_by_size():
    model = net(lambda self, x: torch.cdist(x, self.bank), bank=torch.randn(20, 6))
    program = compiled(model, torch.randn(10, 6), dims=({0: between(2, 64)},))
    for count in (2, 25, 26, 64):
        agrees(program, model, torch.randn(count, 6))


def test_padding_to_a_multiple_and_cropping():
    def forward(self, x):
        height, width = x.shape[2:]
        padded = F.pad(x, (0, -width % 8, 0, -height % 8), "replicate")
        y = F.interpolate(F.max_pool2d(self.conv(padded), 2), scale_factor=2.0)
        return y[:, :, :height, :width]

    model = net(forward, conv=nn.Conv2d(2, 3, 3, padding=1))
    program = compiled(model, ramp(1, 2, 13, 21), dims=({2: between(9, 40), 3: between(9, 40)},))
    for size in [(16, 24), (9, 32), (39, 10), (40, 40)]:
        agrees(program, model, ramp(1, 2, *size))


@pytest.mark.parametrize("example", [13, 16])
def test_a_guard_on_strides_in_a_file_refuses_no_call(example, tmp_path):
    def function(x):
        return F.pad(x, (0, -x.shape[1] % 8))[:, : x.shape[1]].contiguous().relu()

    file = saved(function, tmp_path / "m.pt2", ramp(3, example), dims=({1: between(9, 40)},))
    program = castiron.compile(file)
    for width in (9, 16, 40):
        agrees(program, function, ramp(3, width))


def test_a_loop_over_a_dynamic_size_is_refused():
    with pytest.raises(CompileError, match=r"(?s)x.unbind.*out of dynamic_shapes"):
        compiled(lambda x: sum(x.unbind()), ramp(5, 2), dims=({0: Dim("n", min=2, max=99)},))


@pytest.mark.parametrize("function", [last_ten, by_length])
def test_an_onnx_file_is_right_at_every_length(function, tmp_path):
    path, dims = tmp_path / "m.onnx", ({1: between(2, 24)},)
    castiron.export(module_of(function), (ramp(2, 20),), dynamic_shapes=dims, to="onnx", path=path)
    for length in (2, 9, 10, 13, 24):
        assert_same(run(path, ramp(2, length)), (function(ramp(2, length)),))


@pytest.mark.parametrize("to", ["onnx", "pte"])
def test_a_file_that_could_not_refuse_a_size_is_not_written(to, tmp_path):
    file = saved(lambda x: x[:2] + 1, tmp_path / "m.pt2", ramp(4), dims=({0: Dim("n", max=8)},))
    with pytest.raises(CompileError, match=r"(?s)= 1: .*the file would be wrong there.*min=2"):
        castiron.export(file, to=to, path=tmp_path / "out")


def run_pte(path, x):
    (method,) = read_contents(str(path)).methods
    return tuple(runtime.run(path, [method], [Session(method.name, [[x]])])[0][0])


NARROWED = {  # the sizes at which the export holds, some at which it does not, and what is told
    "a slice": (last_ten, (10, 11, 64), (2, 7, 9), "10 <= x.shape[1] <= 64"),
    "a branch": (lambda x: x.sum() * (2 if x.shape[1] < 30 else 3), (2, 29), (30,), "<= 29"),
    "a guard": (lambda x: -x if x.shape[1] % 3 else x + 1, (3, 63), (4,), "% 3"),
    "a size of 1": (lambda x: x[:, -2:] / x[:, :2].shape[1], (2, 64), (1,), "2 <= x.shape[1]"),
}


@pytest.mark.parametrize(
    ("case", "to"),
    [(case, "onnx") for case in NARROWED]
    + [pytest.param(case, "pte", marks=pytest.mark.slow) for case in NARROWED],
)
def test_a_file_fails_at_sizes_that_a_users_export_left_out(case, to, tmp_path, caplog):
    function, right, left_out, told = NARROWED[case]
    file = saved(function, tmp_path / "m.pt2", ramp(2, 24), dims=({1: between(1, 64)},))
    castiron.export(file, to=to, path=(path := tmp_path / "out"))
    assert told in caplog.text and "PyTorch itself fails" not in caplog.text
    call = run if to == "onnx" else run_pte
    for length in right:
        assert_same(call(path, ramp(2, length)), (function(ramp(2, length)),))
    for length in left_out:
        with pytest.raises(Exception, match="was exported for" if to == "onnx" else "ExecuTorch"):
            call(path, ramp(2, length))


def test_what_is_lowered_to_a_pte_fails_below_a_narrowed_range(tmp_path):
    file = saved(last_ten, tmp_path / "m.pt2", ramp(2, 24), dims=({1: between(2, 64)},))
    model = capture_model(file, None, None, None, None)
    program = exported(Calls(model.graph, assumptions(model)), model.graph, model.example)
    constants = [*program.buffers(), *program.constants.values()]
    assert_same(program.graph_module(*constants, ramp(2, 10)), (last_ten(ramp(2, 10)),))
    with pytest.raises((IndexError, RuntimeError), match="out of range"):
        program.graph_module(*constants, ramp(2, 9))


def test_a_range_is_told_only_if_a_guard_may_have_narrowed_it(tmp_path, caplog):
    dims = ({1: between(2, 64)},)
    file = saved(lambda x: x.mean(1), tmp_path / "m.pt2", ramp(2, 24), dims=dims)
    castiron.compile(file, verify=False)
    castiron.export(file, to="onnx", path=tmp_path / "out")
    assert_same(run(tmp_path / "out", ramp(2, 1)), (ramp(2, 1).mean(1),))
    assert not caplog.text
    castiron.compile(saved(last_ten, tmp_path / "m.pt2", ramp(2, 24), dims=dims))
    assert "holds only for 10 <= x.shape[1] <= 64" in caplog.text
    assert "PyTorch itself fails" not in caplog.text
