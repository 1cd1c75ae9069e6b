"""Keeps a copy of a model from touching the original through what a deep copy shares.

A hook's closure still names the original, and a global cache is the same for both. So a copy has
its own contents for each such place, which are swapped in for as long as a call of it lasts.
"""

import ast
import contextlib
import contextvars
import copy
import functools
import gc
import itertools
import types
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from castiron._frontends.torch.side_effects.holders import (
    differences,
    entries,
    is_a,
    is_container,
    is_foundation,
    is_record,
    rebind,
    tuple_like,
)
from castiron._frontends.torch.side_effects.opaque import BOUND_IN_C, copy_of, is_opaque
from castiron._frontends.torch.side_effects.reachable import LRU_CACHE, Place, reachable

_TRACED = (torch.Tensor, torch.SymInt, torch.SymFloat, torch.SymBool)
CALL = "_call_impl"  # what nn.Module's __call__ calls; it runs the hooks and forward()


class Isolation:
    def __init__(self, module: nn.Module, changes: list[tuple[Place, dict[Any, Any]]]) -> None:
        self.writes_parameters = False  # if so, no copy of it may share them
        self._module = weakref.ref(module)
        self.changes = changes
        self._is_entered = False

    @property
    def places(self) -> list[Place]:
        return [place for place, _ in self.changes]

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        module = self._module()
        with self.entered():
            context = contextvars.copy_context()  # the model's own set() could not be undone
            result = context.run(getattr(type(module), CALL), module, *args, **kwargs)
            for holder in (x.holder for x in self.places if is_a(x.holder, contextvars.ContextVar)):
                rebind(holder, differences(entries(holder), context.run(entries, holder)))
            return result

    def __deepcopy__(self, memo: Any) -> "Isolation":
        return self

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        if self._is_entered:
            yield
            return
        originals = [place.read() for place in self.places]
        try:
            self._is_entered = True
            for place, changes in self.changes:
                rebind(place.holder, changes)
            yield
        finally:
            self._is_entered = False
            for (place, changes), original in zip(self.changes, originals, strict=True):
                _restore(place, original, changes)


def isolation_of(module: nn.Module) -> Isolation:
    found = vars(module).get(CALL)
    return found if isinstance(found, Isolation) else Isolation(module, [])


def isolate(copied: nn.Module, original: nn.Module, memo: dict[int, Any], weight: Any) -> None:
    """`memo` is the deep copy's, and `weight` copies a parameter that is not in it.

    If `original` is itself a copy, its isolation must be entered.
    """
    places = reachable(original)
    memo |= {id(made): made for key, made in memo.items() if key != id(memo)}
    own = functools.partial(_own, memo=memo, weight=weight)
    outside, inherited = (
        [],
        {id(x.holder): changes for x, changes in isolation_of(original).changes},
    )
    for place in places:
        holder = memo.get(id(place.holder), place.holder)
        held = place.read() if holder is place.holder else entries(holder)
        changes = differences(held, {key: own(value) for key, value in held.items()})
        if holder is place.holder:
            outside.append((place, inherited.get(id(holder), {}) | changes))
        else:
            rebind(holder, changes)
    vars(copied)[CALL] = Isolation(copied, outside)


def _restore(place: Place, original: dict[Any, Any], changes: dict[Any, Any]) -> None:
    """A library keeps its notes of what it has imported or registered, which stays done."""
    now = place.read()
    made = differences(original, now)
    if place.is_library:
        made = {key: x for key, x in made.items() if key in changes or _holds_tensor(x)}
    changes.clear()
    changes.update(made)
    undone = {key: x for key, x in differences(now, original).items() if key in made}
    rebind(place.holder, undone)


def _holds_tensor(item: Any, depth: int = 4) -> bool:
    if depth and (is_a(item, tuple) or is_container(item) or is_record(item)):
        return any(_holds_tensor(x, depth - 1) for x in entries(item).values())
    return is_a(item, _TRACED)


def _own(item: Any, memo: dict[int, Any], weight: Any) -> Any:
    """What the copy has in place of `item`. A holder that was not copied stays itself."""
    if id(item) not in memo:
        made = _rebuilt(item, memo, weight)
        if made is item:
            return item
        memo[id(item)] = memo[id(made)] = made
        memo.setdefault(id(memo), []).append(item)  # as deepcopy does, so that its id stays its own
    return memo[id(item)]


def _rebuilt(item: Any, memo: dict[int, Any], weight: Any) -> Any:
    own, kind = functools.partial(_own, memo=memo, weight=weight), type(item)
    if is_a(item, nn.Parameter):
        return weight(item)
    if is_a(item, (torch.Tensor, torch.Generator)):
        return copy.deepcopy(item, memo)
    if kind is itertools.count:
        return kind(*ast.literal_eval(repr(item).removeprefix("count")[:-1] + ",)"))
    if is_opaque(item):
        return copy_of(item, memo)
    if kind is LRU_CACHE and not is_foundation(item.__module__):
        return _cache_like(item, own)
    if kind in BOUND_IN_C and own(item.__self__) is not item.__self__:
        return getattr(own(item.__self__), item.__name__)
    make: Any
    if is_a(item, tuple):
        parts, make = list(item), lambda *parts: tuple_like(item, parts)
    elif kind is types.MethodType:
        parts, make = [item.__func__, item.__self__], kind
    elif kind in (staticmethod, classmethod):
        parts, make = [item.__func__], kind
    elif kind is property:
        parts, make = [item.fget, item.fset, item.fdel], kind
    elif kind is weakref.ref:
        parts, make = [item()], kind
    elif kind in weakref.ProxyTypes:
        parts, make = [_referent(item)], weakref.proxy
    elif kind is functools.partial:
        parts = [item.func, item.args, *item.keywords.values()]

        def make(*parts: Any) -> Any:
            return kind(parts[0], *parts[1], **dict(zip(item.keywords, parts[2:], strict=True)))
    else:
        return item
    owned = list(map(own, parts))
    return item if all(a is b for a, b in zip(parts, owned, strict=True)) else make(*owned)


def _referent(proxy: Any) -> Any:
    """A proxy gives it away only as the owner of a bound method."""
    try:
        return proxy.__repr__.__self__
    except (ReferenceError, AttributeError):
        return None


def _cache_like(cached: Any, own: Any) -> Any:
    """Stands in for an `lru_cache`, from which no single entry can be removed."""
    function, known = own(cached.__wrapped__), {}
    typed = cached.cache_parameters()["typed"]
    for key, result in _cache_contents(cached):
        parts = key if type(key) is tuple else (key,)
        known[tuple(own(x) for x in parts if type(x) is not object)] = own(result)

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        values = (*args, *kwargs.values())
        if torch.compiler.is_dynamo_compiling() or _is_symbolic(values):
            return function(*args, **kwargs)
        key = (*args, *sum(kwargs.items(), ()), *(map(type, values) if typed else ()))
        if key not in known:
            known[key] = function(*args, **kwargs)
        return known[key]

    vars(call).update(cache_clear=known.clear, cache_info=cached.cache_info)
    return call


def _is_symbolic(item: Any) -> bool:
    return any(map(_is_symbolic, item)) if isinstance(item, tuple) else is_a(item, _TRACED[1:])


def _cache_contents(cached: Any) -> list[tuple[Any, Any]]:
    """Only the garbage collector sees them. A bounded cache shows each key and then its result."""
    seen = gc.get_referents(cached)
    table = [x for x in seen if type(x) is dict and x is not vars(cached)][-1]
    if cached.cache_parameters()["maxsize"] is None:
        return list(table.items())
    step = 3 if table and type(next(iter(table.values()))) is seen[3] else 2
    return [(seen[at], seen[at + 1]) for at in range(1, 1 + step * len(table), step)]
