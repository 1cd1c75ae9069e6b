"""Chooses the activations that a statically quantised model holds as integers."""

from collections.abc import Callable, Collection

from castiron._ir import ops
from castiron._ir.graph import Graph, Node, Value
from castiron._support.dtypes import DType


def families(
    graph: Graph, layers: Collection[Node], keeps_float: Callable[[Node], bool]
) -> list[list[Value]]:
    """The values of a family share a scale, so that a concat or a view can pass integers on.

    They are the inputs of convolutions, with all that those are moved or pooled from, and branches
    that wait for a residual addition. A linear layer rounds its input for itself: a transformer's
    residual stream has outliers that 8 bits cannot hold.
    """
    family_of: dict[Value, list[Value]] = {}
    position = {value: place for place, node in enumerate(graph.nodes) for value in node.outputs}

    def hold(value: Value, relative: Value | None = None) -> None:
        if value.dtype != DType.float32 or value.data is not None:
            return
        own = family_of.setdefault(value, [value])
        if relative and (other := family_of[relative]) is not own:
            other += own
            family_of.update(dict.fromkeys(own, other))

    on_the_way: set[Value] = set()  # to a value that is held, through pointwise work alone
    for node in reversed(graph.nodes):
        value = node.outputs[0]
        if node in layers and isinstance(node.op, ops.Conv):
            hold(node.inputs[0])
        elif keeps_float(node):
            continue
        elif value in family_of and node.op.selects_elements:
            for operand in node.inputs:
                hold(operand, value)
        elif isinstance(node.op, ops.Pointwise) and (value in family_of or value in on_the_way):
            operands = [x for x in node.inputs if x in position and x.shape == value.shape]
            *waiting, last = sorted(operands, key=position.__getitem__) or [value]
            on_the_way.add(last)
            for operand in waiting:
                producer = graph.producers[operand]
                is_branch = producer in layers and isinstance(producer.op, ops.Conv)
                if is_branch and len(graph.users[operand]) == 1:
                    hold(operand)
    return list({id(family): family for family in family_of.values()}.values())


def integer_readers(
    graph: Graph, layers: Collection[Node], keeps_float: Callable[[Node], bool]
) -> set[Node]:
    """The nodes that read a held value's integers: those whose results a layer rounds anyway.

    The others, such as a detector's box decoding or a division, get the floats.
    """
    readers = set(layers)
    for node in reversed(graph.nodes):
        users = [user for value in node.outputs for user in graph.users[value]]
        if (
            not keeps_float(node)
            and node.op.is_well_conditioned
            and any(user in readers for user in users)
        ):
            readers.add(node)
    return readers
