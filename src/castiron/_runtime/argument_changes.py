"""Leaves a call's arguments as the model would, where that is more than a write in place."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from castiron._format.methods import Method
from castiron._runtime.tensors import is_torch
from castiron._support.errors import InputError


def with_copies(values: Sequence[Any], ports: Sequence[int]) -> list[Any]:
    """So that the code's writes to these ports do not reach the caller's memory."""
    return [_copy(value) if port in ports else value for port, value in enumerate(values)]


def out_of_reach(method: Method, values: Sequence[Any]) -> list[int]:
    """The ports whose strides would have made the model write to a copy."""
    missed = [x for x in method.reaches if not _is_reached(values[x["input"]], x)]
    for name in (method.inputs[x["input"]].name for x in missed if x["required"]):
        raise InputError(
            f"{name!r} must be contiguous. The model writes to the result of its contiguous() or "
            "reshape(), and then uses it again, so its strides change the answer"
        )
    return [x["input"] for x in missed]


def assign(method: Method, given: Mapping[str, Any], ports: Mapping[str, Sequence[Any]]) -> None:
    """Puts the new tensors into the caller's dicts and lists."""
    for each in method.assignments:
        side = "input" if "input" in each else "output"
        _put(given[each["parameter"]], each["keys"], ports[side][each[side]])


def _copy(value: Any) -> Any:
    if is_torch(value):
        return value.detach().clone()
    if not hasattr(value, "__dlpack__"):
        return value
    if not hasattr(value, "copy"):
        raise InputError(f"the call needs a copy of a {type(value).__name__}, which has no copy()")
    return value.copy()


def _is_reached(value: Any, reach: Mapping[str, Any]) -> bool:
    if is_torch(value):
        strides, step = value.stride(), 1
    elif isinstance(value, np.ndarray):
        strides, step = value.strides, value.itemsize
    else:
        return True
    axes = [axis for axis in reach["axes"] if axis < value.ndim and value.shape[axis] > 1]
    if axes and not reach["packed"]:
        step = strides[axes[-1]]
    for axis in reversed(axes):
        if strides[axis] != step:
            return False
        step *= value.shape[axis]
    return True


def _put(holder: Any, keys: Sequence[Any], new: Any) -> Any:
    """Returns `holder`, or what takes its place if it is a tuple."""
    if not keys:
        return new
    key: Any = tuple(keys[0]) if isinstance(keys[0], list) else keys[0]  # JSON has no tuples
    rest = keys[1:]
    if isinstance(holder, tuple):
        key = holder._fields.index(key) if isinstance(key, str) else key  # type: ignore[attr-defined]
        items = [_put(x, rest, new) if at == key else x for at, x in enumerate(holder)]
        return getattr(holder, "_make", tuple)(items)
    if isinstance(holder, list):
        holder[key : key + 1] = [_put(holder[key] if rest else None, rest, new)]
    elif isinstance(holder, Mapping):
        holder[key] = _put(holder.get(key), rest, new)  # type: ignore[index]
    else:
        setattr(holder, key, _put(getattr(holder, key), rest, new))
    return holder
