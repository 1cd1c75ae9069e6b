"""Brings an exported program into the form that the converters take.

`run_decompositions` traces the whole model again, which takes longer than the export did. Most
models need none of it: their operators all have converters, and nothing sees their in-place writes.
"""

import operator
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram

from castiron._frontends.torch import linalg
from castiron._frontends.torch.aliases import may_alias, views_every_input, writes
from castiron._frontends.torch.converters.registry import CONVERTERS
from castiron._frontends.torch.fast_paths import FAST_PATH_DECOMPOSITIONS
from castiron._frontends.torch.recurrent import RECURRENT_DECOMPOSITIONS
from castiron._frontends.torch.scatters import with_scatters
from castiron._frontends.torch.strided import STRIDED, anchor_strided_views
from castiron._ir.draws import STREAM
from castiron._reference.torch_private import (
    HigherOrderOperator,
    OpOverload,
    get_decompositions,
    keeping_effects,
    listing_operators_once,
    name_of,
    overload_of,
    schema_of,
)
from castiron._support.errors import CompileError

# PyTorch has decompositions for these, which export leaves out of its table in some release.
_MORE = [
    operator.attrgetter(name)(torch.ops.aten)
    for name in """_addmm_activation _batch_norm_no_update _batch_norm_with_update_functional dist
        linalg_vector_norm native_batch_norm native_group_norm native_layer_norm
        _native_batch_norm_legit.no_stats""".split()
]


def make_convertible(program: ExportedProgram) -> ExportedProgram:
    if STREAM not in program.constants and all(map(is_convertible, program.graph.nodes)):
        scattered = with_scatters(program)
        if _writes_are_private(list(scattered.graph.nodes)):
            return scattered
    try:
        with keeping_effects(), listing_operators_once():
            decomposed: ExportedProgram = program.run_decompositions(decompositions())
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        raise CompileError(
            f"PyTorch cannot reduce the model to simpler operators: {type(error).__name__}: {cause}"
        ) from error
    for module in decomposed.graph_module.modules():
        if isinstance(module, fx.GraphModule):
            anchor_strided_views(module.graph)
            linalg.unwrap_checks(module.graph)
    return decomposed


def decompositions() -> dict[Any, Any]:
    table = torch.export.default_decompositions()
    wanted = {op: table[op] for op in table if op not in CONVERTERS or views_every_input(op)}
    own = {**RECURRENT_DECOMPOSITIONS, **FAST_PATH_DECOMPOSITIONS, **linalg.DECOMPOSITIONS}
    return wanted | get_decompositions(_MORE) | own


def out_of_place(target: Any) -> Any:
    """The twin of an in-place operator, as `relu` for `relu_`. Other targets are their own."""
    if not writes(target):
        return target
    packet = getattr(getattr(torch.ops, target.namespace), name_of(target).removesuffix("_"), None)
    name = {"pow_.Scalar": "Tensor_Scalar", "pow_.Tensor": "Tensor_Tensor"}.get(target.__name__)
    twin = getattr(packet, name or overload_of(target), target)
    ours, theirs = ([str(a.type) for a in schema_of(op).arguments] for op in (target, twin))
    return twin if ours == theirs else target


def is_convertible(node: fx.Node) -> bool:
    if out_of_place(node.target) in STRIDED:
        return False
    if isinstance(node.target, OpOverload):
        returns_tensor = any("Tensor" in str(r.type) for r in schema_of(node.target).returns)
        return out_of_place(node.target) in CONVERTERS or not (
            returns_tensor or writes(node.target)
        )
    return not isinstance(node.target, HigherOrderOperator)


def _is_own_result(node: fx.Node) -> bool:
    """Whether it alone takes one of an operator's several results, which shares no memory."""
    if node.target is not operator.getitem or not isinstance(call := node.args[0], fx.Node):
        return False
    is_fresh = isinstance(call.target, OpOverload) and not may_alias(call.target)
    is_fresh = is_fresh and len(schema_of(call.target).returns) > 1
    return is_fresh and sum(user.args == node.args for user in call.users) == 1


def _writes_are_private(nodes: list[fx.Node]) -> bool:
    """Whether each in-place write is to a temporary that only the write's result still reaches."""
    position = {node: place for place, node in enumerate(nodes)}
    bases: dict[fx.Node, fx.Node] = {}
    last_read: dict[fx.Node, int] = {}
    for place, node in enumerate(nodes):
        first = node.args[0] if node.args else None
        is_view = may_alias(node.target) and not _is_own_result(node)
        base = bases[first] if isinstance(first, fx.Node) and is_view else node
        if writes(node.target) and (base is node or last_read[base] > place):
            return False
        reads = (
            [len(nodes)] if node.op != "call_function" else map(position.__getitem__, node.users)
        )
        bases[node], last_read[base] = base, max([last_read.get(base, 0), *reads])
        if views_every_input(node.target):
            last_read |= {bases[x]: len(nodes) for x in (node, *node.all_input_nodes)}
    return True
