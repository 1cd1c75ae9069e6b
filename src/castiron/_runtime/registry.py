"""Finds a delegate by its name, among those that are imported or installed."""

import importlib.util
from collections.abc import Callable, Sequence
from importlib.metadata import entry_points
from typing import Any

import numpy as np

from castiron._support.distribution import requirement
from castiron._support.errors import LoadError
from castiron._support.shell import join_command

Runner = Callable[[list[np.ndarray]], Sequence[np.ndarray]]

KINDS: dict[str, Any] = {}  # subclasses of Delegate, which enter themselves

# That provide the modules of the built-in delegates.
_DISTRIBUTIONS = {
    module: module.replace("_", "-")
    for module in ("torch", "executorch", "onnxruntime", "onnxruntime_qnn", "tensorrt")
}


def kind_named(name: str) -> Any:
    """None if there is no such delegate."""
    for entry in entry_points(group="castiron.delegates", name=name) if name not in KINDS else ():
        entry.load()
    return KINDS.get(name)


def loaded(name: str, payload: bytes, threads: int) -> Runner:
    if not (kind := kind_named(name)):
        raise LoadError("no delegate has that name. Import the module that defines it first.")
    if missing := lacking(kind.packages):
        raise LoadError(f"it needs {missing}")
    runner: Runner = kind.load(payload, threads)
    return runner


def describe_failure(problem: BaseException) -> str:
    return f"{type(problem).__name__}: {problem}".strip().rstrip(":")


def lacking(packages: Sequence[str]) -> str | None:
    missing = [name for name in packages if importlib.util.find_spec(name) is None]
    if not missing:
        return None
    # Another delegate's module may come from a distribution of any name, so none is guessed.
    known = [_DISTRIBUTIONS[name] for name in missing if name in _DISTRIBUTIONS]
    command = f" Run: pip install {join_command(map(requirement, known))}" if known else ""
    return f"{' and '.join(missing)}.{command}"
