"""castiron, as an application calls it."""

from collections.abc import Callable
from pathlib import Path
from typing import Any


def load(path: Path, threads: int) -> Callable[..., Any]:
    import castiron

    return castiron.load(path, threads=threads)


def load_flat(path: Path, threads: int) -> Callable[..., Any]:
    """As the peers' files do, it takes a model's keyword and nested inputs as a flat list."""
    from castiron._runtime.program import run_ports

    program = load(path, threads)
    return lambda *inputs: run_ports(program, inputs)
