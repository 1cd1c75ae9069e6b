"""Which results of an exported graph may share memory with their operands."""

import operator
from typing import Any

from torch import fx
from torch._ops import OpOverload


def views_every_input(target: Any) -> bool:
    """Its schema does not say so, and PyTorch sees it only once it is decomposed."""
    return isinstance(target, OpOverload) and target._opname == "meshgrid"


def may_alias(target: Any) -> bool:
    """Whether the result may share memory with the first argument."""
    if not isinstance(target, OpOverload):
        return target is operator.getitem
    # These may hand back their input without their schema saying so.
    unmarked = "dropout" in target._opname or target._opname in ("type_as", "_unsafe_view")
    return unmarked or any(result.alias_info for result in target._schema.returns)


def base_of(node: Any) -> fx.Node:
    """The node whose memory it may be a view of."""
    while node.args and isinstance(node.args[0], fx.Node) and may_alias(node.target):
        node = node.args[0]
    found: fx.Node = node
    return found


def writes(target: Any) -> bool:
    return isinstance(target, OpOverload) and target._schema.is_mutable
