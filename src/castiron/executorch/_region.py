"""Compiles one region of an ExecuTorch program into the data that castiron_backend.cpp runs."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from executorch.exir.backend.backend_details import BackendDetails, PreprocessResult
from torch import Tensor, fx, nn
from torch.export import Dim, ExportedProgram
from torch.export.graph_signature import InputKind

from castiron._driver.compile import compile
from castiron._format.writer import write_bundle
from castiron._frontends.torch.state import stored
from castiron._frontends.torch.symbolic import limits
from castiron._reference.torch_private import ValueRanges, bound_sympy, name_of, pytree
from castiron._runtime.program import Program, describe
from castiron._support.notes import holding_summaries
from castiron._verify.reference import ReferenceFails

aten = torch.ops.aten

# These choose a layout too, which inside a region is castiron's to choose.
_WITHOUT_LAYOUT = {
    "_to_dim_order_copy": aten._to_copy.default,
    "_clone_dim_order": aten.clone.default,
}
_NOT_NEEDED = ("dim_order", "non_blocking")


def plain_operator(node: fx.Node) -> Any:
    """The operator that an edge operator wraps. Any other target is its own."""
    if not hasattr(node.target, "to_out_variant"):
        return node.target
    op = vars(node.target)["_op"]
    return _WITHOUT_LAYOUT.get(name_of(op), op)


class CastironBackend(BackendDetails):  # type: ignore[misc]
    """ExecuTorch finds it by its name, which is the one that the C++ side registers."""

    @staticmethod
    def preprocess(edge_program: ExportedProgram, compile_specs: Sequence[Any]) -> Any:
        specs, graph = edge_program.graph_signature.input_specs, edge_program.graph
        placeholders = list(zip(specs, graph.find_nodes(op="placeholder"), strict=True))
        inputs = [node for spec, node in placeholders if spec.kind == InputKind.USER_INPUT]
        constants = {
            node: stored(edge_program, spec.target).detach()
            for spec, node in placeholders
            if spec.kind != InputKind.USER_INPUT
        }
        fakes = [(node.meta["val"], _order(node)) for node in inputs]
        shapes = tuple([_dim(fake.shape[axis]) for axis in order] for fake, order in fakes)

        @holding_summaries()  # a region is no file of the user's
        def compiled(integer: int) -> Program:
            return compile(
                _as_module(graph, inputs, constants),
                tuple(_example(*fake, seed, integer) for seed, fake in enumerate(fakes)),
                dynamic_shapes=(shapes,) if any(map(any, shapes)) else None,
                **{spec.key: json.loads(spec.value) for spec in compile_specs},
            )

        try:
            program = compiled(0)  # a safe index, where a random integer may not be
        except ReferenceFails:
            program = compiled(1)  # a safe divisor
        bundle = describe(program).bundle
        ports = (*inputs, *_outputs(graph))
        orders = {"dim_orders": bytes(axis for node in ports for axis in _order(node))}
        bundle = replace(bundle, attachments={**bundle.attachments, **orders})
        return PreprocessResult(bytes(write_bundle(bundle)))


def _as_module(
    graph: fx.Graph, inputs: Sequence[fx.Node], constants: Mapping[fx.Node, Tensor]
) -> nn.Module:
    """The region in plain operators, on tensors whose axes are in their order in memory."""
    outputs = _outputs(graph)
    orders = {node: _order(node) for node in (*inputs, *outputs)}

    class Region(nn.Module):
        def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
            values: dict[fx.Node, Any] = {x: getattr(self, f"stored_{x.name}") for x in constants}
            for node, x in zip(inputs, tensors, strict=True):
                values[node] = x.permute(np.argsort(orders[node]).tolist())
            for node in graph.nodes:
                if node.op == "call_function":
                    args, kwargs = fx.map_arg((node.args, node.kwargs), values.__getitem__)
                    kwargs = {name: x for name, x in kwargs.items() if name not in _NOT_NEEDED}
                    values[node] = plain_operator(node)(*args, **kwargs)
            return tuple(values[x].permute(orders[x]) for x in outputs)

    region = Region()
    for node, tensor in constants.items():
        region.register_parameter(f"stored_{node.name}", nn.Parameter(tensor, requires_grad=False))
    return region.eval()


def _outputs(graph: fx.Graph) -> list[fx.Node]:
    return list(pytree.tree_leaves(graph.output_node().args))


def _order(node: fx.Node) -> tuple[int, ...]:
    """Outermost first. Comparing dynamic strides themselves would add guards to the program."""
    strides = list(map(_example_size, node.meta["val"].stride()))
    return tuple(sorted(range(len(strides)), key=lambda axis: -strides[axis]))


def _example_size(size: Any) -> int:
    return size if isinstance(size, int) else int(size.node.hint)


def _dim(size: Any) -> Any:
    if isinstance(size, int) or size.node.expr.is_number:
        return None
    # The tracer's own assumption, that a size is at least 2, is not the user's bound.
    traced = size.node.shape_env.var_to_range
    ranges = {x: ValueRanges(1, r.upper) if r.lower == 2 else r for x, r in traced.items()}
    lowest, highest = limits(bound_sympy(size.node.expr, ranges))
    return Dim.DYNAMIC(min=max(lowest, 1), max=highest)


def _example(fake: Tensor, order: Sequence[int], seed: int, integer: int) -> Tensor:
    shape = [_example_size(fake.shape[axis]) for axis in order]
    if not fake.is_floating_point():
        return torch.full(shape, integer, dtype=fake.dtype)
    return torch.rand(shape, generator=torch.Generator().manual_seed(seed)).to(fake.dtype)
