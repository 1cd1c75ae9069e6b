"""Compiles a model and compares it with eager PyTorch, the way that every test does."""

import copy

import numpy as np
import torch
from torch import nn
from torch.utils import _pytree as pytree

import castiron
from castiron._reference.answers import TOLERANCE, error
from castiron._reference.tensors import comparable
from castiron._runtime.program import describe, poison


class Function(nn.Module):
    """A module made from a function. Tensors and modules that it closes over are constants."""

    def __init__(self, function):
        super().__init__()
        self.function = function
        self.eval()

    def forward(self, *args):
        return self.function(*args)


def as_array(tensor):
    return comparable(torch.as_tensor(tensor))


def assert_same(got, want, tolerance=TOLERANCE):
    """Nesting, dtypes, shapes and values."""
    (got, got_nesting), (want, want_nesting) = map(pytree.tree_flatten, (got, want))
    assert got_nesting == want_nesting
    for place, (ours, theirs) in enumerate(zip(got, want, strict=True)):
        if not isinstance(theirs, torch.Tensor):
            assert ours == theirs
            continue
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape), f"output {place}"
        found = error(as_array(ours), as_array(theirs))
        assert found <= tolerance, f"output {place}: error {found:.1e}"


def eager(model, *args):
    with torch.no_grad():
        return model(*copy.deepcopy(args))


def check(model, *args, **options):
    """Compile a module or a function, run it over a poisoned arena, and return the program."""
    model = model if isinstance(model, nn.Module) else Function(model)
    program = castiron.compile(model, args, verify=False, **options)
    poison(program)
    got = program(*copy.deepcopy(args))
    assert_same(pytree.tree_map_only(np.ndarray, torch.from_numpy, got), eager(model, *args))
    return program


def net(forward, **parts):
    """A module in eval mode with this forward. Plain tensors become buffers."""
    model = type("Net", (nn.Module,), {"forward": forward})()
    for name, part in parts.items():
        if type(part) is torch.Tensor:
            model.register_buffer(name, part)
        else:
            setattr(model, name, part)
    return model.eval()


def layers(program):
    """The steps after the one that binds sizes."""
    return describe(program).routines[0].layers[1:]
