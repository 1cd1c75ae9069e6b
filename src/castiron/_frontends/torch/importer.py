"""Walks an ATen graph, and builds the nodes that compute the same."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from castiron._frontends.torch.control_flow import CONTROL_FLOW
from castiron._frontends.torch.converters.complex_numbers import (
    complex_converter,
    involves_complex,
    map_complex,
    split,
)
from castiron._frontends.torch.converters.registry import CONVERTERS, Converter, widened
from castiron._frontends.torch.delegated import call_of_torch
from castiron._frontends.torch.functional import out_of_place
from castiron._frontends.torch.numbers import NUMBER_OPERATORS
from castiron._frontends.torch.origins import origin_of
from castiron._frontends.torch.preparations import PREPARATIONS
from castiron._frontends.torch.refusals import Refusals
from castiron._frontends.torch.scalars import Real, as_tensor, calculate
from castiron._frontends.torch.selections import measures_itself
from castiron._frontends.torch.symbolic import Sizes
from castiron._ir.graph import TensorType, Value
from castiron._ir.quantised import may_be_weights
from castiron._ir.sizes import Symbolic
from castiron._reference.tensors import Unsupported, to_constant, to_tensor
from castiron._reference.torch_private import (
    HigherOrderOperator,
    OpOverload,
    name_of,
    pytree,
    schema_of,
)

aten = torch.ops.aten

_MISSING = object()  # the result of a node that was refused, or that reads such a result
# Their converters give one repeated number, which takes no room.
_FILLS = ("empty", "full", "ones", "zeros")


def needed_for(graph: fx.Graph, results: Sequence[Any]) -> set[fx.Node]:
    """The nodes that the results depend on, and the assertions."""
    needed = {node for node in results if isinstance(node, fx.Node)}
    for node in reversed(graph.nodes):
        asserts = isinstance(node.target, OpOverload) and not schema_of(node.target).returns
        if node in needed or (asserts and not _holds_anyway(node)):
            needed.update([node, *node.all_input_nodes])
    return needed


def _holds_anyway(assertion: fx.Node) -> bool:
    """Those on a tensor's type, and on where a view starts in memory, which a Graph leaves open."""
    operands = (x for test in assertion.all_input_nodes for x in (test, *test.all_input_nodes))
    return assertion.target is aten._assert_tensor_metadata.default or any(
        x.target is aten.sym_storage_offset.default for x in operands
    )


class Importer:
    """Converts the nodes of one fx graph into the frame of `sizes`."""

    def __init__(self, sizes: Sizes, refusals: Refusals) -> None:
        self.context = sizes.frame
        self.sizes = sizes
        self.refusals = refusals
        self.values: dict[fx.Node, Any] = {}

    def run(self, graph: fx.Graph, needed: set[fx.Node]) -> None:
        """The placeholders must have their values already."""
        for node in graph.nodes:
            if node in needed and node.op != "placeholder":
                self.attempt(node, self.convert, node)
                self.sizes.learn(node.meta.get("val"), self.values[node])

    def inline(self, sizes: Sizes, module: fx.GraphModule, operands: Sequence[Any]) -> list[Any]:
        """The results of a branch or of a part of a loop."""
        inner, origin = Importer(sizes, self.refusals), self.context.origin
        for node, operand in zip(module.graph.find_nodes(op="placeholder"), operands, strict=True):
            inner.values[node] = operand
            sizes.learn(node.meta.get("val"), operand)
        results = pytree.tree_leaves(module.graph.output_node().args[0])
        inner.run(module.graph, needed_for(module.graph, results))
        self.refusals.raise_if_any()
        self.context.origin = origin
        return list(fx.map_arg(results, inner.values.__getitem__))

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
            is_handled = target in CONVERTERS or target in NUMBER_OPERATORS
            if isinstance(target, OpOverload) and not is_handled:
                raise Unsupported
            return self._stand_in(node)
        if target is operator.getitem:
            return self._result(node, *args)
        if all(map(_is_known, operands)) and _folds(target) and not _widens(node, operands):
            return _evaluate(node, args, kwargs)
        self.context.origin, self.context.limits.reader = origin_of(node), node
        if target in NUMBER_OPERATORS:
            return NUMBER_OPERATORS[target](self.sizes, node, *args, **kwargs)
        if target in CONTROL_FLOW:
            return CONTROL_FLOW[target](self.sizes, self.inline, *args, **kwargs)
        if not isinstance(target, OpOverload | HigherOrderOperator):
            return calculate(self.context, target.__name__, *args)
        if isinstance(target, HigherOrderOperator):
            raise Unsupported
        if involves_complex(node):
            converter = complex_converter(target)
            args, kwargs = map_complex(node, lambda x: split(self.context, x), args, kwargs)
        elif target in CONVERTERS:
            converter = CONVERTERS[target]
        elif self.context.calls_torch:
            return call_of_torch(self.sizes, node, target, args, kwargs)
        else:
            raise Unsupported
        try:
            return self._apply(converter, node, target, args, kwargs)
        except TypeError as error:
            if all(map(_is_static, operands)):
                raise
            raise Unsupported("it needs sizes and numbers that are fixed") from error

    def _result(self, node: fx.Node, results: Sequence[Any], place: int) -> Any:
        if results[place] is None:
            self.refusals.add(node.all_input_nodes[0], f"its result {place} is not supported")
            return self._stand_in(node)
        return results[place]

    def _apply(
        self, converter: Converter, node: fx.Node, target: OpOverload, args: Any, kwargs: Any
    ) -> Any:
        c, examples = self.context, node.meta["val"]
        several = isinstance(examples, list | tuple)
        args, kwargs = pytree.tree_map_only(Real, lambda x: as_tensor(c, x), (args, kwargs))
        args, kwargs = _with_defaults(target, args, kwargs)
        if target in PREPARATIONS:
            args = PREPARATIONS[target](self.sizes, examples, *args)
        if measures_itself(target):
            found = converter.convert(c, *args, **kwargs)
            self.sizes.learn(examples, found)
            if several:
                return list(map(self.sizes.conformed, found, map(self.sizes.type, examples)))
            return self.sizes.conformed(found, self.sizes.type(examples))
        c.expected = [
            self.sizes.type(example) if isinstance(example, torch.Tensor) else None
            for example in (examples if several else [examples])
        ]
        c.traced = node
        if converter.computes:
            args = pytree.tree_map_only(Value, lambda x: c.cast(x, widened(x.dtype)), args)
        made = converter.convert(c, *args, **kwargs)
        results = [
            self._as_expected(target, value, wanted) if value and wanted else value
            for value, wanted in zip(made if several else [made], c.expected, strict=True)
        ]
        return results if several else results[0]

    def _as_expected(self, target: OpOverload, value: Value, wanted: TensorType) -> Value:
        value = self.sizes.conformed(self.context.cast(value, wanted.dtype), wanted)
        assert value.type == wanted, f"{target}: {value}, not {wanted}"
        return value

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
        else not isinstance(operand, Symbolic | Real)
    )


def _is_static(operand: Any) -> bool:
    return all(map(_is_known, operand.shape if isinstance(operand, Value) else [operand]))


def _folds(target: Any) -> bool:
    """Whether to run it now, once, when its operands are known."""
    if not isinstance(target, OpOverload):
        return not isinstance(target, HigherOrderOperator)
    is_random = torch.Tag.nondeterministic_seeded in target.tags
    fills = any(word in name_of(target).split("_") for word in _FILLS)
    # Quantised weights must stay integers.
    expands = target.namespace != "aten" and name_of(target).startswith("dequantize")
    return not (
        is_random or fills or schema_of(target).is_mutable or (expands and target in CONVERTERS)
    )


def _widens(node: fx.Node, operands: Sequence[Any]) -> bool:
    """Whether it makes wider numbers of what may be quantised weights, which stay integers."""
    result = node.meta.get("val")
    if node.target not in CONVERTERS or not isinstance(result, torch.Tensor):
        return False
    weights = (x for x in operands if isinstance(x, Value) and may_be_weights(x))
    return result.element_size() > 1 and any(x.shape == result.shape for x in weights)


def _evaluate(node: fx.Node, args: Any, kwargs: Any) -> Any:
    """Let PyTorch compute a node whose operands are all known, with or without a converter."""
    args, kwargs = pytree.tree_map_only(Value, lambda x: to_tensor(x.data, x.dtype), (args, kwargs))
    args, kwargs = map_complex(node, lambda x: torch.complex(*x.unbind(-1)), args, kwargs)
    target: Any = node.target
    if out_of_place(target) is not target:
        args = (args[0].clone(), *args[1:])
    try:
        result = target(*args, **kwargs)
    except (RuntimeError, IndexError) as error:
        raise Unsupported(f"it fails on the model's constants: {error}") from None
    return pytree.tree_map_only(torch.Tensor, to_constant, result)


def _with_defaults(target: OpOverload, args: Any, kwargs: Any) -> tuple[list[Any], dict[str, Any]]:
    positional, named = list(args), {}
    for argument in schema_of(target).arguments[len(args) :]:
        value = kwargs.get(argument.name, argument.default_value)
        if argument.kwarg_only:
            named[argument.name] = value
        else:
            positional.append(value)
    return positional, named
