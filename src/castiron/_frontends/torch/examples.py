"""Checks example inputs against a program that is already exported."""

from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind

from castiron._frontends.torch.signature import user_inputs
from castiron._reference.tensors import describe
from castiron._reference.torch_private import pytree
from castiron._support.errors import CompileError


def fitted(example: tuple[tuple[Any, ...], dict[str, Any]], program: ExportedProgram) -> Any:
    """The example, nested as the program's own. Its tensors alone will do, in their order."""
    (args, kwargs), nesting, wanted = example, program.call_spec.in_spec, user_inputs(program)
    tensors = [place for place, leaf in enumerate(wanted) if isinstance(leaf, torch.Tensor)]
    if not kwargs and len(args) == len(tensors) and all(map(torch.is_tensor, args)):
        given = dict(zip(tensors, args, strict=True))
        leaves = [given.get(place, leaf) for place, leaf in enumerate(wanted)]
    else:
        try:
            leaves = nesting.flatten_up_to(example)
        except ValueError as error:
            raise CompileError(f"The examples are not the program's arguments: {error}") from None
    for number, place in enumerate(tensors):
        if not _fits(leaves[place], wanted[place]):
            raise CompileError(
                f"Example tensor {number} is {describe(leaves[place])}, but the program takes "
                f"{describe(wanted[place])}."
            )
    return pytree.tree_unflatten(leaves, nesting)


def refuse_merged_inputs(program: ExportedProgram) -> None:
    """Given one tensor for two arguments, torch.export makes a program that reads only one."""
    specs, nodes = program.graph_signature.input_specs, program.graph.find_nodes(op="placeholder")
    inputs = [n for spec, n in zip(specs, nodes, strict=True) if spec.kind == InputKind.USER_INPUT]
    first_given: dict[int, torch.fx.Node] = {}
    for node, leaf in zip(inputs, pytree.tree_leaves(program.example_inputs or ()), strict=False):
        first = first_given.setdefault(id(leaf), node) if torch.is_tensor(leaf) else node
        if first is not node and bool(first.users) != bool(node.users):
            raise CompileError(
                f"The program was exported with one tensor as both {first.name!r} and "
                f"{node.name!r}, so it reads only one of them. Export it with separate tensors."
            )


def _fits(leaf: Any, wanted: torch.Tensor) -> bool:
    if not torch.is_tensor(leaf) or (leaf.dtype, leaf.ndim) != (wanted.dtype, wanted.ndim):
        return False
    return all(a == b for a, b in zip(leaf.shape, wanted.shape, strict=True) if isinstance(b, int))
