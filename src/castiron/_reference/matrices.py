"""Factorisations and solves in torch, with a program's signs for the vectors that they give."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from castiron._ir.matrices import LEADING_PERCENT, MatrixFunction
from castiron._reference.modes import NestingMode
from castiron._reference.operators import defines

aten = torch.ops.aten


class SameSigns(NestingMode):
    """Gives PyTorch's eigenvectors and singular vectors the signs that a program gives them.

    LAPACK's own signs depend on how many iterations it took, and so on the last bits of its input.
    """

    def dispatch(self, func: Any, args: Any, kwargs: Any) -> Any:
        result = func(*args, **kwargs)
        if func is aten._linalg_eigh.default and _are_vectors(result[1]):
            result[1].mul_(_leading_signs(result[1].mT).mT)
        elif func is aten._linalg_svd.default and _are_vectors(result[0]):
            u, values, vh = result
            long, short = (u, vh.mT) if u.shape[-2] >= vh.shape[-1] else (vh.mT, u)
            signs, count = _leading_signs(short.mT).mT, values.shape[-1]
            short.mul_(signs)
            long[..., :count].mul_(signs)
            if long.shape[-1] > count:
                long[..., count:] = torch.linalg.qr(long[..., :count], "complete").Q[..., count:]
        return result


def over_a_row(matrix: Tensor, row: Tensor) -> Tensor:
    """As `lu` and `householder` pack their results."""
    row = F.pad(row.to(matrix.dtype), (0, matrix.shape[-1] - row.shape[-1]))
    return torch.cat([matrix, row.unsqueeze(-2)], -2)


def _are_vectors(x: Tensor) -> bool:
    return x.is_floating_point() and x.numel() > 0


def _leading_signs(rows: Tensor) -> Tensor:
    if not rows.numel():
        return rows[..., :1]
    is_large = rows.abs() >= rows.abs().amax(-1, keepdim=True) * (LEADING_PERCENT / 100)
    return torch.where(rows.gather(-1, is_large.byte().argmax(-1, keepdim=True)) < 0, -1, 1)


def _eigh(_: bool, a: Tensor) -> Tensor:
    values, vectors = torch.linalg.eigh(a)
    return torch.cat([vectors.mT * _leading_signs(vectors.mT), values.unsqueeze(-1)], -1)


def _svd(_: bool, a: Tensor) -> Tensor:
    u, values, vh = torch.linalg.svd(a, full_matrices=False)
    signs = _leading_signs(u.mT)
    return torch.cat([vh * signs, u.mT * signs, values.unsqueeze(-1)], -1)


def _reflect(transposed: bool, a: Tensor, b: Tensor) -> Tensor:
    count = min(b.shape[-2], a.shape[-1])
    return torch.ormqr(a[..., :-1, :count], a[..., -1, :count], b, transpose=transposed)


def _cholesky(_: bool, a: Tensor) -> Tensor:
    lower, info = torch.linalg.cholesky_ex(a)
    has_failed = torch.arange(1, a.shape[-1] + 1) == info.unsqueeze(-1)
    return torch.where(has_failed.diag_embed(), lower.clamp_max(0), lower)


_FUNCTIONS: Mapping[str, Callable[..., Tensor]] = {
    "lu": lambda _, a: over_a_row(*torch.linalg.lu_factor_ex(a)[:2]),
    "lu_solve": lambda _, a, b: torch.linalg.lu_solve(a[..., :-1, :], a[..., -1, :].int(), b),
    "cholesky": _cholesky,
    "triangular_solve": lambda upper, a, b: torch.linalg.solve_triangular(a, b, upper=upper),
    "householder": lambda _, a: over_a_row(*torch.geqrf(a)),
    "reflect": _reflect,
    "eigh": _eigh,
    "svd": _svd,
    "matrix_exp": lambda _, a: torch.linalg.matrix_exp(a.contiguous()),
}


@defines(MatrixFunction)
def matrix_function(op: MatrixFunction, *operands: Tensor) -> Tensor:
    return _FUNCTIONS[op.function](op.variant, *operands).contiguous()
