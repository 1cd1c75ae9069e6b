"""The inputs that an ONNX model is checked on: the user's, or made-up ones that it will take."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from castiron._ir.conditions import evaluate, in_order
from castiron._ir.graph import Graph, Value
from castiron._ir.sizes import symbols
from castiron._reference.tensors import torch_dtype
from castiron._support.dtypes import FLOATS, DType
from castiron._support.errors import CompileError
from castiron._verify.inputs import least_numbers, table_sizes
from castiron._verify.loops import loops_end_soon
from castiron._verify.probes import nearest_allowed

_USUAL_BATCH, _USUAL_SIZE = 2, 64
_FEW = 16  # floats that are likelier to be settings than data
_LENGTH = re.compile(r"(?i)length|(?<![a-z])lens?(?![a-z])")
_MASK = re.compile(r"(?i)mask")


def given_example(
    names: Sequence[str], args: Any, kwargs: Mapping[str, Any] | None
) -> list[Tensor] | None:
    if args is None and kwargs is None:
        return None
    if isinstance(args, Mapping):  # as ONNX Runtime takes them
        args, kwargs = (), {**args, **(kwargs or {})}
    args = [args] if isinstance(args, Tensor | np.ndarray) else list(args or ())
    given = dict(zip(names, args, strict=False)) | dict(kwargs or {})
    if len(args) + len(kwargs or {}) != len(names) or given.keys() != set(names):
        got = [f"{len(args)} by position"] * bool(args or not kwargs) + list(
            map(repr, kwargs or ())
        )
        raise CompileError(
            f"The model's inputs are {', '.join(map(repr, names))}, and the example gives "
            f"{', '.join(got)}. Give one array for each."
        )
    return [_tensor(name, given[name]) for name in names]


def _tensor(name: str, given: Any) -> Tensor:
    if isinstance(given, Tensor):
        return given.detach().cpu().contiguous()
    array = np.asarray(given)
    if array.dtype.name not in DType.__members__:
        raise CompileError(
            f"The example of {name!r} must be an array of numbers, not {array.dtype}."
        )
    if array.dtype.name == "bfloat16":
        return torch.tensor(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array.astype(array.dtype.name, order="C"))


def made_up_example(graph: Graph) -> list[Tensor]:
    """The graph shows which inputs are token ids or sizes. Only names show masks and lengths."""
    batches = {symbol for x in graph.inputs if x.rank > 1 for symbol in symbols(x.shape[0])}
    every = in_order({symbol for x in graph.inputs for size in x.shape for symbol in symbols(size)})
    usual = {symbol: _USUAL_BATCH if symbol in batches else _USUAL_SIZE for symbol in every}
    point = nearest_allowed(graph, usual, {symbol: symbol.upper for symbol in every})
    for guard in graph.guards:
        if not evaluate(guard.holds, point):
            raise CompileError(f"The model takes none of the sizes given for it: {guard.message}.")
    shapes = {x: [int(evaluate(size, point)) for size in x.shape] for x in graph.inputs}
    tables, least = table_sizes(graph), least_numbers(graph)
    generator = torch.Generator().manual_seed(0)

    def length() -> int:
        """Of the first input's first open axis, after the batch."""
        sequences = [x for x in graph.inputs if x.rank > 1]
        sizes = [
            (isinstance(size, int), not symbols(size).isdisjoint(batches), shapes[x][axis])
            for x in sequences[:1]
            for axis, size in enumerate(x.shape)
        ]
        return min(sizes, default=(1,))[-1]

    def values(x: Value, shape: list[int]) -> Tensor:
        if x.dtype == DType.bool or _MASK.search(x.name):
            return torch.ones(shape)
        if x.dtype in FLOATS:
            numbers = torch.rand(shape, generator=generator)
            return numbers if numbers.numel() > _FEW else 0.5 + numbers / 2
        if x.rank < 2 and _LENGTH.search(x.name):
            return torch.full(shape, length())
        if limit := tables.get(x, 256 if x.dtype == DType.uint8 else 0):
            return torch.randint(limit, shape, generator=generator)
        return torch.full(shape, max(least.get(x, 1), 1))

    example = [values(x, shape).to(torch_dtype(x.dtype)) for x, shape in shapes.items()]
    if not loops_end_soon(graph, example):
        raise CompileError(
            "A loop of the model's goes on and on with the inputs that castiron made up. Give "
            "typical ones with --example, or as `args`."
        )
    return example
