"""Records what a model's own Python asks about dynamic sizes while it is traced.

PyTorch leaves no guard where it knows the answer: from an operator's guard, or since it takes every
dynamic size to be 2 or more.
"""

import contextlib
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import PurePath
from types import FrameType
from typing import Any
from unittest import mock

import sympy
import torch

from castiron._frontends.torch.origins import is_torch_file
from castiron._ir.graph import Origin


@dataclass(frozen=True)
class Decision:
    environment: Any  # the ShapeEnv whose symbols it names
    holds: Any
    origin: Origin


@contextlib.contextmanager
def recording_decisions() -> Iterator[list[Decision]]:
    decisions: list[Decision] = []
    decide = torch.SymBool.__bool__

    def recording(condition: Any) -> bool:
        expr, answer = getattr(condition.node, "expr", None), decide(condition)
        if expr is not None and (origin := _model_line(sys._getframe(1))):
            holds = expr if answer else sympy.Not(expr)
            decisions.append(Decision(condition.node.shape_env, holds, origin))
        return answer

    with mock.patch.object(torch.SymBool, "__bool__", recording):
        yield decisions


def _model_line(frame: FrameType) -> Origin | None:
    """None inside an operator. The layers of torch.nn are part of the model."""
    while frame.f_globals.get("__name__") == "torch" and frame.f_back:  # as in `if size:`
        frame = frame.f_back
    file = PurePath(frame.f_code.co_filename)
    if is_torch_file(file) and not frame.f_globals.get("__name__", "").startswith("torch.nn."):
        return None
    return Origin(source=f"{file.name}:{frame.f_lineno}")
