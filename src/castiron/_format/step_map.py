"""What each step reads, and where its results lie. It travels as an attachment, one for a target.

No call needs it. With it, `verify` can look inside the very file that the user has.
"""

import json
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from castiron._support.errors import LoadError

# A number, ["size", n] for slot n of the context's `sizes`, or [function, operand, ...].
Formula = int | Sequence[Any]

_FUNCTIONS: Mapping[str, Callable[..., int]] = {
    "+": lambda *terms: sum(terms),
    "*": lambda *factors: math.prod(factors),
    "floor_div": operator.floordiv,
    "min": min,
    "max": max,
}


class Result(NamedTuple):
    """A tensor that is whole once its step has run."""

    module: str  # of the last operator that went into it
    operator: str
    source: str
    dtype: str
    space: str | int  # "arena", "state", or a port's number
    offset: Formula  # in bytes
    shape: Sequence[Formula]
    strides: Sequence[Formula]  # in elements
    number: int  # among the values that the graph's nodes give


class StepFacts(NamedTuple):
    reads: Sequence[int] = ()  # the steps whose results it takes; 0 stands for the inputs
    weights_bytes: int = 0
    results: Sequence[Result] = ()


class ArenaBuffer(NamedTuple):
    offset: int
    bytes: int
    first_step: int
    last_step: int


class StepMap(NamedTuple):
    """Of one method. Steps are numbered as its layers are."""

    steps: Sequence[StepFacts]
    arena: Sequence[ArenaBuffer]


def evaluate(formula: Formula, sizes: Sequence[int]) -> int:
    if isinstance(formula, int):
        return formula
    function, *operands = formula
    if function == "size":
        return int(sizes[operands[0]])
    return _FUNCTIONS[function](*(evaluate(operand, sizes) for operand in operands))


def as_attachment(target: str, methods: Sequence[StepMap]) -> dict[str, bytes]:
    return {_name(target): json.dumps(methods, separators=(",", ":")).encode()}


def read_step_map(attachments: Mapping[str, bytes], target: str, method: int) -> StepMap | None:
    if _name(target) not in attachments:
        return None
    try:
        steps, arena = json.loads(attachments[_name(target)])[method]
        return StepMap(
            [StepFacts(reads, size, [Result(*x) for x in made]) for reads, size, made in steps],
            [ArenaBuffer(*each) for each in arena],
        )
    except (LookupError, TypeError, ValueError):
        raise LoadError(f"the file is damaged: {_name(target)} is not valid") from None


def _name(target: str) -> str:
    return f"steps/{target}"
