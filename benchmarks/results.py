"""Pick and flatten the tensors in a model's nested result."""

from collections.abc import Mapping
from typing import Any


def flatten(result: Any) -> list[Any]:
    if isinstance(result, Mapping):
        result = list(result.values())
    if isinstance(result, tuple | list):
        return [leaf for part in result for leaf in flatten(part)]
    return [] if result is None else [result]


def select(result: Any, paths: list[str] | None) -> list[Any]:
    """Return the tensors under `paths`, such as `0` or `1.boxes`; all of them for None."""
    if paths is None:
        return flatten(result)
    return flatten([_follow(result, path) for path in paths])


def _follow(result: Any, path: str) -> Any:
    for key in path.split("."):
        result = result[key if isinstance(result, Mapping) else int(key)]
    return result
