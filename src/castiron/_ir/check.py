"""Checks that a Graph is well formed."""

from castiron._ir.graph import Graph, Node, TensorType, Value
from castiron._ir.sizes import lower, upper


def check_graph(graph: Graph, before: Graph | None = None) -> None:
    """Raises ValueError. To save time, it skips the shape rules of nodes that `before` has too."""
    defined = {*graph.inputs, *(state.value for state in graph.state)}

    def use(value: Value, user: str) -> None:
        if value.data is None and value not in defined:
            raise ValueError(f"{user} reads a {value.type} that is not defined before it")
        if value.data is not None and value.data.shape != value.shape:
            raise ValueError(f"{user} reads a {value.type} whose data is {value.data.shape}")

    for node in graph.nodes:
        for value in node.inputs:
            use(value, node.op.name)
        if not defined.isdisjoint(node.outputs):
            raise ValueError(f"{node.op.name} defines a value again")
        defined.update(node.outputs)
        old = before and before.producers.get(node.outputs[0])
        if not (old and old.op is node.op and old.types == node.types):
            _check_node(node)
    for value in graph.results:
        use(value, "the graph's end")
    if before and [x.type for x in before.outputs] != [x.type for x in graph.outputs]:
        raise ValueError("the types of the outputs have changed")


def _check_node(node: Node) -> None:
    for value, wanted in zip(node.outputs, node.op.results(*node.types), strict=True):
        if _differ(value.type, wanted):
            raise ValueError(f"{node.op.name} gives {wanted} by its shape rule, not {value.type}")
    for nested in node.op.subgraphs.values():
        check_graph(nested)
        given = node.op.nested_inputs(*node.types)[len(node.inputs) - len(nested.inputs) :]
        if any(_differ(x.type, kind) for x, kind in zip(nested.inputs, given, strict=True)):
            raise ValueError(f"{node.op.name} has other inputs than the graph that it holds")


def _differ(left: TensorType, right: TensorType) -> bool:
    """At every size. Under a graph's guards, two expressions may stand for one size."""
    if left.dtype != right.dtype or len(left.shape) != len(right.shape):
        return True
    gaps = (a - b for a, b in zip(left.shape, right.shape, strict=True) if a != b)
    return any(lower(gap) > 0 or upper(gap) < 0 for gap in gaps)
