"""Which results of an exported graph may share memory with their operands."""

import operator
from typing import Any

from torch import fx

from castiron._reference.torch_private import OpOverload, name_of, schema_of


def views_every_input(target: Any) -> bool:
    """Its schema does not say so, and PyTorch sees it only once it is decomposed."""
    return isinstance(target, OpOverload) and name_of(target) == "meshgrid"


def may_alias(target: Any) -> bool:
    """Whether the result may share memory with the first argument."""
    if not isinstance(target, OpOverload):
        return target is operator.getitem
    # These may hand back their input without their schema saying so.
    unmarked = "dropout" in name_of(target) or name_of(target) in ("type_as", "_unsafe_view")
    return unmarked or any(result.alias_info for result in schema_of(target).returns)


def base_of(node: Any) -> fx.Node:
    """The node whose memory it may be a view of."""
    while node.args and isinstance(node.args[0], fx.Node) and may_alias(node.target):
        node = node.args[0]
    found: fx.Node = node
    return found


def writes(target: Any) -> bool:
    return isinstance(target, OpOverload) and schema_of(target).is_mutable
