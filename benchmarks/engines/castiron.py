"""castiron, through its public API."""

from collections.abc import Callable
from pathlib import Path
from typing import Any


def load(path: Path, threads: int) -> Callable[..., Any]:
    import castiron

    return castiron.load(path, threads=threads)
