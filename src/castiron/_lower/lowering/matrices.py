"""Factorisations and solves, each of which is one kernel on dense matrices."""

from castiron._ir.graph import Node
from castiron._ir.matrices import MatrixFunction
from castiron._ir.sizes import product, upper
from castiron._lower.lowering.registry import lowers
from castiron._lower.memory import temporary
from castiron._lower.requests import Matrices
from castiron._lower.scheduler import Scheduler


@lowers(MatrixFunction)
def matrix_function(s: Scheduler, op: MatrixFunction, node: Node) -> None:
    result = s.views[node.output] = temporary(node.output.dtype, node.output.shape)
    if upper(product(result.shape)) > 0:
        s.add_matrix_kernel(Matrices(op, tuple(map(s.dense_view, node.inputs)), result))
