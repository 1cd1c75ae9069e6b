"""Compiling, verifying and exporting leave the model, and all that its code reaches, as it was."""

import functools
import threading
import types
import weakref

import pytest
import torch
from checking import assert_same, eager, net
from torch import nn

import castiron

TAPS, TABLES, LOG = {}, {}, []
SCALE = None


@functools.lru_cache(4)
def ramp(width, *, power):
    return torch.rand(width) ** power


class Tangled(nn.Module):
    """Each term of its result comes by a way that a deep copy would share."""

    shared = types.SimpleNamespace()

    def __init__(self):
        super().__init__()
        self.body, self.taps = nn.Sequential(nn.Linear(6, 6), nn.ReLU()), {}
        self.total = nn.Buffer(torch.zeros(6))
        self.table = functools.cache(self._table)
        self.note = self.taps.update
        self.body[0].register_forward_hook(lambda _, __, y: self.taps.update(closure=y))
        self.body[0].register_forward_hook(lambda _, __, y, to=self: to.note(default=y * 2))
        self.body[1].register_forward_hook(functools.partial(self._tap, TAPS))
        self.body[1].register_forward_hook(lambda _, __, y: LOG.append(y))
        self.forward = torch.no_grad()(self.forward)
        self.eval()

    def _table(self, width):
        return self.body[0].bias.cos()[:width]

    def _tap(self, taps, _, __, y):
        taps["global"] = type(self).shared.tap = y + 1

    def forward(self, x):
        global SCALE
        SCALE = torch.full((6,), 3.0) if SCALE is None else SCALE
        table = TABLES.setdefault(6, torch.arange(6.0)) + self.table(6) + ramp(6, power=2)
        self.total += self.body(x).sum(0)
        taps = sum(self.taps.values()) + TAPS["global"] * self.shared.tap + LOG[-1]
        return taps * SCALE + table + self.total


def test_what_a_deep_copy_shares_is_left_alone():
    model, calls = Tangled(), torch.randn(3, 2, 6)
    ramp(6, power=2)  # drawn at random, so the program must have this very one
    before = ramp.cache_info()
    program = castiron.compile(model, (calls[0],))
    castiron.verify(program, model, (calls[1],))
    with pytest.raises(castiron.CompileError):
        castiron.compile(nn.Sequential(model, nn.Linear(5, 1)).eval(), (calls[0],))
    assert not (model.taps or TAPS or TABLES or LOG or vars(model.shared) or model.total.any())
    assert (SCALE, ramp.cache_info(), model.table.cache_info().currsize) == (None, before, 0)
    for x in calls:
        assert_same(program(x), eager(model, x))


def test_a_tensor_in_a_closure_is_not_advanced():
    total = torch.zeros(3)
    model = net(lambda self, x: total.add_(x) * 2)
    program = castiron.compile(model, (torch.ones(3),))
    assert not total.any()
    for x in torch.randn(2, 3):
        assert_same(program(x), eager(model, x))


def test_a_weak_reference_and_what_an_earlier_export_left():
    model, local = (
        net(lambda self, x: owner.total.add_(x) * 2, total=torch.zeros(3)),
        threading.local(),
    )
    owner, x = weakref.proxy(model), torch.ones(3)
    model.register_forward_hook(lambda _, __, y: setattr(local, "y", y))
    torch.export.export(model, (x,))
    left = local.y
    program = castiron.compile(model, (x,))
    assert local.y is left and not model.total.any()
    assert_same(program(x), eager(model, x))


def test_an_export_leaves_a_cache_empty(tmp_path):
    table = functools.cache(lambda width: torch.arange(width).cos())
    model = net(lambda self, x: x + table(x.shape[0]))
    shapes = ({0: torch.export.Dim("n", min=2, max=9)},)
    castiron.export(
        model, (torch.ones(3),), path=tmp_path / "m.onnx", to="onnx", dynamic_shapes=shapes
    )
    assert not table.cache_info().currsize
