"""Runs one of Dynamo's graphs on fake tensors, to learn what each of its nodes does.

The nodes are the model's own calls, such as `F.linear` or `x.add_`. Only the operators that they
dispatch to show which of them write, draw random numbers, or give a view.
"""

import contextlib
import operator
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage, fx, nn
from torch.fx.experimental.symbolic_shapes import ShapeEnv, free_unbacked_symbols

from castiron._frontends.torch.advice import summary
from castiron._frontends.torch.converters.registry import CONVERTERS
from castiron._frontends.torch.symbolic import limits
from castiron._reference import torch_private
from castiron._reference.torch_private import name_of, plain_tensors, pytree, schema_of
from castiron._support.dtypes import DType

# After these, a tensor is more than its values, and a region could not hand it over.
_CHANGES_AUTOGRAD = re.compile(
    r"hook|requires_grad_|retain_grad|^grad$|^backward$|^setattr$|_increment_nesting$"
)
_NUMBERS = (int, float, torch.SymInt, torch.SymFloat, torch.SymBool)


class Unsuited(Exception):
    """The whole graph stays in PyTorch. The message says why."""


class DynamicSize(NamedTuple):
    expression: Any  # Dynamo's, in its symbols
    lowest: int
    highest: int


@dataclass(frozen=True)
class Facts:
    is_tensor: bool
    is_number: bool
    storages: frozenset[UntypedStorage]  # of its results
    creates: frozenset[UntypedStorage] = frozenset()  # those of them that are new
    writes: frozenset[UntypedStorage] = frozenset()
    is_compilable: bool = False  # as far as can be told without trying
    is_weight: bool = False  # a tensor of the model's, which the graph only reads
    requires_grad: bool = False
    order: tuple[int, ...] = ()  # of a tensor's axes in memory, outermost first
    sizes: tuple[DynamicSize | None, ...] = ()  # a tensor's shape, or a number by itself


def facts_of(node: fx.Node) -> Facts:
    facts: Facts = node.meta["facts"]
    return facts


def survey(module: fx.GraphModule, inputs: Sequence[Any]) -> fx.GraphModule:
    """A copy whose nodes have their Facts, and in which nothing reads an in-place call's result."""
    if any(_has_own_behaviour(x) for x in inputs if isinstance(x, Tensor)):
        raise Unsuited("an input is a subclass of Tensor")
    graph = fx.Graph()
    graph.output(graph.graph_copy(module.graph, {}))
    surveyor = _Surveyor(copied := fx.GraphModule(module, graph))
    surveyor.survey(inputs)
    if surveyor.trains:
        raise Unsuited("it is in training mode")
    written = frozenset().union(*(facts_of(node).writes for node in graph.nodes))
    placeholders = graph.find_nodes(op="placeholder")
    for node, value in zip(placeholders, inputs, strict=True):
        if (facts := facts_of(node)).is_tensor and not facts.storages & written:
            is_own = isinstance(value, nn.Parameter) or torch_private.is_static_input(node)
            node.meta["facts"] = replace(facts, is_weight=is_own and not any(facts.sizes))
            # Dynamo passes a float that may vary as a tensor. Read first, it parts no region.
            for user in filter(_reads_float, list(node.users)):
                placeholders[-1].append(user)
    return copied


class _Surveyor(fx.Interpreter):
    def __init__(self, module: fx.GraphModule) -> None:
        super().__init__(module, garbage_collect_values=False)
        self.trains = False
        self._floats: dict[fx.Node, float] = {}

    def survey(self, inputs: Sequence[Any]) -> None:
        for node, value in zip(self.graph.find_nodes(op="placeholder"), inputs, strict=True):
            self._floats |= {user: value.item() for user in node.users if _reads_float(user)}
        mode = torch_private.FakeTensorMode(allow_non_fake_inputs=True, shape_env=ShapeEnv())
        try:
            fakes = [
                mode.from_tensor(x, static_shapes=True) if isinstance(x, Tensor) else x
                for x in inputs
            ]
            with mode, _modes_restored():
                self.run(*fakes)
        except Unsuited:
            raise
        except Exception as error:
            raise Unsuited(f"it fails on fake tensors: {summary(error)}") from error

    def run_node(self, node: fx.Node) -> Any:
        name = str(getattr(node.target, "__name__", node.target))
        if node.op.startswith("call") and _CHANGES_AUTOGRAD.search(name):
            raise Unsuited(f"it calls {name}")
        if node in self._floats:
            node.meta["facts"] = Facts(False, True, frozenset())
            return self._floats[node]
        with _Recorder() as seen:
            value = super().run_node(node)
        operands = [self.env[x] for x in node.all_input_nodes]
        given = _storages(operands)
        if seen.reshapes & given:
            raise Unsuited(f"{name} changes a tensor's shape or memory in place")
        self.trains |= seen.trains and torch.is_grad_enabled()

        facts = replace(_described(node, value), writes=frozenset(seen.writes & given))
        if facts.writes:  # `x[i] = y` has no result to show it
            needs_grad = any(x.requires_grad for x in _tensors(operands))
            facts = replace(facts, requires_grad=needs_grad and torch.is_grad_enabled())
        same = next((x for x in node.all_input_nodes if self.env[x] is value), None)
        if facts.writes and same:
            node.replace_all_uses_with(same)
        if _is_part(node):
            whole = facts_of(node.all_input_nodes[0])
            creates = whole.creates & facts.storages
            facts = replace(facts, creates=creates, is_compilable=whole.is_compilable)
        elif node.op.startswith("call"):
            facts = replace(facts, creates=facts.storages - given)
            is_pure = seen.is_pure and not isinstance(
                node.target, torch_private.HigherOrderOperator
            )
            # The strides that it names are PyTorch's, and a region has its own.
            fits = "as_strided" not in name and _fits_region(node, facts, value, operands)
            facts = replace(facts, is_compilable=is_pure and fits)
        node.meta["facts"] = facts
        return value


class _Recorder(torch_private.TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.writes: set[UntypedStorage] = set()
        self.reshapes: set[UntypedStorage] = set()
        self.is_pure, self.trains = True, False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if schema := schema_of(func):
            given = dict(zip((x.name for x in schema.arguments), args, strict=False))
            self._record(
                func, {x.name: x.default_value for x in schema.arguments} | given | (kwargs or {})
            )
        else:
            self.is_pure = False
        return func(*args, **(kwargs or {}))

    def _record(self, op: Any, arguments: dict[str, Any]) -> None:
        written = [
            x.name for x in schema_of(op).arguments if x.alias_info and x.alias_info.is_write
        ]
        # A norm's schema does not say that it updates its statistics.
        if arguments.get("training") or arguments.get("use_input_stats"):
            written += (x for x in ("running_mean", "running_var") if arguments.get(x) is not None)
        storages = _storages([arguments[name] for name in written])
        self.writes |= storages
        if torch.Tag.inplace_view in op.tags:
            self.reshapes |= storages
        draws = _draws(op, arguments)
        drops_out = draws and bool(re.search("dropout|bernoulli_$", name_of(op)))
        self.trains |= drops_out or "running_mean" in written
        is_known = op.namespace in ("aten", "prim", "prims", "export") or op in CONVERTERS
        self.is_pure &= is_known and not draws and torch.Tag.data_dependent_output not in op.tags


def _is_part(node: fx.Node) -> bool:
    """Whether it takes one of several results."""
    source = node.args[0] if node.target is operator.getitem else None
    return isinstance(source, fx.Node) and not facts_of(source).is_tensor


def _draws(op: Any, arguments: dict[str, Any]) -> bool:
    """Attention and dropout are tagged as random even where they drop nothing."""
    switches = ["dropout_p", "dropout", "train", "training", *["p"] * ("dropout" in name_of(op))]
    is_off = any(arguments.get(name, True) in (0, False) for name in switches)
    return torch.Tag.nondeterministic_seeded in op.tags and not is_off


def _fits_region(node: fx.Node, facts: Facts, value: Any, operands: Sequence[Any]) -> bool:
    traced = pytree.tree_leaves(
        [x.meta.get("example_value") for x in (node, *node.all_input_nodes)]
    )
    if free_unbacked_symbols([x for x in traced if isinstance(x, Tensor)]):
        return False
    if not all(map(_is_plain, _tensors([value, *operands]))):
        return False
    if any(map(torch_private.is_wrapper_subclass, _tensors(value))):
        return False
    if facts.writes and not facts.creates:
        return not node.users
    if facts.is_tensor:
        return not (facts.creates and value.requires_grad and value.is_leaf)
    if facts.creates:
        return all(user.target is operator.getitem for user in node.users)
    return bool(operands) and isinstance(value, (*_NUMBERS, tuple, list))


def _described(node: fx.Node, value: Any) -> Facts:
    traced = node.meta.get("example_value")
    if not isinstance(value, Tensor):
        sizes = (_dynamic_size(traced),)
        return Facts(False, isinstance(value, _NUMBERS), _storages(value), sizes=sizes)
    strides = value.stride() if value.layout == torch.strided else [0] * value.ndim
    strides = [x if isinstance(x, int) else 0 for x in strides]
    return Facts(
        True,
        False,
        _storages(value),
        requires_grad=value.requires_grad,
        order=tuple(sorted(range(value.ndim), key=lambda axis: -strides[axis])),
        sizes=tuple(map(_dynamic_size, getattr(traced, "shape", value.shape))),
    )


def _dynamic_size(size: Any) -> DynamicSize | None:
    traced: Any = size.node if isinstance(size, torch.SymInt) else None
    if traced is None or traced.expr.is_number:
        return None
    bounds = torch_private.bound_sympy(traced.expr, traced.shape_env.var_to_range)
    return DynamicSize(traced.expr, *limits(bounds))


def _reads_float(node: fx.Node) -> bool:
    if node.op != "call_method" or node.target != "item":
        return False
    source = node.all_input_nodes[0]
    return source.op == "placeholder" and source.meta["example_value"].dtype == torch.float64


def _tensors(tree: Any) -> list[Tensor]:
    return [x for x in pytree.tree_leaves(tree) if isinstance(x, Tensor)]


def _storages(tree: Any) -> frozenset[UntypedStorage]:
    parts = (part for x in _tensors(tree) for part in plain_tensors(x))
    return frozenset(x.untyped_storage() for x in parts if x.layout == torch.strided)


def _is_plain(tensor: Tensor) -> bool:
    return all(
        x.device.type == "cpu"
        and x.layout == torch.strided
        and not x.is_nested
        and str(x.dtype).removeprefix("torch.") in DType.__members__
        for x in plain_tensors(tensor)
    )


def _has_own_behaviour(tensor: Tensor) -> bool:
    return any(type(x) not in (Tensor, nn.Parameter) for x in plain_tensors(tensor))


@contextlib.contextmanager
def _modes_restored() -> Iterator[None]:
    """A graph may end in another mode than it began in."""
    dtype, casts = torch.get_autocast_dtype("cpu"), torch.is_autocast_enabled("cpu")
    with torch.set_grad_enabled(torch.is_grad_enabled()):
        try:
            yield
        finally:
            torch.set_autocast_enabled("cpu", casts)
            torch.set_autocast_dtype("cpu", dtype)
