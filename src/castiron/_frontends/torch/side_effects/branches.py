"""Follows both sides of an `if` on a counter, by tracing the call once for each way through it."""

import dis
from collections.abc import Callable, Iterator
from pathlib import PurePath
from typing import Any, TypeVar
from unittest import mock

import torch
from torch import Tensor
from torch.fx.experimental.sym_node import SymNode
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode, free_unbacked_symbols

from castiron._frontends.torch.origins import is_torch_file

T = TypeVar("T")

_MOST_WAYS = 16


def each_way(call: Callable[[set[Any]], T]) -> Iterator[tuple[Tensor, T | Exception]]:
    """Whether a call goes this way, and what it then gives, or what the model itself raises.

    `call` adds the counters' symbols to the set that it is given.
    """
    waiting: list[list[bool]] = [[]]
    count = 0
    while waiting:
        count += 1
        way = _Way(waiting.pop(), forks=_MOST_WAYS - count - len(waiting))
        yield way.trace(call)
        waiting += way.others


class _Way:
    def __init__(self, answers: list[bool], forks: int) -> None:
        self._answers, self._forks = answers, forks
        self.others: list[list[bool]] = []

    def trace(self, call: Callable[[set[Any]], T]) -> tuple[Tensor, T | Exception]:
        symbols: set[Any] = set()
        asked: list[Any] = []
        decide: Any = SymNode.bool_

        def answer(node: Any) -> bool:
            for earlier, given in zip(asked, self._answers, strict=False):
                if earlier.node.expr == node.expr:
                    return given
            try:
                return bool(decide(node))
            except GuardOnDataDependentSymNode:
                is_new = len(asked) == len(self._answers)
                unknown = set(free_unbacked_symbols(node.expr)) - symbols
                if unknown or (is_new and len(self.others) >= self._forks):
                    raise
            if is_new:
                self.others.append([*self._answers, False])
                self._answers.append(True)
            asked.append(torch.SymBool(node))
            return self._answers[len(asked) - 1]

        outcome: T | Exception
        try:
            with mock.patch.object(SymNode, "bool_", answer):
                outcome = call(symbols)
        except Exception as error:
            if not (asked and _is_the_models_own(error)):
                raise
            outcome = error
        is_taken = torch.ones((), dtype=torch.bool)
        for condition, wanted in zip(asked, self._answers, strict=True):
            is_taken = is_taken & (torch.scalar_tensor(condition, dtype=torch.bool) == wanted)
        return is_taken, outcome


def _is_the_models_own(error: Exception) -> bool:
    last: Any = error.__traceback__
    while last.tb_next:
        last = last.tb_next
    code, module_name = last.tb_frame.f_code, str(last.tb_frame.f_globals.get("__name__"))
    is_raised = dis.opname[code.co_code[last.tb_lasti]] == "RAISE_VARARGS"
    return is_raised and not (
        is_torch_file(PurePath(code.co_filename)) or module_name.startswith("castiron.")
    )
