"""`x.contiguous().div_(255)` changes the caller's `x` only if that was contiguous.

So does a write after `reshape`, if that could make a view. The program is traced for dense inputs,
and its file says which strides another input must have for the write to reach it.
"""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind

from castiron._frontends.torch.aliases import base_of, may_alias, writes
from castiron._reference.torch_private import name_of

_MAY_COPY = ("contiguous", "reshape", "reshape_as", "flatten", "ravel")


@dataclass(frozen=True)
class Reach:
    """These axes of an argument must be in row-major order, with no gaps between them."""

    argument: int
    axes: tuple[int, ...]
    is_packed: bool  # nor between their elements
    is_required: bool  # for the results to be right, since the model reads the argument again


def written_through_copies(program: ExportedProgram) -> set[int]:
    """The places of the arguments that may be written, depending on their strides."""
    return {place for place, _, _ in _writes(program)}


def reaches(program: ExportedProgram) -> list[Reach]:
    found: dict[Reach, None] = {}
    for place, write, steps in _writes(program):
        given = base_of(write)
        runs = [run for step in steps for run in _runs(step)]
        if runs and given.meta["val"].is_contiguous() and all(map(_is_dense, runs)):
            is_required = _has_other_uses(given, steps[-1], write)
            for run in runs:
                found[Reach(place, _axes(given.meta["val"], run), run.is_packed, is_required)] = (
                    None
                )
    return list(found)


@dataclass(frozen=True)
class _Run:
    """Axes that an operator merges."""

    sizes: list[int]
    strides: list[int]
    is_packed: bool


def _writes(program: ExportedProgram) -> Iterator[tuple[int, fx.Node, list[fx.Node]]]:
    """Each write to an argument, with the operators on the way to it that may have copied."""
    nodes = zip(
        program.graph_signature.input_specs, program.graph.find_nodes(op="placeholder"), strict=True
    )
    inputs = [node for spec, node in nodes if spec.kind == InputKind.USER_INPUT]
    for node in program.graph.nodes:
        if writes(node.target) and base_of(node) in inputs:
            steps = [x for x in _aliased(node) if name_of(x.target) in _MAY_COPY]
            if steps:
                yield inputs.index(base_of(node)), node, steps


def _aliased(node: Any) -> Iterator[fx.Node]:
    yield node
    if node.args and isinstance(node.args[0], fx.Node) and may_alias(node.target):
        yield from _aliased(node.args[0])


def _runs(step: Any) -> Iterator[_Run]:
    operand = step.args[0].meta["val"]
    axes = [
        (n, s)
        for n, s in zip(_hints(operand.shape), _hints(operand.stride()), strict=True)
        if n > 1
    ]
    if name_of(step.target) in ("contiguous", "ravel"):
        wanted = step.kwargs.get("memory_format", torch.contiguous_format)
        strides = [s if wanted == torch.contiguous_format else 0 for _, s in axes]
        yield from [_Run([n for n, _ in axes], strides, True)] if axes else ()
        return
    ends = set(itertools.accumulate(_hints(step.meta["val"].shape), lambda a, b: a * b))
    start = 0
    for stop in range(1, len(axes) + 1):
        if math.prod(n for n, _ in axes[:stop]) in ends:
            if stop - start > 1:
                yield _Run(
                    [n for n, _ in axes[start:stop]], [s for _, s in axes[start:stop]], False
                )
            start = stop


def _is_dense(run: _Run) -> bool:
    steps = zip(run.strides, run.sizes[1:], run.strides[1:], strict=False)
    return all(a == n * b for a, n, b in steps) and (not run.is_packed or run.strides[-1] == 1)


def _axes(given: torch.Tensor, run: _Run) -> tuple[int, ...]:
    low, high = run.strides[-1], run.strides[0] * run.sizes[0]
    axes = enumerate(zip(_hints(given.shape), _hints(given.stride()), strict=True))
    return tuple(axis for axis, (n, stride) in axes if n > 1 and low < stride * n and stride < high)


def _has_other_uses(given: fx.Node, step: fx.Node, write: fx.Node) -> bool:
    """They would see the write for some strides and not for others."""
    for node in given.graph.nodes:
        is_late = node > write and isinstance(node.meta.get("val"), torch.Tensor | tuple | list)
        if is_late or node.op == "output" or (writes(node.target) and node is not write):
            operands = node.all_input_nodes[: None if node > write else 1]
            if any(base_of(x) is given and step not in _aliased(x) for x in operands):
                return True
    return False


def _hints(sizes: Any) -> list[int]:
    return [size if isinstance(size, int) else size.node.hint or 2 for size in sizes]
