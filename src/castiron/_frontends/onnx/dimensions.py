"""Gives each dimension of an ONNX model's inputs a size, or a bounded symbol."""

import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import onnx
from torch import Tensor
from torch.export import Dim

from castiron._frontends.onnx.files import dtype_of
from castiron._ir.graph import TensorType, Value
from castiron._ir.sizes import Size, Symbol
from castiron._reference.tensors import Unsupported, describe, torch_dtype
from castiron._support.dtypes import DType
from castiron._support.errors import CompileError
from castiron._support.shell import join_command

Bounds = Mapping[str, range]  # by the dimension's name

_LARGEST = 2**31
_NO_NAMES = ("", "?", "None", "-1")  # converters give these to dimensions that need not be equal


def graph_inputs(graph: onnx.GraphProto) -> list[onnx.ValueInfoProto]:
    """Older files list their weights as inputs too."""
    weights = {x.name for x in (*graph.initializer, *(y.values for y in graph.sparse_initializer))}
    return [port for port in graph.input if port.name not in weights]


def dimensions(port: onnx.ValueInfoProto) -> list[int | str]:
    """Each one's size, or else its name. One that has none is called as in `image.0`."""
    return [
        dim.dim_value
        if dim.HasField("dim_value") and dim.dim_value >= 0
        else (f"{port.name}.{axis}" if dim.dim_param in _NO_NAMES else dim.dim_param)
        for axis, dim in enumerate(port.type.tensor_type.shape.dim)
    ]


def read_bounds(dynamic_shapes: Any, ports: Sequence[onnx.ValueInfoProto]) -> dict[str, range]:
    """`dynamic_shapes` goes by the dimensions' names, or by input and axis as torch.export's."""
    by_name = {port.name: port for port in ports}
    if isinstance(dynamic_shapes, tuple | list) and len(dynamic_shapes) == len(ports):
        dynamic_shapes = dict(zip(by_name, dynamic_shapes, strict=True))
    if not isinstance(dynamic_shapes, Mapping | None):
        raise CompileError(
            "For an ONNX model, dynamic_shapes gives bounds by the dimension's name, as in "
            "{'batch': (1, 8)}, or has one entry for each input."
        )
    names = {name for port in ports for name in dimensions(port)}

    def entries() -> Iterator[tuple[str, Any]]:
        for name, given in (dynamic_shapes or {}).items():
            if name not in by_name or (name in names and not isinstance(given, Mapping)):
                yield name, given
            elif isinstance(given, Mapping | tuple | list | None):
                axes = given.items() if isinstance(given, Mapping) else enumerate(given or ())
                yield from ((_name_of(by_name[name], axis), x) for axis, x in axes if x is not None)
            else:
                yield name, given

    bounds: dict[str, range] = {}
    for name, given in entries():
        if bounds.setdefault(name, sizes := _as_range(name, given)) != sizes:
            raise CompileError(
                f"The file calls several axes {name!r}, so they have one size, but dynamic_shapes "
                "gives them different bounds. Give one, or export it with a name for each."
            )
    return bounds


def _name_of(port: onnx.ValueInfoProto, axis: int) -> str:
    own = dimensions(port)
    if axis not in range(-len(own), len(own)):
        raise CompileError(f"The input {port.name!r} has {len(own)} axes, and none is {axis!r}.")
    if isinstance(name := own[axis], int):
        raise CompileError(
            f"The file fixes axis {axis} of {port.name!r} at {name}. Export the model again with "
            "that axis dynamic."
        )
    return name


def _as_range(name: str, given: Any) -> range:
    sizes = given
    if isinstance(given, int):
        sizes = range(given, given + 1)
    elif isinstance(given, tuple | list) and [type(end) for end in given] == [int, int]:
        sizes = range(given[0], given[1] + 1)
    elif isinstance(given, Dim) and given.max < _LARGEST:
        derive = getattr(given, "fn", int)
        step = int(derive(1) - derive(0))
        sizes = range(int(given.min) or step, int(given.max) + 1, step)
    if not (isinstance(sizes, range) and sizes and 0 <= sizes[0] <= sizes[-1] < _LARGEST):
        raise CompileError(
            f"The dimension {name!r} needs a size, or a least and a greatest below {_LARGEST}, as "
            f"4, (1, 8) or Dim('n', max=8). It got {given!r}."
        )
    return sizes


def size_within(name: str, sizes: range) -> Size:
    if len(sizes) == 1:
        return sizes[0]
    step = sizes.step
    symbol = Symbol(name if step == 1 else f"{name}/{step}", sizes[0] // step, sizes[-1] // step)
    return symbol * step + sizes[0] % step


def how_to_bound(names: Iterable[str]) -> str:
    """The options to add, in a shell and in Python."""

    def typical(name: str) -> tuple[int, int]:
        starts_empty = name.startswith("past") and "+" not in name  # a decoder's keys and values
        return int(not starts_empty), 8 if "batch" in name.lower() or name.endswith(".0") else 512

    python = {name: typical(name) for name in names}
    options = " ".join(join_command(["--dim", f"{k}={a}..{b}"]) for k, (a, b) in python.items())
    return (
        f"Give the least and the greatest size that you need, or one size, as in\n  {options}\n"
        f"or, in Python, dynamic_shapes={python}."
    )


def with_example_sizes(
    bounds: Bounds, ports: Sequence[onnx.ValueInfoProto], example: Sequence[Tensor]
) -> dict[str, range]:
    """A dimension that has no bounds keeps the example's size, as in a PyTorch model."""
    found: dict[str, int] = {}
    for port, given in zip(ports, example, strict=True):
        own = dimensions(port) if _has_shape(port) else list(given.shape)
        fits = len(own) == given.ndim and all(
            size == (dim if isinstance(dim, int) else found.setdefault(dim, size))
            for dim, size in zip(own, given.shape, strict=True)
        )
        dtype = _dtype(port)
        if not fits or given.dtype != torch_dtype(dtype):
            wanted = ", ".join(f"{x} = {found[x]}" if x in found else str(x) for x in own)
            raise CompileError(
                f"The input {port.name!r} is {dtype}[{wanted}], and its example is "
                f"{describe(given)}."
            )
    for name, size in found.items():
        if size not in bounds.get(name, [size]):
            raise CompileError(
                f"The example has {name} = {size}, which is not among the sizes given for it, "
                f"{bounds[name][0]} to {bounds[name][-1]}."
            )
    return {name: range(size, size + 1) for name, size in found.items()} | dict(bounds)


def input_values(
    ports: Sequence[onnx.ValueInfoProto], bounds: Bounds, example: Sequence[Tensor] | None
) -> list[Value]:
    dtypes = list(map(_dtype, ports))
    names = dict.fromkeys(x for port in ports for x in dimensions(port) if isinstance(x, str))
    if missing := [name for name in names if name not in bounds]:
        unknown = [name for name in bounds if name not in names]
        hint = f" No input has {', '.join(map(repr, unknown))}." if unknown else ""
        raise CompileError(
            "castiron plans memory ahead of time, so it needs a bound on each dimension that the "
            f"file leaves open: {', '.join(missing)}.{hint} {how_to_bound(missing)}"
        )
    size = functools.cache(lambda x: x if isinstance(x, int) else size_within(x, bounds[x]))

    def shape(place: int, port: onnx.ValueInfoProto) -> Iterable[Size]:
        if _has_shape(port):
            return map(size, dimensions(port))
        if example is None:
            raise CompileError(
                f"The file gives no shape for the input {port.name!r}. Give an example of each "
                "input, with --example or as `args`."
            )
        return example[place].shape

    return [
        Value(TensorType(dtypes[place], tuple(shape(place, port))), name=port.name)
        for place, port in enumerate(ports)
    ]


def _has_shape(port: onnx.ValueInfoProto) -> bool:
    return bool(port.type.tensor_type.HasField("shape"))


def _dtype(port: onnx.ValueInfoProto) -> DType:
    try:
        if not port.type.HasField("tensor_type"):
            raise Unsupported("only tensors are supported, not sequences, maps or optionals")
        return dtype_of(port.type.tensor_type.elem_type)
    except Unsupported as reason:
        raise CompileError(f"Cannot compile the input {port.name!r}: {reason}.") from None
