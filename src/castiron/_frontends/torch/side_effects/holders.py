"""Reads and rebinds what any Python object holds: items, attributes, a closure's variable."""

import argparse
import collections
import contextlib
import functools
import sys
import threading
import types
from collections.abc import Iterable, Mapping
from contextvars import ContextVar, Token
from typing import Any

from torch import nn

ABSENT: Any = object()  # the value of an entry that is not there

_SEQUENCES = (list, collections.deque)
_RECORDS = (nn.Module, types.SimpleNamespace, argparse.Namespace, threading.local)
_FOUNDATIONS = {*sys.stdlib_module_names, "torch", "numpy", "sympy"}
_UNSETTERS: dict[ContextVar[Any], Token[Any]] = {}  # only the token of its first set() can do that


def is_a(item: Any, kinds: Any) -> bool:
    """`isinstance` would ask a proxy for its `__class__`, which can run anything."""
    return issubclass(type(item), kinds)


def is_foundation(module_name: Any) -> bool:
    """Python's, Cython's and PyTorch's own code keeps nothing of a model's."""
    package = str(module_name).partition(".")[0]
    return package in _FOUNDATIONS or package.startswith("_cython_")


@functools.cache
def is_installed(module_name: str) -> bool:
    file = getattr(sys.modules.get(module_name), "__dict__", {}).get("__file__")
    return module_name.startswith("castiron.") or "-packages" in str(file)


def is_container(item: Any) -> bool:
    return is_a(item, (dict, set, ContextVar, *_SEQUENCES))


def is_record(item: Any) -> bool:
    """An object that keeps data in attributes, and is neither code nor a tensor."""
    if is_a(item, _RECORDS):
        return True
    *bases, _ = type(item).__mro__
    interfaces = ("abc", "typing", "collections.abc", "contextlib")
    kinds = [base.__module__ for base in bases if base.__module__ not in interfaces]
    return bool(kinds) and not any(map(is_foundation, kinds))


def entries(holder: Any) -> dict[Any, Any]:
    if is_a(holder, dict):
        return dict(_dict_type(holder).items(holder))
    if is_a(holder, (tuple, *_SEQUENCES)):
        return dict(enumerate(holder))
    if is_a(holder, set):
        return dict.fromkeys(holder)
    if is_a(holder, ContextVar):
        try:
            return {"value": holder.get()}
        except LookupError:
            return {}
    has_dict = type(holder).__dictoffset__ or is_a(holder, threading.local)
    found = dict(getattr(holder, "__dict__", {})) if has_dict else {}
    for name in _slots(type(holder)):  # type: ignore[arg-type]
        with contextlib.suppress(AttributeError, ValueError):  # it is empty
            found[name] = object.__getattribute__(holder, name)
    return found


def rebind(holder: Any, changes: Mapping[Any, Any]) -> None:
    """Goes around the holder's own `__setattr__` or `__setitem__`."""
    if not changes:
        return
    if is_a(holder, (set, *_SEQUENCES)):
        kept = {key: x for key, x in (entries(holder) | dict(changes)).items() if x is not ABSENT}
        holder.clear()
        if is_a(holder, set):
            holder.update(kept)
        else:
            holder.extend(kept[place] for place in sorted(kept))
        return
    for key, value in changes.items():
        if is_a(holder, dict):
            kind = _dict_type(holder)
            kind.pop(holder, key, None) if value is ABSENT else kind.__setitem__(holder, key, value)
        elif is_a(holder, ContextVar):
            if value is ABSENT:
                holder.reset(_UNSETTERS.pop(holder))
            elif (token := holder.set(value)).old_value is Token.MISSING:
                _UNSETTERS[holder] = token
        elif is_a(holder, type) or key in _slots(type(holder)):  # type: ignore[arg-type]
            base: Any = type if is_a(holder, type) else object
            if value is ABSENT:
                base.__delattr__(holder, key)
            else:
                base.__setattr__(holder, key, value)
        else:
            rebind(vars(holder), {key: value})


def differences(old: Mapping[Any, Any], new: Mapping[Any, Any]) -> dict[Any, Any]:
    """The changes that make `new` of `old`."""
    gone = {key: ABSENT for key in old if key not in new}
    return gone | {key: value for key, value in new.items() if old.get(key, ABSENT) is not value}


def tuple_like(original: tuple[Any, ...], items: Iterable[Any]) -> tuple[Any, ...]:
    kind: Any = type(original)
    made: tuple[Any, ...] = kind(*items) if hasattr(kind, "_fields") else kind(items)
    return made


def _dict_type(holder: Any) -> Any:
    return collections.OrderedDict if is_a(holder, collections.OrderedDict) else dict


@functools.lru_cache(256)
def _slots(kind: type) -> tuple[str, ...]:
    if kind is types.CellType:
        return ("cell_contents",)
    if kind is types.FunctionType:
        return ("__defaults__", "__kwdefaults__")
    members = (vars(base).items() for base in kind.__mro__ if not is_foundation(base.__module__))
    return tuple(
        name for each in members for name, x in each if is_a(x, types.MemberDescriptorType)
    )
