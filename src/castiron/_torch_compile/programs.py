"""Compiles a region for the sizes of one call, and finds the program that serves another."""

import contextlib
import enum
import logging
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, fx, nn
from torch.export import Dim

from castiron._driver.compile import compile
from castiron._frontends.torch.origins import origin_of
from castiron._runtime.program import Program, describe, from_bundle, run_ports
from castiron._runtime.tensors import to_torch
from castiron._support.errors import CompileError, Error
from castiron._support.notes import holding_summaries
from castiron._torch_compile.options import Options
from castiron._torch_compile.partition import results_of
from castiron._torch_compile.survey import facts_of

_LEAST_BOUND = 8
_MODULE_NAME = re.compile(r"\['(\w+)'\]|\[(\d+)\]|\.(\w+)|, '(\w+)'\)")


class Sizing(enum.Enum):
    """How a program takes the sizes that Dynamo has made dynamic. Each is tried in turn."""

    INDEPENDENT = enum.auto()
    EQUAL = enum.auto()  # those that are equal now stay so, as a cache's keys and values do
    FIXED = enum.auto()


class _Range(NamedTuple):
    lowest: int
    highest: int
    name: str = ""  # axes that share one have the same size


_Bounds = Mapping[tuple[int, int], _Range]  # by a tensor's place among the inputs, and its axis


class Compiled:
    """A region's program. Its ports have their axes in the order that PyTorch's memory has."""

    def __init__(
        self,
        region: fx.GraphModule,
        inputs: Sequence[Any],
        constants: Collection[int],
        bounds: _Bounds,
        options: Options,
    ) -> None:
        nodes = region.graph.find_nodes(op="placeholder")
        self._bounds = bounds
        self._orders = {
            place: facts.order
            for place, facts in enumerate(map(facts_of, nodes))
            if facts.is_tensor and place not in constants
        }
        with torch.inference_mode(False), torch.no_grad():
            module = _as_module(region, inputs, self._orders)
            example = tuple(x.detach().clone() for x in self._ports(inputs))
            dims = {each: _dim(each) for each in bounds.values()}
            shapes = tuple(
                [dims[bounds[place, axis]] if (place, axis) in bounds else None for axis in order]
                for place, order in self._orders.items()
            )
            self._program = _compiled(module, example, shapes if bounds else None, options)
        description = describe(self._program)
        if description.bundle.state.size or any(port.written for port in description.method.inputs):
            raise CompileError("It writes to a tensor through an operator that does not say so.")
        results = (facts_of(node).order for node in results_of(region.graph))
        dtypes = (port.dtype for port in description.method.outputs)
        self._results = [(tuple(np.argsort(x)), y) for x, y in zip(results, dtypes, strict=True)]

    def serves(self, inputs: Sequence[Any]) -> bool:
        named: dict[str, int] = {}
        for (place, axis), (lowest, highest, name) in self._bounds.items():
            size = inputs[place].shape[axis]
            if not lowest <= size <= highest or (name and named.setdefault(name, size) != size):
                return False
        return True

    def __call__(self, *inputs: Any) -> list[Tensor]:
        arrays = zip(run_ports(self._program, self._ports(inputs)), self._results, strict=True)
        return [to_torch(array.transpose(axes), dtype) for array, (axes, dtype) in arrays]

    def _ports(self, inputs: Sequence[Any]) -> list[Tensor]:
        return [inputs[place].permute(order) for place, order in self._orders.items()]


class Programs(list[Compiled]):
    """For one version of a region's weights."""

    def find(self, inputs: Sequence[Any]) -> Compiled | None:
        return next((program for program in self if program.serves(inputs)), None)


def bounds_for(region: fx.GraphModule, inputs: Sequence[Any], sizing: Sizing) -> _Bounds:
    """Dynamo's dynamic sizes have no upper bound, so leave some room above those of this call."""
    dynamic = {
        (place, axis): size
        for place, facts in enumerate(map(facts_of, region.graph.find_nodes(op="placeholder")))
        for axis, size in enumerate(facts.sizes if facts.is_tensor else ())
        if size
    }
    now = {(place, axis): inputs[place].shape[axis] for place, axis in dynamic}
    # The arena grows with the product of the bounds.
    symbols = {symbol for size in dynamic.values() for symbol in size.expression.free_symbols}
    growth = 4 if len(set(now.values()) if sizing is Sizing.EQUAL else symbols) == 1 else 1.5

    def range_of(axis: tuple[int, int], size: int) -> _Range:
        if size < 2 or sizing is Sizing.FIXED:
            return _Range(size, size)
        equal = [x for x in now if now[x] == size] if sizing is Sizing.EQUAL else [axis]
        room = max(1 << (int(growth * size) - 1).bit_length(), _LEAST_BOUND)
        lowest = max(2, *(dynamic[x].lowest for x in equal))
        highest = min(room, *(dynamic[x].highest for x in equal))
        return _Range(min(lowest, size), max(highest, size), f"size_{size}" * (len(equal) > 1))

    return {axis: range_of(axis, size) for axis, size in now.items()}


def _dim(sizes: _Range) -> Any:
    if sizes.lowest == sizes.highest:
        return None
    ends = {"min": sizes.lowest, "max": sizes.highest}
    return Dim(sizes.name, **ends) if sizes.name else Dim.DYNAMIC(**ends)


def _as_module(
    region: fx.GraphModule, inputs: Sequence[Any], orders: Mapping[int, Sequence[int]]
) -> fx.GraphModule:
    """Tensors that are not in `orders` become its parameters, and numbers become literals."""
    graph, root, values = fx.Graph(), nn.Module(), dict[fx.Node, Any]()
    ports = {place: graph.placeholder(f"input_{place}") for place in orders}
    for place, node in enumerate(region.graph.find_nodes(op="placeholder")):
        values[node] = value = inputs[place]
        if place in orders:
            axes = np.argsort(orders[place]).tolist()
            values[node] = graph.call_method("permute", (ports[place], axes))
        elif isinstance(value, Tensor):
            value = value.clone() if value.is_inference() else value.detach()
            root.register_parameter(f"weight_{place}", nn.Parameter(value, requires_grad=False))
            values[node] = graph.get_attr(f"weight_{place}")
    for node in (node for node in region.graph.nodes if node.op.startswith("call")):
        values[node] = graph.node_copy(node, values.__getitem__)
        values[node].meta = _provenance(node)
    results = results_of(region.graph)
    graph.output([graph.call_method("permute", (values[x], facts_of(x).order)) for x in results])
    return fx.GraphModule(root, graph).eval()


def _provenance(node: fx.Node) -> dict[str, Any]:
    """Dynamo names a module by the code that reaches it, as `L['self']._modules['body'][0]`."""
    stack = {}
    for key, (source, kind) in (node.meta.get("nn_module_stack") or {}).items():
        names = [name for name in map("".join, _MODULE_NAME.findall(source)) if name != "_modules"]
        stack[key] = (".".join(names[1:]), getattr(kind, "__name__", kind))
    trace = node.meta.get("stack_trace")
    return {"nn_module_stack": stack, "stack_trace": trace, "custom": {"name": node.name}}


def _compiled(module: fx.GraphModule, example: Any, shapes: Any, options: Options) -> Program:
    def attempt(chosen: Options) -> Program:
        given = {name: x for name, x in vars(chosen).items() if name != "threads"}
        given["target"] = chosen.target_here
        with _notes_as_info(), holding_summaries():
            return compile(module, example, dynamic_shapes=shapes, **given)

    options = options.for_modules({origin_of(node).module for node in module.graph.nodes})
    try:
        program = attempt(options)
    except Error:
        if not options.quantize:
            raise
        program = attempt(options.unquantised())  # as where the region has no layer for it
    threads, description = options.threads or torch.get_num_threads(), describe(program)
    return program if description.threads == threads else from_bundle(description.bundle, threads)


@contextlib.contextmanager
def _notes_as_info() -> Iterator[None]:
    """They speak of a file and of bounds, which this user did not ask for."""
    logger = logging.getLogger("castiron")

    def lowered(record: logging.LogRecord) -> bool:
        record.levelno, record.levelname = logging.INFO, "INFO"
        return logger.isEnabledFor(logging.INFO)

    logger.addFilter(lowered)
    try:
        yield
    finally:
        logger.removeFilter(lowered)
