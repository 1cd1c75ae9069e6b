"""Turns TorchScript into a module that torch.export can trace, with PyTorch's converter."""

import copy
import functools
from typing import Any

import torch
from torch import fx, nn

from castiron._frontends.torch.advice import summary
from castiron._frontends.torch.script_numbers import compute_sizes_in_python
from castiron._reference.torch_private import (
    pytree,
    torchscript_to_fx,
)
from castiron._support.errors import CompileError


def as_traceable(script: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> nn.Module:
    names = [argument.name for argument in script.forward.schema.arguments[1:]]
    if kwargs or len(args) != len(names):
        raise CompileError(f"Give TorchScript all its inputs by position: {', '.join(names)}.")
    nesting = _result_nesting(script, args)
    try:
        module = torchscript_to_fx(script, args)
    except Exception as error:
        raise CompileError(
            f"PyTorch's converter cannot read this TorchScript model: {summary(error)}\n"
            "Compile the nn.Module that it was made from, or a torch.jit.trace of it."
        ) from error
    for node, name in zip(module.graph.find_nodes(op="placeholder"), names, strict=False):
        node.target = name
    _restore_assignments(module)
    _register_listed_tensors(module)
    compute_sizes_in_python(module)
    # torch.export interprets a GraphModule, and runs none of its hooks.
    plain: nn.Module = type("Script", (nn.Module,), {"forward": type(module).forward})()
    vars(plain).update(vars(module))
    plain.register_forward_hook(lambda _, __, got: nesting.unflatten(pytree.tree_leaves(got)))
    return plain


def _result_nesting(script: nn.Module, args: tuple[Any, ...]) -> pytree.TreeSpec:
    """The converter makes lists of tuples, and drops their fields' names."""
    try:
        with torch.no_grad(), torch.jit.optimized_execution(False):
            return pytree.tree_structure(copy.deepcopy(script)(*copy.deepcopy(args)))
    except (RuntimeError, torch.jit.Error) as error:
        cause = str(error).strip().rpartition("\n")[2]
        raise CompileError(f"The model fails on the example inputs: {cause}") from error


def _register_listed_tensors(module: fx.GraphModule) -> None:
    """The converter leaves a list of tensors, as of an LSTM's weights, among a node's arguments."""

    def registered(part: fx.GraphModule, user: fx.Node, tensor: torch.Tensor) -> fx.Node:
        name = f"listed_tensor{len(vars(part))}"
        setattr(part, name, tensor.detach())
        with part.graph.inserting_before(user):
            return part.graph.create_node("get_attr", name)

    for part in [x for x in module.modules() if isinstance(x, fx.GraphModule)]:
        for node in list(part.graph.nodes):
            register = functools.partial(registered, part, node)
            if any(isinstance(x, torch.Tensor) for x in pytree.tree_leaves(node.args)):
                node.args = pytree.tree_map_only(torch.Tensor, register, node.args)


def _restore_assignments(module: fx.GraphModule) -> None:
    """The converter copies into the attribute, which changes what was read from it before."""

    def assign(path: str, tensor: torch.Tensor) -> None:
        owner, _, name = path.rpartition(".")
        setattr(module.get_submodule(owner), name, tensor)

    for node in module.graph.find_nodes(op="call_function", target=torch.Tensor.copy_):
        old, new = node.args
        node.target, node.args = assign, (old.target, new)
