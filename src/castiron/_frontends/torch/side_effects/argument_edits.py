"""`cache["tail"] = new` in forward(), where `cache` is an argument. torch.export forgets it."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from castiron._frontends.torch.signature import kind_and_keys
from castiron._reference.tensors import apart_from, describe, fits
from castiron._reference.torch_private import pytree

Keys = tuple[Any, ...]  # an argument's position or name, then the keys within it


class BadEdit(Exception):
    def __init__(self, keys: Keys, reason: str) -> None:
        self.keys, self.reason = keys, reason


@dataclass(frozen=True)
class Edit:
    keys: Keys
    argument: int | None  # the place, among the flattened arguments, of what was there before
    result: int | None  # its place among the flattened results; if None, that input is written


def leaves_by_keys(arguments: Any) -> dict[Keys, Any]:
    leaves, nesting = pytree.tree_flatten(arguments)
    return {keys[1:]: leaf for keys, leaf in zip(_paths(nesting), leaves, strict=True)}


def _paths(spec: pytree.TreeSpec) -> list[Keys]:
    if spec.is_leaf():
        return [()]
    children = zip(kind_and_keys(spec)[1], spec.children(), strict=True)
    return [(key, *rest) for key, child in children for rest in _paths(child)]


def trace_edits(
    before: dict[Keys, Any], after: dict[Keys, Any], result: Any
) -> tuple[Any, list[Edit]]:
    """Copies each new tensor that is not among the results into the one that it replaces."""
    places = {keys: place for place, keys in enumerate(before)}
    returned = {
        id(x): at for at, x in enumerate(pytree.tree_leaves(result)) if isinstance(x, Tensor)
    }
    edits, copies = [], []
    for keys in (keys for keys in before if keys not in after):
        raise BadEdit(keys, "removes it, or changes how it is nested")
    for keys, new in after.items():
        old = before.get(keys)
        if keys in before and (new is old or (type(new) in (int, float, str) and _equal(old, new))):
            continue
        has_room = len(keys) == 2 or any(other[: len(keys) - 1] == keys[:-1] for other in before)
        if id(new) in returned and has_room and len(keys) > 1:
            edits.append(Edit(keys, places.get(keys), returned[id(new)]))
        elif isinstance(old, Tensor) and isinstance(new, Tensor) and fits(old, new):
            edits += [Edit(keys, places[keys], None)] if len(keys) > 1 else []
            copies.append((old, new.clone()))
        elif isinstance(old, int | float):
            raise BadEdit(keys, "changes a number that the compile fixes")
        elif keys in before:
            raise BadEdit(keys, f"puts {describe(new)} in place of {describe(old)}")
        else:
            raise BadEdit(keys, "adds it")
    result = apart_from([old for old, _ in copies], result)
    for old, new in copies:
        old.copy_(new)
    return result, edits


def _equal(old: Any, new: Any) -> bool:
    return type(old) is type(new) and bool(old == new)
