"""Makes up inputs that a model is likely to accept, and that differ from its example.

An example is often zeros, ones or noise, and a mask in it has no padding.
"""

import math
from collections.abc import Callable, Iterator, Mapping

import torch
from torch import Generator, Tensor

from castiron._ir import dynamic, ops
from castiron._ir.graph import Graph, Value
from castiron._ir.sizes import bounds
from castiron._reference.model import Inputs, Model
from castiron._reference.tensors import tiled

_BLEND = 0.1
_LOUDER = 8
_UINT8_VALUES = 256


def resized(example: Tensor, shape: list[int], generator: Generator) -> Tensor:
    """Repeats of the example would hide a mix-up of rows, so real numbers get some variety."""
    repeated = tiled(example, shape)
    if is_ascending(example):  # offsets or boundaries
        return repeated.sort().values
    return _blended(repeated, example, generator) if _is_real(example) else repeated


def variations(model: Model) -> Iterator[tuple[str, Inputs]]:
    """Inputs like the example, each with words that describe it. The most telling come first."""
    generator, tables = Generator().manual_seed(0), table_sizes(model.graph)

    def varied(x: Tensor, port: Value) -> Tensor:
        return _varied(x, tables.get(port), generator)

    def padded(x: Tensor, port: Value) -> Tensor:
        if port not in tables and _is_full_mask(x):
            return _with_padding(x)
        is_data = x.is_floating_point() or x.dtype == torch.uint8 or port in tables
        return _with_blanks(varied(x, port)) if is_data and not is_ascending(x) else varied(x, port)

    def louder(x: Tensor, port: Value) -> Tensor:
        return y * _LOUDER if _is_real(y := varied(x, port)) else y

    yield "with padding and blank regions", _mapped(model, padded)
    yield "of larger magnitude", _mapped(model, louder)
    yield "like the example", _mapped(model, varied)


def seeded_values(model: Model) -> Iterator[list[Callable[[int], Tensor]]]:
    """Ways to fill the inputs that owe nothing to the example's values, the most varied first.

    Each gives, for each input, a function from a count to that many values.
    """
    generator, graph = Generator().manual_seed(0), model.graph
    tables, least = table_sizes(graph), least_numbers(graph)

    def values(port: Value, dtype: torch.dtype, attempt: int) -> Callable[[int], Tensor]:
        def draw(count: int) -> Tensor:
            if attempt >= 2:
                return torch.full([count], max(3 - attempt, least.get(port, 0)))
            if dtype.is_floating_point:
                return (torch.rand if attempt else torch.randn)(count, generator=generator)
            if dtype == torch.bool and not attempt:
                return torch.randint(2, [count], generator=generator)
            if limit := tables.get(port, _UINT8_VALUES * (dtype == torch.uint8)):
                return _distinct_below(min(limit, torch.iinfo(dtype).max), count, generator)
            return torch.full([count], max(1, least.get(port, 0)))

        return lambda count: draw(count).to(dtype)

    examples = model.example
    for attempt in range(4):
        yield [values(x, y.dtype, attempt) for x, y in zip(graph.inputs, examples, strict=True)]


def like_example(model: Model, inputs: Inputs) -> Inputs:
    """With the example's dtypes and layouts."""
    return [torch.empty_like(x).copy_(new) for x, new in zip(model.example, inputs, strict=True)]


def is_ascending(x: Tensor) -> bool:
    """Whether each row is in order, as offsets and boundaries must be."""
    if not x.ndim or x.dtype == torch.bool or _is_constant(x):
        return False
    return x.shape[-1] > 1 and bool((x[..., 1:] >= x[..., :-1]).all())


def table_sizes(graph: Graph) -> Mapping[Value, int]:
    """For each input that indexes a table, as token ids do, how many rows it can choose from."""
    found: dict[Value, int] = {}
    for node in graph.nodes:
        if isinstance(node.op, ops.Indexing):
            for axis, index in zip(node.op.axes, node.inputs[-len(node.op.axes) :], strict=False):
                port, rows = _source(graph, index), bounds(node.inputs[0].shape[axis])[0]
                if port in graph.inputs and port.dtype.numpy.kind in "iu" and port.rank:
                    found[port] = max(min(rows, found.get(port, rows)), 1)
    return found


def least_numbers(graph: Graph) -> Mapping[Value, int]:
    """Of the inputs that are sizes."""
    binds = (node for node in graph.nodes if isinstance(node.op, dynamic.Bind))
    return {_source(graph, node.inputs[0]): bounds(node.op.binds[0])[0] for node in binds}


def _source(graph: Graph, value: Value) -> Value:
    while (node := graph.producers.get(value)) and node.op.keeps_values:
        value = node.inputs[0]
    return value


def _mapped(model: Model, change: Callable[[Tensor, Value], Tensor]) -> Inputs:
    pairs = zip(model.example, model.graph.inputs, strict=True)
    return like_example(model, [change(x, port) if x.numel() else x for x, port in pairs])


def _varied(x: Tensor, table: int | None, generator: Generator) -> Tensor:
    if _is_constant(x):
        if x.is_floating_point() and x.isfinite().all():
            if x.any():
                return 2 * x * torch.rand(x.shape, generator=generator).to(x.dtype)
            return torch.randn(x.shape, generator=generator).to(x.dtype)
        limit = min(table or _UINT8_VALUES * (x.dtype == torch.uint8), _UINT8_VALUES**x.itemsize)
        return _distinct_below(limit, x.numel(), generator).reshape(x.shape) if limit else x
    if is_ascending(x) or ((x == x.min()) | (x == x.max())).all():  # offsets, or a mask
        return x
    # One order for all rows, so that indices which are distinct along any axis stay so.
    shuffled = x[..., torch.randperm(x.shape[-1], generator=generator)]
    return _blended(shuffled, x, generator) if _is_real(x) else shuffled


def _distinct_below(limit: int, count: int, generator: Generator) -> Tensor:
    """Distinct if there are enough, since a write to one place twice has no fixed result."""
    if count > limit or limit > count**2 << 16:
        return torch.randint(limit, [count], generator=generator)
    return torch.randperm(limit, generator=generator)[:count]


def _blended(x: Tensor, example: Tensor, generator: Generator) -> Tensor:
    picks = torch.randint(example.numel(), x.shape, generator=generator)
    shares = _BLEND * torch.rand(x.shape, generator=generator).to(x.dtype)
    return x.lerp(example.flatten()[picks], shares)


def _with_padding(mask: Tensor) -> Tensor:
    """The last row ends early. Others stay whole, as the longest in a batch does."""
    padded = mask.clone(memory_format=torch.contiguous_format)
    rows = padded[-1] if mask.ndim > 1 else padded
    rows[..., math.ceil(mask.shape[-1] / 2) :] = not mask.any()
    return padded


def _with_blanks(x: Tensor) -> Tensor:
    """An image gets a border on two sides, and a sequence an empty end."""
    blanked = x.clone()
    for axis in range(-min(x.ndim, 1 + (x.ndim > 2)), 0):
        blanked.narrow(axis, x.shape[axis] - x.shape[axis] // 3, x.shape[axis] // 3).zero_()
    return blanked


def _is_full_mask(x: Tensor) -> bool:
    is_image = x.ndim > 2 and (x.is_floating_point() or x.dtype == torch.uint8)
    return bool(x.ndim) and not is_image and _is_constant(x) and x.flatten()[0].item() in (0, 1)


def _is_constant(x: Tensor) -> bool:
    return not x.numel() or bool(x.min() == x.max())


def _is_real(x: Tensor) -> bool:
    """As against a mask, or counts."""
    return x.is_floating_point() and bool(x.isfinite().all()) and not torch.equal(x, x.round())
