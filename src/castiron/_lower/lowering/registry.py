"""The table of lowerings. Each takes the scheduler, the operator and its node."""

from collections.abc import Callable
from typing import Any, TypeVar

from castiron._ir.graph import Node, Op
from castiron._lower.scheduler import Scheduler

Lowering = TypeVar("Lowering", bound=Callable[[Scheduler, Any, Node], None])

LOWERINGS: dict[type[Op], Callable[[Scheduler, Any, Node], None]] = {}


def lowers(*kinds: type[Op]) -> Callable[[Lowering], Lowering]:
    def register(lower: Lowering) -> Lowering:
        LOWERINGS.update(dict.fromkeys(kinds, lower))
        return lower

    return register
