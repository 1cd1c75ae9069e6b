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
        while kinds := {type(x) for x in pytree.tree_leaves(arguments) if _is_record(x)}:
            for kind in kinds:
                rebuild = functools.partial(_rebuilt, kind)
                registered.enter_context(temporary_pytree_node(kind, _fields, rebuild))
        yield


def _is_record(leaf: Any) -> bool:
    return dataclasses.is_dataclass(leaf) and not isinstance(leaf, type)


def _fields(record: Any) -> tuple[list[tuple[Any, Any]], list[list[str]]]:
    """As torch.export.register_dataclass has it, those that are None are only named."""
    values = {field.name: getattr(record, field.name) for field in dataclasses.fields(record)}
    names = [name for name, value in values.items() if value is not None]
    children = [(pytree.GetAttrKey(name), values[name]) for name in names]
    return children, [names, [name for name in values if name not in names]]


def _rebuilt(kind: type, children: Iterable[Any], context: list[list[str]]) -> Any:
    """Not by its constructor: `__post_init__` has done its work on these values already."""
    record: Any = object.__new__(kind)
    for name, value in (
        *zip(context[0], children, strict=True),
        *dict.fromkeys(context[1]).items(),
    ):
        object.__setattr__(record, name, value)
    return record
