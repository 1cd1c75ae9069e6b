"""Between the nesting of a model's arguments and results, and its flat ports."""

import collections
import functools
import numbers
import reprlib
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from castiron._format.methods import Method, Port, Tree
from castiron._support.dtypes import FLOATS, DType
from castiron._support.errors import InputError


class Signature:
    def __init__(self, method: Method) -> None:
        self._method = method
        self._names = [parameter.name for parameter in method.parameters]
        self._positional = [each.name for each in method.parameters if each.positional]
        trees = [parameter.tree for parameter in method.parameters if parameter.positional]
        plain = [{"tensor": index} for index in range(len(method.inputs))]
        # Most models take just tensors, in port order.
        self._plain_count = (
            len(plain) if trees == plain and len(plain) == len(self._names) else None
        )

    def flatten(self, args: Sequence[object], kwargs: Mapping[str, object]) -> Sequence[object]:
        """The value for each input port. Checks the nesting and the fixed values."""
        if len(args) == self._plain_count and not kwargs:
            return args
        given = self.by_name(args, kwargs)
        values: list[object] = [None] * len(self._method.inputs)
        for parameter in self._method.parameters:
            self._flatten(parameter.tree, given[parameter.name], parameter.name, values)
        return values

    def by_name(self, args: Sequence[object], kwargs: Mapping[str, object]) -> dict[str, object]:
        if len(args) > len(self._positional):
            count = len(self._positional)
            raise self._bad_call(f"takes {count} by position, got {len(args)}")
        given = dict(zip(self._positional, args, strict=False))
        for name, value in kwargs.items():
            if name not in self._names:
                raise self._bad_call(f"was not compiled with an argument '{name}'")
            if name in given:
                raise self._bad_call(f"got argument '{name}' twice")
            given[name] = value
        if len(given) < len(self._names):
            missing = ", ".join(f"'{name}'" for name in self._names if name not in given)
            raise self._bad_call(f"is missing {missing}")
        return given

    def _bad_call(self, problem: str) -> InputError:
        keywords = [name for name in self._names if name not in self._positional]
        listed = ", ".join(self._positional + (["*", *keywords] if keywords else []))
        return InputError(f"{self._method.name}({listed}) {problem}")

    def _flatten(self, tree: Tree, value: object, path: str, values: list[object]) -> None:
        [(kind, content)] = tree.items()
        if kind == "tensor":
            values[content] = value
        elif kind == "scalar":
            values[content] = _scalar(value, self._method.inputs[content])
        elif kind == "fixed":
            if not _is_fixed_value(value, content):
                raise InputError(
                    f"input '{path}' was fixed to {content!r} at compile time, "
                    f"got {reprlib.repr(value)}"
                )
        elif kind == "dict":
            children = {_key(key): child for key, child in content}
            entries = _entries(value, list(children), path)
            for key, child in children.items():
                self._flatten(child, entries[key], f"{path}.{key}", values)
        elif kind == "record":
            for item, (name, child) in zip(
                _items(value, "tuple", len(content), path), content, strict=True
            ):
                self._flatten(child, item, f"{path}.{name}", values)
        else:
            items = _items(value, kind, len(content), path)
            for index, child in enumerate(content):
                self._flatten(child, items[index], f"{path}.{index}", values)


def unflatten(tree: Tree, outputs: Sequence[Any]) -> Any:
    [(kind, content)] = tree.items()
    if kind == "tensor":
        return outputs[content]
    if kind == "scalar":
        return outputs[content].item()
    if kind == "fixed":
        return content
    if kind == "dict":
        return {_key(key): unflatten(child, outputs) for key, child in content}
    if kind == "record":
        names = tuple(name for name, _ in content)
        return _record(names, *(unflatten(child, outputs) for _, child in content))
    items = [unflatten(child, outputs) for child in content]
    return tuple(items) if kind == "tuple" else items


def _key(key: Any) -> Any:
    """JSON spells a tuple as a list."""
    return tuple(key) if isinstance(key, list) else key


def _record(names: tuple[str, ...], *items: Any) -> Any:
    return _record_type(names)(*items)


@functools.cache
def _record_type(names: tuple[str, ...]) -> Any:
    """A named tuple that pickles, though its class is in no module."""
    base = collections.namedtuple("Result", names, rename=True)  # type: ignore[misc]
    members = {"__slots__": (), "__reduce__": lambda self: (_record, (names, *self))}
    return type("Result", (base,), members)


def _items(value: object, kind: str, count: int, path: str) -> Sequence[object]:
    if isinstance(value, tuple | list) and len(value) == count:
        return value
    got = type(value).__name__ + (f" of {len(value)}" if isinstance(value, tuple | list) else "")
    raise InputError(f"input '{path}' needs a {kind} of {count}, got {got}")


def _entries(value: object, keys: list[Any], path: str) -> Mapping[Any, object]:
    dataclasses = sys.modules.get("dataclasses")  # without it, the caller has made none
    if dataclasses and dataclasses.is_dataclass(value) and not isinstance(value, Mapping | type):
        names = [*(field.name for field in dataclasses.fields(value)), *map(str, keys)]
        fields = {name: getattr(value, name) for name in names if hasattr(value, name)}
        # torch.export leaves out the fields that are None.
        value = {name: each for name, each in fields.items() if each is not None or name in keys}
    if isinstance(value, Mapping) and set(value) == set(keys):
        return value
    got = f"keys {list(value)}" if isinstance(value, Mapping) else type(value).__name__
    raise InputError(f"input '{path}' needs a dict with keys {keys}, got {got}")


def _is_fixed_value(value: object, fixed: object) -> bool:
    """2 and 2.0 differ, since they promote a tensor's type differently. NaN equals NaN."""
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(fixed, float):
        return isinstance(value, float) and value.hex() == fixed.hex()
    same_kind = isinstance(value, type(fixed)) and isinstance(value, bool) == isinstance(
        fixed, bool
    )
    return same_kind and value == fixed


def _scalar(value: object, port: Port) -> np.ndarray:
    if isinstance(value, np.generic):
        value = value.item()
    if port.dtype is DType.bool:
        fits = isinstance(value, bool)
    elif port.dtype in FLOATS:
        fits = isinstance(value, numbers.Real)
    else:
        limits = np.iinfo(port.dtype.numpy)
        fits = isinstance(value, int) and limits.min <= value <= limits.max
    if not fits:
        raise InputError(
            f"input '{port.name}' needs a Python number that fits {port.dtype}, "
            f"got {reprlib.repr(value)}"
        )
    return np.array(value, port.dtype.numpy)
