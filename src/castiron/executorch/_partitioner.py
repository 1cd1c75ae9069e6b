"""Chooses the regions of an ExecuTorch program that castiron compiles."""

import json
import operator
from collections.abc import Collection, Sequence
from typing import Any

import torch
from executorch.exir.backend.compile_spec_schema import CompileSpec
from executorch.exir.backend.partitioner import DelegationSpec, Partitioner, PartitionResult
from executorch.exir.backend.utils import tag_constant_data
from torch import fx
from torch.export import ExportedProgram
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.fx.passes.infra.partitioner import CapabilityBasedPartitioner
from torch.fx.passes.operator_support import create_op_support

from castiron._backends.cpu import targets
from castiron._frontends.torch.converters.registry import CONVERTERS
from castiron._frontends.torch.functional import decompositions
from castiron._reference.torch_private import OpOverload, pytree
from castiron._support.distribution import require_compiler
from castiron._support.dtypes import DType
from castiron.executorch._region import CastironBackend, plain_operator

aten = torch.ops.aten

# ExecuTorch would take these apart, and castiron is faster with them whole.
_WHOLE = [
    operator.attrgetter(name)(aten)
    for name in """linear.default scaled_dot_product_attention.default silu.default
        hardswish.default hardsigmoid.default max_pool2d.default max_pool3d.default
        upsample_linear1d.vec upsample_bilinear2d.vec upsample_trilinear3d.vec
        upsample_nearest1d.vec upsample_nearest2d.vec upsample_nearest3d.vec""".split()
]


class CastironPartitioner(Partitioner):  # type: ignore[misc]
    """For `to_edge_transform_and_lower`. What castiron cannot compile is left to ExecuTorch.

    The options are those of `castiron.compile`. Each region is checked on made-up inputs.
    """

    def __init__(
        self,
        *,
        target: str | Sequence[str] = "native",
        strict_math: bool = False,
        verify: bool = True,
    ) -> None:
        super().__init__()
        require_compiler()
        targets.resolve(target)
        options = {"target": target, "strict_math": strict_math, "verify": verify}
        specs = [CompileSpec(name, json.dumps(x).encode()) for name, x in options.items()]
        self._delegation = DelegationSpec(CastironBackend.__name__, specs)

    def ops_to_not_decompose(self, ep: ExportedProgram) -> tuple[list[OpOverload], None]:
        """ExecuTorch cannot run a whole one, so each use of it must be sure to come here."""
        modules = (x for x in ep.graph_module.modules() if isinstance(x, fx.GraphModule))
        nodes = (node for module in modules for node in module.graph.nodes)
        left = {
            plain_operator(x) for x in nodes if x.graph is not ep.graph or not _has_known_types(x)
        }
        return [op for op in _WHOLE if op not in left], None

    def partition(self, exported_program: ExportedProgram) -> PartitionResult:
        known = {*CONVERTERS, *(op for op in decompositions() if not _is_random(op))}
        taken: set[fx.Node] = set()
        for node in exported_program.graph.nodes:
            if node.op == "call_function" and _compiles(node, known, taken):
                taken.add(node)
        tags: dict[str, DelegationSpec] = {}
        for region in _regions(exported_program.graph_module, taken):
            tag = f"castiron{len(tags)}"
            tags[tag] = self._delegation
            for node in region:
                node.meta["delegation_tag"] = tag
        tag_constant_data(exported_program)
        return PartitionResult(exported_program, tags)


def _is_random(op: OpOverload) -> bool:
    return torch.Tag.nondeterministic_seeded in op.tags


def _compiles(node: fx.Node, known: Collection[Any], taken: Collection[fx.Node]) -> bool:
    if node.target is operator.getitem:
        return node.args[0] in taken
    is_size = isinstance(node.meta.get("val"), torch.SymInt)
    return (is_size or plain_operator(node) in known) and _has_known_types(node)


def _has_known_types(node: fx.Node) -> bool:
    """Of its operands and results. A size that depends on data stays with ExecuTorch."""
    values = pytree.tree_leaves([x.meta.get("val") for x in (node, *node.all_input_nodes)])
    tensors = [x for x in values if isinstance(x, torch.Tensor)]
    sized = [x for x in values if isinstance(x, torch.Tensor | torch.SymInt)]
    dtypes = {str(x.dtype).removeprefix("torch.") for x in tensors}
    return dtypes <= set(DType.__members__) and not free_unbacked_symbols(sized)


def _regions(module: fx.GraphModule, taken: set[fx.Node]) -> list[Collection[fx.Node]]:
    """The largest that make no cycle, and that only tensors enter and leave."""
    support = create_op_support(lambda _, node: node in taken)
    while True:
        partitioner = CapabilityBasedPartitioner(module, support, allows_single_node_partition=True)
        regions: list[Collection[fx.Node]] = [x.nodes for x in partitioner.propose_partitions()]
        crossing = {
            node
            for region in regions
            for node in region
            if any(_is_number(x) and x not in region for x in node.all_input_nodes)
            or (_is_number(node) and any(user not in region for user in node.users))
        }
        if not crossing:
            return regions
        taken -= crossing
        taken -= {x for node in crossing for x in node.users if x.target is operator.getitem}


def _is_number(node: fx.Node) -> bool:
    return not isinstance(node.meta.get("val"), torch.Tensor | tuple | list)
