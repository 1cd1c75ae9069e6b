"""Turns TorchScript into a module that torch.export can trace, with PyTorch's converter."""

from typing import Any

from torch import fx
from torch._export.converter import TS2EPConverter, TS2FXGraphConverter, get_block_to_lifted_attrs

from castiron._capture.exporting import summary
from castiron._capture.script_numbers import compute_sizes_in_python
from castiron._errors import CompileError


def as_traceable(script: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> fx.GraphModule:
    """`TS2EPConverter.convert` would go on to export with every dimension dynamic and unbounded."""
    names = [argument.name for argument in script.forward.schema.arguments[1:]]
    if kwargs or len(args) != len(names):
        raise CompileError(f"Give TorchScript all its inputs by position: {', '.join(names)}.")
    try:
        found = TS2EPConverter(script, args)
        lifted, paths = get_block_to_lifted_attrs(found.ts_graph)
        module = TS2FXGraphConverter(
            found.ts_graph,
            found.name_to_param,
            found.name_to_buffer,
            lifted,
            found.name_to_non_tensor_attributes,
            found.name_to_constant,
            paths,
        ).convert()
    except Exception as error:
        raise CompileError(
            f"PyTorch's converter cannot read this TorchScript model: {summary(error)}\n"
            "Compile the nn.Module that it was made from, or a torch.jit.trace of it."
        ) from error
    for node, name in zip(module.graph.find_nodes(op="placeholder"), names, strict=False):
        node.target = name
    compute_sizes_in_python(module)
    return module
