"""Finds what a call of a model could change: its own objects, and those that its code names.

Code is followed by the names in it, from `forward` and the hooks. That finds closures, globals,
class attributes and default arguments, and leaves out most of a library.
"""

import collections
import functools
import types
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torch import nn

from castiron._frontends.torch.side_effects.holders import (
    entries,
    is_a,
    is_container,
    is_foundation,
    is_installed,
    is_record,
)

LRU_CACHE: Any = type(functools.cache(len))

_CALLED_UNNAMED = """forward __call__ __getattr__ __setattr__ __getitem__ __setitem__ __iter__
    __next__ __enter__ __exit__""".split()
_WRAPPERS = {
    types.MethodType: ("__func__", "__self__"),
    types.BuiltinMethodType: ("__self__",),
    functools.partial: ("func", "args", "keywords"),
    functools.partialmethod: ("func", "args", "keywords"),
    functools.cached_property: ("func",),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    property: ("fget", "fset"),
    LRU_CACHE: ("__wrapped__",),
}
_PLAIN = {int, float, bool, str, bytes, type(None)}


@dataclass(frozen=True)
class Place:
    holder: Any
    name: str
    is_library: bool  # only an installed package's code leads to it
    keys: set[str] | None = None  # of a namespace, the names that the code uses
    used: set[str] | None = None  # of an object, the attributes that the code may use

    def read(self) -> dict[Any, Any]:
        found = entries(self.holder)
        return found if self.keys is None else {k: x for k, x in found.items() if k in self.keys}


def reachable(module: nn.Module) -> list[Place]:
    search = _Search()
    search.queue.append((module, "", False))
    while search.queue:
        search.visit(*search.queue.popleft())
    return list(search.places.values())


class _Search:
    def __init__(self) -> None:
        self.queue: collections.deque[tuple[Any, str, bool]] = collections.deque()
        self.places: dict[int, Place] = {}
        self._seen: dict[int, Any] = {}
        self._names = set(_CALLED_UNNAMED)
        self._unnamed: dict[str, list[tuple[Any, str, bool]]] = collections.defaultdict(list)

    def visit(self, item: Any, name: str, is_library: bool) -> None:
        if type(item) in _PLAIN or id(item) in self._seen:
            return
        self._seen[id(item)] = item
        if type(item) in _WRAPPERS:
            parts = (getattr(item, part, None) for part in _WRAPPERS[type(item)])
            self.queue.extend((part, name, is_library) for part in parts)
        elif is_a(item, types.FunctionType):
            self._function(item)
        elif is_a(item, type):
            self.queue.extend((base, name, is_library) for base in item.__bases__)
            if not is_foundation(item.__module__):
                is_library = is_installed(str(item.__module__))
                self._attributes(Place(item, item.__name__, is_library, self._names))
        elif is_a(item, tuple) or is_container(item):
            if not is_a(item, tuple):
                self.places.setdefault(id(item), Place(item, name, is_library))
            parts = (x for x in entries(item).values() if type(x) not in _PLAIN)
            self.queue.extend((part, name, is_library) for part in (*parts, type(item)))
        elif is_record(item):
            self.queue.append((type(item), name, is_library))
            self._attributes(Place(item, name, is_library, used=self._names))

    def _attributes(self, place: Place) -> None:
        self.places[id(place.holder)] = place
        for key, value in entries(place.holder).items():
            if key == "_call_impl":  # a copy's Isolation
                continue
            is_used = key in self._names or is_a(place.holder, nn.Module)
            waiting = self.queue if is_used else self._unnamed[key]
            waiting.append((value, f"{place.name}.{key}", place.is_library))

    def _function(self, function: types.FunctionType) -> None:
        module_name, code = str(function.__globals__.get("__name__")), function.__code__
        is_library = is_foundation(module_name) or is_installed(module_name)
        self._attributes(Place(function, function.__name__, is_library, used=self._names))
        self.queue.extend(
            (x, function.__name__, is_library)
            for x in (function.__defaults__, function.__kwdefaults__)
        )
        variables = []
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            self.places.setdefault(id(cell), Place(cell, name, is_library))
            variables += [(value, name, is_library) for value in entries(cell).values()]
        self.queue.extend(variables)
        is_ours = module_name.startswith("castiron.")
        if is_ours or is_foundation(module_name) or code.co_filename.startswith("<eval_with_key>"):
            return
        names = dict.fromkeys(_names_in(code))
        for name in names:
            self._names.add(name)
            self.queue.extend(self._unnamed.pop(name, ()))
        spaces = [function.__globals__, *(vars(x) for x, *_ in variables if _is_module(x))]
        for space in spaces:  # it grows, as `utils.CACHE` leads on to another
            is_library = is_installed(str(space.get("__name__")))
            keys = self.places.setdefault(id(space), Place(space, "", is_library, set())).keys
            if keys is not None:
                keys.update(names)
            for name in (name for name in names if name in space):
                self.queue.append((space[name], name, is_library))
                if _is_module(space[name]) and all(vars(space[name]) is not x for x in spaces):
                    spaces.append(vars(space[name]))


def _is_module(item: Any) -> bool:
    return is_a(item, types.ModuleType) and not is_foundation(vars(item).get("__name__"))


def _names_in(code: types.CodeType) -> Iterator[str]:
    """Strings count, for `getattr(self, "name")`."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names_in(constant)
        elif isinstance(constant, str) and constant.isidentifier():
            yield constant
