"""Walks an exported program's ATen graph, and builds the Graph that computes the same."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import is_fake
from torch.export import ExportedProgram
from torch.export.graph_signature import ConstantArgument, InputKind, OutputKind
from torch.utils import _pytree as pytree

from castiron._capture.converters import CONVERTERS, Context
from castiron._capture.converters.registry import widened
from castiron._capture.functional import out_of_place
from castiron._capture.origins import origin_of
from castiron._capture.refusals import Refusals
from castiron._capture.symbolic import Sizes
from castiron._capture.tensors import Unsupported, to_array, to_constant, to_tensor
from castiron._errors import CompileError
from castiron._graph.graph import Graph, State, Value, Write
from castiron._graph.sizes import Symbolic
from castiron._passes.rewrite import drop_dead_code

_MISSING = object()  # the result of a node that was refused, or that reads such a result
_HOLDS_SINCE_EXPORT = (torch.ops.aten._assert_tensor_metadata.default,)
# Their converters give one repeated number, which takes no room.
_FILLS = ("empty", "full", "ones", "zeros")


def import_program(program: ExportedProgram, kept: Sequence[int]) -> Graph:
    """The Graph takes the tensor arguments, and returns the results whose places are in `kept`."""
    signature = program.graph_signature
    results = list(zip(signature.output_specs, program.graph.output_node().args[0], strict=True))
    returned = [node for spec, node in results if spec.kind == OutputKind.USER_OUTPUT]
    outputs = [returned[place] for place in kept]
    writes = {spec.target: node for spec, node in results if spec.target}
    needed = _needed(program.graph, [*outputs, *writes.values()])

    importer = Importer()
    inputs, state, targets = [], [], {}
    placeholders = program.graph.find_nodes(op="placeholder")
    for spec, node in zip(signature.input_specs, placeholders, strict=True):
        if isinstance(spec.arg, ConstantArgument):
            importer.values[node] = spec.arg.value
        elif spec.kind == InputKind.USER_INPUT:
            inputs.append(importer.define(node))
            targets[node.name] = inputs[-1]
        elif spec.target in writes:
            targets[spec.target] = importer.define(node)
            state.append(State(targets[spec.target], to_array(_stored(program, spec.target))))
        elif node in needed and spec.kind != InputKind.TOKEN:
            importer.attempt(node, to_constant, _stored(program, spec.target))
    for node in program.graph.nodes:
        if node in needed and node.op != "placeholder":
            importer.attempt(node, importer.convert, node)
    importer.refusals.raise_if_any()

    return drop_dead_code(
        Graph(
            inputs=tuple(inputs),
            nodes=tuple(importer.context.nodes),
            outputs=tuple(importer.values[node] for node in outputs),
            state=tuple(state),
            writes=tuple(Write(targets[name], importer.values[n]) for name, n in writes.items()),
        )
    )


def _needed(graph: fx.Graph, results: Sequence[fx.Node]) -> set[fx.Node]:
    """The nodes that the results depend on, and the assertions."""
    needed = set(results)
    for node in reversed(graph.nodes):
        asserts = isinstance(node.target, OpOverload) and not node.target._schema.returns
        if node in needed or (asserts and node.target not in _HOLDS_SINCE_EXPORT):
            needed.update([node, *node.all_input_nodes])
    return needed


def _stored(program: ExportedProgram, name: Any) -> torch.Tensor:
    tensor = program.constants.get(name, program.state_dict.get(name))
    if not isinstance(tensor, torch.Tensor):
        raise CompileError(f"The model reads {name!r}, which is not a tensor in the program.")
    if tensor.is_meta or is_fake(tensor):
        raise CompileError(
            f"The constant {name!r} has no data: it is a {'meta' if tensor.is_meta else 'fake'} "
            "tensor. Load the weights first; if an earlier export left it behind, build the model "
            "again."
        )
    return tensor


class Importer:
    def __init__(self) -> None:
        self.context = Context()
        self.sizes = Sizes()
        self.refusals = Refusals()
        self.values: dict[fx.Node, Any] = {}

    def define(self, node: fx.Node) -> Value:
        try:
            value = self.values[node] = Value(self.sizes.type(node.meta["val"]), name=node.name)
        except Unsupported as reason:
            raise CompileError(f"Cannot compile the input {node.name!r}: {reason}.") from None
        return value

    def attempt(self, node: fx.Node, convert: Any, *args: Any) -> None:
        """Give `node` its value. After a refusal, go on, so that one message can list them all."""
        try:
            self.values[node] = convert(*args)
        except Unsupported as reason:
            self.refusals.add(node, str(reason))
            self.values[node] = self._stand_in(node)

    def convert(self, node: fx.Node) -> Any:
        if node.op == "get_attr":
            found = operator.attrgetter(str(node.target))(node.graph.owning_module)
            return to_constant(found) if isinstance(found, torch.Tensor) else found
        target = out_of_place(node.target)
        args: Any = fx.map_arg(node.args, self.values.__getitem__)
        kwargs = fx.map_arg(node.kwargs, self.values.__getitem__)
        operands = pytree.tree_leaves((args, kwargs))
        if any(operand is _MISSING for operand in operands):
            if isinstance(target, OpOverload) and target not in CONVERTERS:
                raise Unsupported
            return self._stand_in(node)
        if target is operator.getitem:
            return self._result(node, *args)
        if all(map(_is_known, operands)) and _folds(target):
            return _evaluate(target, args, kwargs)
        if target not in CONVERTERS:
            raise Unsupported
        return self._apply(node, target, args, kwargs)

    def _result(self, node: fx.Node, results: Sequence[Any], place: int) -> Any:
        if results[place] is None:
            self.refusals.add(node.all_input_nodes[0], f"its result {place} is not supported")
            return self._stand_in(node)
        return results[place]

    def _apply(self, node: fx.Node, target: OpOverload, args: Any, kwargs: Any) -> Any:
        c, converter, examples = self.context, CONVERTERS[target], node.meta["val"]
        several = isinstance(examples, list | tuple)
        c.origin = origin_of(node)
        c.expected = [
            self.sizes.type(example) if isinstance(example, torch.Tensor) else None
            for example in (examples if several else [examples])
        ]
        args, kwargs = _with_defaults(target, args, kwargs)
        if converter.computes:
            args = pytree.tree_map_only(Value, lambda x: c.cast(x, widened(x.dtype)), args)
        made = converter.convert(c, *args, **kwargs)
        results = [
            value and c.cast(value, wanted.dtype) if wanted else value
            for value, wanted in zip(made if several else [made], c.expected, strict=True)
        ]
        for value, wanted in zip(results, c.expected, strict=True):
            assert not (value and wanted) or value.type == wanted, (
                f"{target}: {value}, not {wanted}"
            )
        return results if several else results[0]

    def _stand_in(self, node: fx.Node) -> Any:
        try:
            return pytree.tree_map(
                lambda x: Value(self.sizes.type(x)) if isinstance(x, torch.Tensor) else _MISSING,
                node.meta.get("val"),
            )
        except Unsupported:
            return _MISSING


def _is_known(operand: Any) -> bool:
    return (
        operand.data is not None
        if isinstance(operand, Value)
        else not isinstance(operand, Symbolic)
    )


def _folds(target: Any) -> bool:
    """Whether to run it now, once, when its operands are known."""
    if not isinstance(target, OpOverload):
        return not isinstance(target, torch._ops.HigherOrderOperator)
    is_random = torch.Tag.nondeterministic_seeded in target.tags
    fills = any(word in target._opname.split("_") for word in _FILLS)
    return not (is_random or fills or target._schema.is_mutable)


def _evaluate(target: Any, args: Any, kwargs: Any) -> Any:
    """Let PyTorch compute a node whose operands are all known, with or without a converter."""
    args, kwargs = pytree.tree_map_only(Value, lambda x: to_tensor(x.data, x.dtype), (args, kwargs))
    try:
        result = target(*args, **kwargs)
    except (RuntimeError, IndexError) as error:
        raise Unsupported(f"it fails on the model's constants: {error}") from None
    return pytree.tree_map_only(torch.Tensor, to_constant, result)


def _with_defaults(target: OpOverload, args: Any, kwargs: Any) -> tuple[list[Any], dict[str, Any]]:
    positional, named = list(args), {}
    for argument in target._schema.arguments[len(args) :]:
        value = kwargs.get(argument.name, argument.default_value)
        if argument.kwarg_only:
            named[argument.name] = value
        else:
            positional.append(value)
    return positional, named
