"""Factorisations and solves. Each takes float64 matrices of one batch shape, and gives one matrix.

| function | takes | gives |
|---|---|---|
| `lu` | A | L and U as LAPACK packs them, over a row of pivots that count from 1 |
| `lu_solve` | what `lu` gives, and B | X |
| `cholesky` | A, as its lower triangle | L. If there is none, its diagonal is not all positive. |
| `triangular_solve` | A, as its upper triangle if `variant` or else its lower, and B | X |
| `householder` | A | R and the reflectors as LAPACK packs them, over a row of their factors |
| `reflect` | what `householder` gives, and B | Q B, with Q transposed if `variant` |
| `eigh` | a symmetric A | rows of an eigenvector and its value, ascending |
| `svd` | an A that is not tall | rows of a right vector, a left one and their value, descending |
| `matrix_exp` | A | its exponential |

The last vector in each row of `eigh` and `svd` has its leading element positive: the first that is
at least `LEADING_PERCENT` as large as any other.
"""

from dataclasses import field
from typing import Any

from castiron._ir.graph import Op, TensorType
from castiron._ir.sizes import Shape

LEADING_PERCENT = 99


class MatrixFunction(Op):
    makes_non_finite = True
    core_axes = 2

    function: str = field(repr=False)
    variant: bool = False

    @property
    def name(self) -> str:
        return self.function

    def result_shape(self, *inputs: TensorType) -> Shape:
        return packed_shape(self.function, inputs[-1].shape)


def packed_shape(function: str, last_operand: Any) -> Shape:
    *batch, rows, columns = last_operand
    added = {"lu": (1, 0), "householder": (1, 0), "eigh": (0, 1), "svd": (0, rows + 1)}
    more_rows, more_columns = added.get(function, (0, 0))
    return (*batch, rows + more_rows, columns + more_columns)
