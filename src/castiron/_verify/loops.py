"""Tells whether a model's loops end on made-up inputs, before PyTorch is left to find out."""

import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from castiron._ir.dynamic import While, all_nodes
from castiron._ir.graph import Graph
from castiron._reference.interpreter import after_call, interpret

_TIMES_THE_EXAMPLE, _ALWAYS_ALLOWED = 30, 20_000  # operators
_WITH_NO_EXAMPLE = 500_000


def loops_end(graph: Graph, example: Sequence[Tensor], calls: Sequence[Sequence[Tensor]]) -> bool:
    """Work is counted, not timed, so that every machine decides alike."""
    if not any(isinstance(node.op, While) for node in all_nodes(graph)):
        return True
    try:
        with _Budget(math.inf) as usual:
            interpret(graph, example, keep=())
        with _Budget(_ALWAYS_ALLOWED + _TIMES_THE_EXAMPLE * usual.spent * len(calls)):
            for inputs in calls:
                graph = after_call(graph, interpret(graph, inputs, keep=()))
    except (TimeoutError, RuntimeError, IndexError):
        return False
    return True


def loops_end_soon(graph: Graph, inputs: Sequence[Tensor]) -> bool:
    """For inputs that are made up, where there is no example to compare them with."""
    try:
        with _Budget(_WITH_NO_EXAMPLE):
            if any(isinstance(node.op, While) for node in all_nodes(graph)):
                interpret(graph, inputs, keep=())
    except (TimeoutError, RuntimeError, IndexError) as failure:
        return not isinstance(failure, TimeoutError)
    return True


class _Budget(TorchFunctionMode):
    def __init__(self, operators: float) -> None:
        self.allowed, self.spent = operators, 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.spent += 1
        if self.spent > self.allowed:
            raise TimeoutError
        return func(*args, **(kwargs or {}))
