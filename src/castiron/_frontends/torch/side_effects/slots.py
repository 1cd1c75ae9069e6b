"""Lists all that a copy of a model holds, by path, so that two moments can be compared."""

import dis
import re
import types
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any

import torch
from torch import nn

from castiron._frontends.torch.side_effects.holders import (
    entries,
    is_a,
    is_container,
    is_foundation,
    is_installed,
    is_record,
    rebind,
    tuple_like,
)
from castiron._frontends.torch.side_effects.isolation import Isolation
from castiron._frontends.torch.side_effects.reachable import Place, reachable
from castiron._reference.torch_private import MODULE_TABLES

# A recurrent layer refreshes its list of weights whenever the tracer swaps them.
_BOOKKEEPING = {*vars(nn.Module()), "_call_impl", "_flat_weights", "_flat_weight_refs"}


@dataclass(frozen=True)
class Slot:
    value: Any
    get: Callable[[], Any]
    set: Callable[[Any], None]


def slots_of(module: nn.Module, isolation: Isolation) -> dict[str, Slot]:
    """`isolation` must be entered. A path outside the module reads as `<cache>.key`."""
    places = {id(place.holder): place for place in isolation.places}
    found: dict[str, Slot] = {}
    seen = {id(module)}

    def walk(path: str, slot: Slot, tensors_only: bool) -> None:
        item = slot.value
        while path in found:
            path += "'"
        if not tensors_only or is_a(item, torch.Tensor):
            found[path] = slot
        if is_a(item, tuple):
            for place in range(len(item)):
                walk(f"{path}.{place}", _in_tuple(slot, place), tensors_only)
        elif has_slots(item) and id(item) not in seen:
            seen.add(id(item))
            for key, inner in _inside(item, places.get(id(item))):
                walk(f"{path}.{key}", inner, tensors_only)

    for key, slot in _inside(module, None):
        walk(key, slot, False)
    for place in isolation.places:
        if is_container(place.holder) and place.keys is None and id(place.holder) not in seen:
            walk(f"<{place.name}>", _in_holder([place.holder], 0, place.holder), place.is_library)
        elif id(place.holder) not in seen:
            seen.add(id(place.holder))
            for key, slot in _inside(place.holder, place):
                name = place.name if key == "cell_contents" else f"{place.name}.{key}".lstrip(".")
                walk(f"<{name}>", slot, place.is_library)
    return found


def has_slots(item: Any) -> bool:
    return is_container(item) or is_record(item)


def line_that_changes(module: nn.Module, path: str) -> str:
    """As `model.py:12: `. It is the first to assign the name or, failing that, to use it."""
    names = [name for name in re.findall(r"\w+", path) if not name.isdigit()][::-1]
    functions = [x.holder for x in reachable(module) if is_a(x.holder, types.FunctionType)]
    uses = [
        (
            is_installed(str(module_name)),
            names.index(step.argval),
            not step.opname.startswith("STORE"),
            place,
            code,
            step,
        )
        for place, function in enumerate(functions)
        if not is_foundation(module_name := function.__globals__.get("__name__"))
        if not str(module_name).startswith("castiron.")
        if (code := function.__code__).co_name != "__init__"
        for step in dis.get_instructions(code)
        if isinstance(step.argval, str) and step.argval in names
        if step.positions and step.positions.lineno
    ]
    if not uses:
        return ""
    *_, code, step = min(uses, key=lambda use: use[:4])
    return f"{PurePath(code.co_filename).name}:{step.positions and step.positions.lineno}: "


def _inside(holder: Any, place: Place | None) -> Iterator[tuple[str, Slot]]:
    is_module = is_a(holder, nn.Module)
    for table in (vars(holder).get(name, {}) for name in MODULE_TABLES) if is_module else ():
        yield from _inside(table, None)
    for key, value in (place.read() if place else entries(holder)).items():
        is_named = is_module or not place or place.used is None or key in place.used
        if is_named and not (is_module and key in _BOOKKEEPING):
            yield _spelt(key), _in_holder(holder, key, value)


def _spelt(key: Any) -> str:
    if is_a(key, tuple):
        return f"({', '.join(map(_spelt, key))})"
    is_plain = is_a(key, (str, int, float, torch.dtype, torch.device, type(None)))
    return str(key) if is_plain else type(key).__name__


def _in_holder(holder: Any, key: Any, value: Any) -> Slot:
    return Slot(value, lambda: entries(holder)[key], lambda new: rebind(holder, {key: new}))


def _in_tuple(outer: Slot, place: int) -> Slot:
    def put(new: Any) -> None:
        old = outer.get()
        outer.set(tuple_like(old, (new if at == place else x for at, x in enumerate(old))))

    return Slot(outer.value[place], lambda: outer.get()[place], put)
