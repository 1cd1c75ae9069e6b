"""Describes how a method is called: the nesting of its arguments and results, and their names."""

import collections
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram
from torch.export.graph_signature import ConstantArgument, InputKind, OutputKind

from castiron._format.bundle import Parameter, Tree
from castiron._frontends.torch.symbolic import SymNumber
from castiron._reference.model import Signature, chosen_outputs
from castiron._reference.torch_private import pytree
from castiron._support.errors import CompileError


@dataclass(frozen=True)
class _Nested:
    """A container's kind and children, or a leaf's place in flattened order and its example."""

    path: str
    kind: str = "leaf"
    children: tuple[tuple[Any, "_Nested"], ...] = ()
    place: int = -1
    example: Any = None

    @property
    def is_complex(self) -> bool:
        return isinstance(self.example, torch.Tensor) and self.example.is_complex()

    def walk(self) -> Iterator["_Nested"]:
        yield self
        for _, child in self.children:
            yield from child.walk()


def read_signature(program: ExportedProgram, outputs: Sequence[str] | None) -> Signature:
    specs, graph = program.graph_signature, program.graph
    leaves = enumerate(user_inputs(program))
    by_position, by_name = program.call_spec.in_spec.children()
    names = [*_positional_names(program, by_position.num_children), *by_name.context]
    inputs: list[_Nested] = []
    nested = [
        _nest(spec, name, leaves)
        for name, spec in zip(names, [*by_position.children(), *by_name.children()], strict=True)
    ]
    parameters = tuple(
        Parameter(argument.path, _tree(argument, inputs), place < by_position.num_children)
        for place, argument in enumerate(nested)
    )

    returned = zip(specs.output_specs, graph.output_node().args[0], strict=True)
    leaves = enumerate(
        node.meta["val"] if isinstance(node, fx.Node) else node
        for spec, node in returned
        if spec.kind == OutputKind.USER_OUTPUT
    )
    kept: list[_Nested] = []
    result = _tree(_select(_nest(program.call_spec.out_spec, "", leaves), outputs), kept)
    for ports in (inputs, kept):
        for name, count in collections.Counter(leaf.path for leaf in ports).items():
            if count > 1:
                raise CompileError(f"Two tensors would both be named {name!r}. Rename a dict key.")
    return Signature(
        parameters,
        tuple(leaf.path for leaf in inputs),
        tuple(leaf.place for leaf in inputs),
        tuple(x.path for argument in nested for x in argument.walk() if x.kind == "leaf"),
        result,
        tuple(leaf.path or "output" for leaf in kept),
        tuple(leaf.place for leaf in kept),
        frozenset(port for port, leaf in enumerate(inputs + kept) if leaf.is_complex),
    )


def user_inputs(program: ExportedProgram) -> list[Any]:
    """The flattened arguments: a fake tensor for each tensor, and the fixed values."""
    placeholders = program.graph.find_nodes(op="placeholder")
    return [
        spec.arg.value if isinstance(spec.arg, ConstantArgument) else node.meta["val"]
        for spec, node in zip(program.graph_signature.input_specs, placeholders, strict=True)
        if spec.kind == InputKind.USER_INPUT
    ]


def _positional_names(program: ExportedProgram, count: int) -> list[str]:
    signature = program.module_call_graph[0].signature
    names = list((signature and signature.forward_arg_names) or ())[:count]
    return names + [f"arg{place}" for place in range(len(names), count)]


def _nest(spec: pytree.TreeSpec, path: str, leaves: Iterator[tuple[int, Any]]) -> _Nested:
    if spec.is_leaf():
        place, example = next(leaves)
        return _Nested(path, place=place, example=example)
    kind, keys = kind_and_keys(spec)
    _check_keys(keys, path)
    children = (
        (key, _nest(child, f"{path}.{key}" if path else str(key), leaves))
        for key, child in zip(keys, spec.children(), strict=True)
    )
    return _Nested(path, kind, tuple(children))


def kind_and_keys(spec: pytree.TreeSpec) -> tuple[str, Sequence[Any]]:
    keys: Sequence[Any] = range(spec.num_children)
    kind = "list" if spec.type is list else "tuple"
    if spec.type is collections.namedtuple:
        kind, keys = "record", spec.context._fields
    elif spec.type in (dict, collections.OrderedDict, collections.defaultdict):
        kind, keys = (
            "dict",
            spec.context[1] if spec.type is collections.defaultdict else spec.context,
        )
    elif names := _field_names(spec):
        kind, keys = "dict", names
    return kind, keys


def _check_keys(keys: Sequence[Any], path: str) -> None:
    for key in keys:
        parts = key if type(key) is tuple else [key]
        if not all(type(part) in (str, int, float, bool, type(None)) for part in parts):
            raise CompileError(
                f"{path or 'The result'} has the key {key!r}. A compiled model's dicts can have "
                "strings, numbers and tuples of those as keys."
            )


def _field_names(spec: pytree.TreeSpec) -> Sequence[Any]:
    """The fields of a dataclass or ModelOutput, wherever its flattening keeps them."""
    context = spec.context if isinstance(spec.context, list | tuple) else ()
    for names in (*context, context):
        one_each = isinstance(names, list | tuple) and len(names) == spec.num_children
        if one_each and all(isinstance(name, str | int) for name in names):
            return list(names)
    return ()


def _select(result: _Nested, outputs: Sequence[str] | None) -> _Nested:
    """One named result stands alone; several make a tuple, in the order given."""
    if outputs is None:
        return result
    known = {node.path or "output": node for node in result.walk()}
    leaves = (name for name, node in known.items() if node.kind == "leaf")
    chosen = [known[name] for name in chosen_outputs(outputs, known, leaves)]
    return chosen[0] if len(chosen) == 1 else _Nested("", "tuple", tuple(enumerate(chosen)))


def _tree(node: _Nested, ports: list[_Nested]) -> Tree:
    """Describe `node`, appending the leaves that are tensors to `ports`."""
    if node.kind in ("dict", "record"):
        return {node.kind: [[key, _tree(child, ports)] for key, child in node.children]}
    if node.kind != "leaf":
        return {node.kind: [_tree(child, ports) for _, child in node.children]}
    if isinstance(node.example, bool | int | float | str | None):
        return {"fixed": node.example}
    if not isinstance(node.example, torch.Tensor | SymNumber):
        raise CompileError(
            f"{node.path or 'The result'} is a {type(node.example).__name__}. A compiled model "
            "takes and returns tensors, numbers, and strings that are fixed at compile time."
        )
    if all(port is not node for port in ports):
        ports.append(node)
    kind = "tensor" if isinstance(node.example, torch.Tensor) else "scalar"
    return {kind: next(place for place, port in enumerate(ports) if port is node)}
