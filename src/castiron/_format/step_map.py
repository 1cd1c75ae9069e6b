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


class Shapes(NamedTuple):
    """Of the tensors that a step takes and gives, but for weights, as in `float32[batch, 8]`."""

    inputs: Sequence[str] = ()
    outputs: Sequence[str] = ()


class StepMap(NamedTuple):
    """Of one method. Steps are numbered as its layers are."""

    steps: Sequence[StepFacts]
    arena: Sequence[ArenaBuffer]
    shapes: Sequence[Shapes] = ()  # older files have none


def evaluate(formula: Formula, sizes: Sequence[int]) -> int:
    if isinstance(formula, int):
        return formula
    function, *operands = formula
    if function == "size":
        return int(sizes[operands[0]])
    return _FUNCTIONS[function](*(evaluate(operand, sizes) for operand in operands))


def as_attachment(target: str, methods: Sequence[StepMap]) -> dict[str, bytes]:
    """The shapes follow the methods' entries, where older readers do not look."""
    entries = [*((x.steps, x.arena) for x in methods), {"shapes": [x.shapes for x in methods]}]
    return {_name(target): json.dumps(entries, separators=(",", ":")).encode()}


def read_step_map(attachments: Mapping[str, bytes], target: str, method: int) -> StepMap | None:
    if _name(target) not in attachments:
        return None
    try:
        entries = json.loads(attachments[_name(target)])
        steps, arena = entries[method]
        shapes = entries[-1]["shapes"][method] if isinstance(entries[-1], dict) else ()
        return StepMap(
            [StepFacts(reads, size, [Result(*x) for x in made]) for reads, size, made in steps],
            [ArenaBuffer(*each) for each in arena],
            [Shapes(*each) for each in shapes],
        )
    except (LookupError, TypeError, ValueError):
        raise LoadError(f"the file is damaged: {_name(target)} is not valid") from None


def _name(target: str) -> str:
    return f"steps/{target}"
