"""Lets the tracer see inside the plain dataclasses among a model's arguments."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterable, Iterator
from typing import Any

from castiron._reference.torch_private import pytree, temporary_pytree_node


@contextlib.contextmanager
def dataclasses_as_trees(arguments: Any) -> Iterator[None]:
    with contextlib.ExitStack() as registered:
        while kinds := {type(x) for x in pytree.tree_leaves(arguments) if is_record(x)}:
            for kind in kinds:
                rebuild = functools.partial(_rebuilt, kind)
                registered.enter_context(temporary_pytree_node(kind, _fields, rebuild))
        yield


def is_record(leaf: Any) -> bool:
    return dataclasses.is_dataclass(leaf) and not isinstance(leaf, type)


def _fields(record: Any) -> tuple[list[tuple[Any, Any]], list[list[str]]]:
    """With any other attributes, as `__post_init__` may set. As in torch.export.register_dataclass,
    fields that are None are only named."""
    fields = {field.name: getattr(record, field.name, None) for field in dataclasses.fields(record)}
    unset = [name for name, value in fields.items() if value is None]
    values = fields | getattr(record, "__dict__", {})
    names = [name for name in values if name not in unset]
    children = [(pytree.GetAttrKey(name), values[name]) for name in names]
    return children, [names, unset]


def _rebuilt(kind: type, children: Iterable[Any], context: list[list[str]]) -> Any:
    """Not by its constructor: `__post_init__` has done its work on these values already."""
    record: Any = object.__new__(kind)
    names, unset = context
    for name, value in (dict(zip(names, children, strict=True)) | dict.fromkeys(unset)).items():
        object.__setattr__(record, name, value)
    return record
