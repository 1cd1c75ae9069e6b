"""Compiles a model once, and compares it with eager PyTorch on many inputs."""

import copy
import inspect

import torch
from checking import assert_same, eager
from torch import nn

import castiron
from castiron._runtime.program import poison


def module_of(function):
    """Unlike `checking.Function`, it keeps the arguments' names, which messages must use."""
    if isinstance(function, nn.Module):
        return function.eval()

    def forward(self, *args):
        return function(*args)

    own = inspect.Parameter("self", inspect.Parameter.POSITIONAL_OR_KEYWORD)
    forward.__signature__ = inspect.Signature(
        [own, *inspect.signature(function).parameters.values()]
    )
    return type("Model", (nn.Module,), {"forward": forward})().eval()


def compiled(model, *args, dims=None, verify=False):
    return castiron.compile(module_of(model), args, dynamic_shapes=dims, verify=verify)


def saved(model, path, *args, dims=None):
    torch.export.save(torch.export.export(module_of(model), args, dynamic_shapes=dims), path)
    return path


def agrees(program, model, *args):
    poison(program)
    assert_same(program(*copy.deepcopy(args)), eager(model, *args))
