"""Follows an eager call, to tell what each tensor was computed from, and how."""

import collections
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from castiron._reference.distributions import is_draw
from castiron._reference.torch_private import TorchDispatchMode, name_of, pytree, schema_of

_ROUNDING = 1e-6  # a constraint applied to its own result may still move the last bit
_SAMPLES = 16
_CHANCE = "<random draws>"


@dataclass(frozen=True)
class Flow:
    """Of a tensor's memory."""

    formula: int | None  # equal for equal computations; None for a constant that was computed
    sources: frozenset[str] = frozenset()  # the labels of what it depends on; a constant has none


class Dataflow(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._flows: Any = WeakIdKeyDictionary()
        self._constants: dict[Any, list[Tensor]] = collections.defaultdict(list)
        self.escaped: list[Flow] = []  # what Python took out of tensors, as by item()
        self.operators: list[Any] = []
        self.written: set[int] = set()  # the ids of the memories written in place

    def label(self, tensor: Tensor, name: str, varies: bool) -> None:
        self._flows[memory_of(tensor)] = Flow(hash(name), frozenset([name] if varies else []))

    def know(self, other: "Dataflow") -> None:
        """Gives constants the formulas that they have there."""
        self._constants = other._constants

    def flow(self, item: Any) -> Flow:
        """Of any operand or result. Constants of equal contents have the same formula."""
        if not isinstance(item, Tensor):
            return Flow(hash(type(item) if callable(item) else repr(item)))
        found = self._flows.get(memory_of(item), Flow(None))
        if not _is_plain(item):
            return Flow(found.formula or 0, found.sources)
        if found.formula is None:
            return Flow(self._identify(item))
        where = (item.shape, item.stride(), item.storage_offset(), item.dtype)
        return Flow(hash((found.formula, where)), found.sources)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, name_of(func)
        operands = pytree.tree_leaves((args, kwargs))
        memories = [memory_of(x) for x in operands if isinstance(x, Tensor)]
        takes_only_sizes = name.endswith("_like") or name.startswith("new_")
        flow = Flow(0 if "empty" in name else None)
        varies = any(self._flows.get(x, flow).sources for x in memories)
        if varies and not (takes_only_sizes or getattr(func, "is_view", False)):
            flow = joined([Flow(hash(func)), *map(self.flow, operands)])
            self.operators.append(func)
        if is_draw(func, args, kwargs):  # to compute it again would not give the same
            flow = joined([flow, Flow(hash(func), frozenset([_CHANCE]))])
        result = func(*args, **kwargs)
        results = pytree.tree_leaves(result)
        for place, made in enumerate(results):
            if not isinstance(made, Tensor):
                self.escaped += [flow] if flow.sources and made is not None else []
            elif all(memory_of(made) is not x for x in memories):
                formula = flow.formula and hash((flow.formula, place))
                self._flows[memory_of(made)] = Flow(formula, flow.sources)
        declared = schema_of(func).arguments if name else ()  # a branch or a loop writes to nothing
        given = dict(zip((x.name for x in declared), args, strict=False)) | kwargs
        for argument in declared:
            if argument.alias_info and argument.alias_info.is_write:
                for tensor in filter(torch.is_tensor, pytree.tree_leaves(given.get(argument.name))):
                    self._flows[memory_of(tensor)] = flow
                    self.written.add(id(memory_of(tensor)))
        return result

    def _identify(self, constant: Tensor) -> int:
        kind = (constant.shape, constant.dtype)
        known, flat = self._constants[kind], constant.detach().flatten()
        some = slice(None, None, len(flat) // _SAMPLES + 1)
        for place, other in enumerate(known):
            if _agree(flat[some], other[some]) and _agree(flat, other):
                return hash((kind, place))
        known.append(flat.clone())
        return hash((kind, len(known) - 1))


def joined(flows: list[Flow]) -> Flow:
    sources = frozenset[str]().union(*(flow.sources for flow in flows))
    return Flow(hash(tuple(flow.formula for flow in flows)), sources)


def memory_of(tensor: Tensor) -> Any:
    return tensor.untyped_storage() if _is_plain(tensor) else tensor


def _is_plain(tensor: Tensor) -> bool:
    is_dense = tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_meta)
    return is_dense and type(tensor) in (Tensor, torch.nn.Parameter)


def _agree(first: Tensor, second: Tensor) -> bool:
    if torch.equal(first, second):
        return True
    return first.is_floating_point() and torch.allclose(first, second, _ROUNDING, 0, equal_nan=True)
