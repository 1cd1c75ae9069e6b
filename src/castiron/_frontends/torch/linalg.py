"""Decomposes torch.linalg into the few functions of `_ir/matrices.py`, which work in float64."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, fx
from torch.export import ExportedProgram

from castiron._frontends.torch.converters.registry import Context, moves
from castiron._frontends.torch.stand_ins import stands_in_for
from castiron._ir.graph import Value
from castiron._ir.matrices import MatrixFunction, packed_shape
from castiron._reference.matrices import matrix_function, over_a_row
from castiron._reference.torch_private import assert_async, name_of, pytree

F = TypeVar("F", bound=Callable[..., Any])

DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {}

_GIVE_VECTORS = frozenset({"svd", "linalg_svd", "_linalg_svd", "linalg_eigh", "_linalg_eigh"})
_ROW_MAJOR = ("linalg_matrix_exp", "linalg_matrix_sqrth", "linalg_pinv.atol_rtol_tensor")


@torch.library.custom_op("castiron::matrix_function", mutates_args=())
def _operator(function: str, variant: bool, operands: Sequence[Tensor]) -> Tensor:
    result: Tensor = matrix_function(MatrixFunction(function, variant), *operands)
    return result


_operator.register_fake(lambda name, _, xs: xs[-1].new_empty(packed_shape(name, xs[-1].shape)))


@moves("castiron::matrix_function")
def _convert(c: Context, function: str, variant: bool, operands: Sequence[Value]) -> Value:
    return c.add(MatrixFunction(function, variant), *operands)


def takes_vectors(program: ExportedProgram) -> bool:
    """Whether it asks for eigenvectors or singular vectors, even those of a constant."""
    graphs = (x.graph for x in program.graph_module.modules() if isinstance(x, fx.GraphModule))
    return any(name_of(node.target) in _GIVE_VECTORS for x in graphs for node in x.nodes)


def unwrap_checks(graph: fx.Graph) -> None:
    """Decomposing orders PyTorch's checks of `info` by tokens, which an assertion does without."""
    for node in graph.nodes:
        if torch.ops.aten._linalg_check_errors.default in node.args[1:2]:
            node.target, node.args = node.args[1], node.args[2:]


def _decomposes(name: str) -> Callable[[F], F]:
    """Float results get the first operand's dtype, and matrices are column-major as LAPACK's."""

    def register(function: F) -> F:
        def decompose(*args: Any, **kwargs: Any) -> Any:
            if not args[0].is_floating_point():
                return NotImplemented
            return pytree.tree_map(functools.partial(finished, args[0]), function(*args, **kwargs))

        packet, _, overload = name.partition(".")
        if hasattr(torch.ops.aten, packet):  # some are new
            operators = getattr(torch.ops.aten, packet)
            DECOMPOSITIONS[getattr(operators, overload or "default")] = decompose
        return function

    def finished(like: Tensor, x: Tensor) -> Tensor:
        x = x.to(like.dtype) if x.is_floating_point() else x
        is_by_columns = x.ndim >= max(like.ndim, 2) and name not in _ROW_MAJOR
        return x.mT.contiguous().mT if is_by_columns else x.contiguous()

    return register


def _apply(function: str, *operands: Tensor, variant: bool = False) -> Tensor:
    batch = torch.broadcast_shapes(*(x.shape[:-2] for x in operands))
    alike = [x.double().expand(*batch, *x.shape[-2:]) for x in operands]
    result: Tensor = _operator(function, variant, alike)
    return result


def _eye(rows: Any, columns: Any = None) -> Tensor:
    return torch.arange(rows)[:, None] == torch.arange(rows if columns is None else columns)


def _diagonal(a: Tensor) -> Tensor:
    return a.diagonal(0, -2, -1)


def _require(holds: Tensor, function: str) -> None:
    torch.ops.aten._linalg_check_errors((~holds).any().int(), function, is_matrix=True)


def _info(is_sound: Tensor, function: str, check_errors: bool) -> Tensor:
    """The place of the first pivot that is not, counted from 1, or else 0."""
    if check_errors:
        _require(is_sound, function)
    if not (count := is_sound.shape[-1]):
        return is_sound.sum(-1).int()
    first = torch.where(is_sound, count + 1, torch.arange(count) + 1).amin(-1)
    return torch.where(first > count, 0, first).int()


def _are_vectors(b: Tensor, a: Tensor) -> bool:
    """PyTorch's rule for a right-hand side."""
    return b.ndim == 1 or (b.ndim == a.ndim - 1 and b.shape == a.shape[:-1])


# LU, and what is built on it.


def _unpacked(packed: Tensor, check_errors: bool = False) -> tuple[Tensor, Tensor, Tensor]:
    """The factors, the pivots and the info."""
    pivots = _diagonal(factors := packed[..., :-1, :])
    info = _info(pivots != 0, "lu", check_errors)
    return factors, packed[..., -1, : pivots.shape[-1]].int(), info


@_decomposes("linalg_lu_factor_ex")
def _lu_factor(a: Tensor, *, pivot: bool = True, check_errors: bool = False) -> Any:
    return _unpacked(_apply("lu", a), check_errors)


@_decomposes("linalg_lu")
def _lu(a: Tensor, *, pivot: bool = True) -> Any:
    return _lu_unpack(*_lu_factor(a)[:2])


@_decomposes("lu_unpack")
def _lu_unpack(factors: Tensor, pivots: Tensor, data: bool = True, order: bool = True) -> Any:
    rows, count, nothing = factors.shape[-2], pivots.shape[-1], factors.new_empty(0)
    lower = factors[..., :count].tril(-1) + _eye(rows, count)
    triangles = (lower, factors[..., :count, :].triu()) if data else (nothing, nothing)
    return _permutation(pivots, rows) if order else nothing, *triangles


def _permutation(pivots: Tensor, rows: int) -> Tensor:
    """P of A = P L U, as the solution where L and U are identities."""
    unswapped = torch.arange(pivots.shape[-1] + 1, rows + 1).expand(*pivots.shape[:-1], -1)
    identity = _eye(rows).expand(*pivots.shape[:-1], -1, -1).double()
    swaps = _checked(torch.cat([pivots, unswapped], -1))
    return _apply("lu_solve", over_a_row(identity, swaps), identity).mT


def _checked(pivots: Tensor) -> Tensor:
    assert_async(((pivots >= 1) & (pivots <= pivots.shape[-1])).all(), "a pivot is out of range")
    return pivots


@_decomposes("linalg_lu_solve")
def _lu_solve(
    factors: Tensor, pivots: Tensor, b: Tensor, *, left: bool = True, adjoint: bool = False
) -> Tensor:
    if not left:
        return _lu_solve(factors, pivots, b.mT, adjoint=not adjoint).mT
    if not adjoint:
        return _apply("lu_solve", over_a_row(factors, _checked(pivots)), b)
    x = _solve_triangular(factors.mT, b, upper=False)
    x = _solve_triangular(factors.mT, x, upper=True, unitriangular=True)
    return _permutation(pivots, b.shape[-2]) @ x


@_decomposes("_linalg_solve_ex")
def _solve(a: Tensor, b: Tensor, *, left: bool = True, check_errors: bool = False) -> Any:
    packed = _apply("lu", a if left else a.mT)
    columns = b.unsqueeze(-1) if (are_vectors := _are_vectors(b, a)) else b
    x = _apply("lu_solve", packed, columns) if left else _apply("lu_solve", packed, columns.mT).mT
    return x.squeeze(-1) if are_vectors else x, *_unpacked(packed, check_errors)


@_decomposes("linalg_inv_ex")
def _inverse(a: Tensor, *, check_errors: bool = False) -> Any:
    packed = _apply("lu", a)
    return _apply("lu_solve", packed, _eye(a.shape[-1])), _unpacked(packed, check_errors)[2]


def _factors_of_determinant(a: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Numbers whose product it is, and then the LU factors and pivots."""
    factors, pivots, _ = _lu_factor(a)
    is_kept = pivots == torch.arange(1, a.shape[-1] + 1)
    return torch.where(is_kept, _diagonal(factors), -_diagonal(factors)), factors, pivots


@_decomposes("_linalg_det")
def _det(a: Tensor) -> Any:
    numbers, *rest = _factors_of_determinant(a)
    return numbers.prod(-1), *rest


@_decomposes("_linalg_slogdet")
def _slogdet(a: Tensor) -> Any:
    numbers, *rest = _factors_of_determinant(a)
    return numbers.sign().prod(-1), numbers.abs().log().sum(-1), *rest


# Triangles and Cholesky.


@_decomposes("linalg_solve_triangular")
def _solve_triangular(
    a: Tensor, b: Tensor, *, upper: bool, left: bool = True, unitriangular: bool = False
) -> Tensor:
    a = torch.where(_eye(a.shape[-1]), 1, a) if unitriangular else a
    if left:
        return _apply("triangular_solve", a, b, variant=upper)
    return _apply("triangular_solve", a.mT, b.mT, variant=not upper).mT


@_decomposes("triangular_solve")
def _triangular_solve(
    b: Tensor, a: Tensor, upper: bool = True, transpose: bool = False, unit: bool = False
) -> Any:
    x = _solve_triangular(a.mT if transpose else a, b, upper=upper != transpose, unitriangular=unit)
    return x, a.expand(*x.shape[:-2], -1, -1).clone()


@_decomposes("linalg_cholesky_ex")
def _cholesky(a: Tensor, *, upper: bool = False, check_errors: bool = False) -> Any:
    lower = _apply("cholesky", a.mT if upper else a)
    return lower.mT if upper else lower, _info(_diagonal(lower) > 0, "cholesky", check_errors)


@_decomposes("cholesky_solve")
def _cholesky_solve(b: Tensor, factor: Tensor, upper: bool = False) -> Tensor:
    lower = factor.mT if upper else factor
    return _solve_triangular(lower.mT, _solve_triangular(lower, b, upper=False), upper=True)


@_decomposes("cholesky_inverse")
def _cholesky_inverse(factor: Tensor, upper: bool = False) -> Tensor:
    _require(_diagonal(factor) != 0, "inverse")
    return _cholesky_solve(_eye(factor.shape[-1]), factor, upper)


# QR.


@_decomposes("geqrf")
def _geqrf(a: Tensor) -> Any:
    packed = _apply("householder", a)
    return packed[..., :-1, :], packed[..., -1, : torch.sym_min(*a.shape[-2:])]


@_decomposes("linalg_qr")
def _qr(a: Tensor, mode: str = "reduced") -> Any:
    packed, rows = _apply("householder", a), a.shape[-2]
    count = rows if mode == "complete" else torch.sym_min(*a.shape[-2:])
    q = a.new_empty(0) if mode == "r" else _apply("reflect", packed, _eye(rows, count))
    return q, packed[..., :count, :].triu()


@_decomposes("linalg_householder_product")
def _householder_product(reflectors: Tensor, factors: Tensor) -> Tensor:
    return _ormqr(reflectors, factors, _eye(*reflectors.shape[-2:]))


@_decomposes("ormqr")
def _ormqr(
    reflectors: Tensor, factors: Tensor, b: Tensor, left: bool = True, transpose: bool = False
) -> Tensor:
    if not left:
        return _ormqr(reflectors, factors, b.mT, True, not transpose).mT
    return _apply("reflect", over_a_row(reflectors, factors), b, variant=transpose)


# Eigenvalues and singular values.


def _spectral(function: str, a: Tensor) -> tuple[Tensor, Tensor]:
    """The vectors as rows, and their values."""
    _require(a == a, function)
    packed = _apply(function, a)
    return packed[..., :-1], packed[..., -1]


@_decomposes("_linalg_eigh")
def _eigh(a: Tensor, triangle: str = "L", compute_v: bool = True) -> Any:
    a, places = a if triangle.upper() == "L" else a.mT, torch.arange(a.shape[-1])
    vectors, values = _spectral("eigh", torch.where(places[:, None] >= places, a, a.mT))
    return values, vectors.mT if compute_v else a.new_empty(0)


@_decomposes("_linalg_svd")
def _svd(a: Tensor, full_matrices: bool = False, compute_uv: bool = True, **_: Any) -> Any:
    is_tall = bool(a.shape[-2] >= a.shape[-1])
    vectors, values = _spectral("svd", wide := a.mT if is_tall else a)
    if not compute_uv:
        return a.new_empty(0), values, a.new_empty(0)
    count, length = wide.shape[-2:]
    long, short = vectors[..., :length].mT, vectors[..., length:].mT
    if full_matrices and length > count:
        long = torch.cat([long, _qr(long, "complete")[0][..., count:]], -1)
    return (long, values, short.mT) if is_tall else (short, values, long.mT)


def _above(values: Tensor, atol: Any, rtol: Any) -> Tensor:
    """Which of these values of each matrix count for its rank."""
    largest = torch.nn.functional.pad(values.abs(), (0, 1)).amax(-1)
    return values.abs().gt((largest * rtol).clamp_min(atol).unsqueeze(-1))


def _rounding(a: Tensor) -> Any:
    return torch.finfo(a.dtype).eps * torch.sym_max(*a.shape[-2:])


@_decomposes("linalg_pinv.atol_rtol_tensor")
def _pinv(a: Tensor, *, atol: Any = None, rtol: Any = None, hermitian: bool = False) -> Tensor:
    if rtol is None:
        rtol = _rounding(a) if atol is None else (atol <= 0).double() * _rounding(a)
    if hermitian:
        values, u = _eigh(a)
        vh = u.mT
    else:
        u, values, vh = _svd(a)
    inverses = torch.where(_above(values, 0 if atol is None else atol, rtol), 1 / values, 0)
    result: Tensor = (vh.mT * inverses.unsqueeze(-2)) @ u.mT
    return result


@stands_in_for("torch.linalg:lstsq")
def _lstsq(
    input: Tensor, b: Tensor, rcond: float | None = None, *, driver: str | None = None
) -> Any:
    """The solution of least norm. torch.export refuses PyTorch's own, since the matrix's rank can
    decide a result's size. This is traced, so it calls PyTorch's functions."""
    a, driver, nothing = input, (driver or "gelsy").lower(), input.new_empty(0)
    wide = torch.promote_types(a.dtype, torch.float64)
    if rcond is None or rcond < 0:
        rcond = _rounding(a) if rcond is None else torch.finfo(a.dtype).eps / 2
    columns = (b.unsqueeze(-1) if (are_vectors := _are_vectors(b, a)) else b).to(wide)
    u, values, vh = torch.linalg.svd(a.to(wide), full_matrices=False)
    counts = _above(values, 0, 0 if driver == "gels" else rcond)
    x = vh.mT @ (torch.where(counts, 1 / values, 0).unsqueeze(-1) * (u.mT @ columns))
    has_residuals = driver != "gelsy" and a.shape[-2] > a.shape[-1]
    results = (
        (x.squeeze(-1) if are_vectors else x).to(a.dtype),
        (a.to(wide) @ x - columns).square().sum(-2).to(a.dtype) if has_residuals else nothing,
        nothing.long() if driver == "gels" else counts.sum(-1).expand(x.shape[:-2]),
        values.to(a.dtype).expand(*x.shape[:-2], -1) if driver in ("gelsd", "gelss") else nothing,
    )
    return torch.return_types.linalg_lstsq(results)  # type: ignore[attr-defined]


@_decomposes("linalg_matrix_sqrth")
def _square_root(a: Tensor) -> Any:
    values, vectors = _eigh(a)
    return (vectors * values.clamp_min(0).sqrt().unsqueeze(-2)) @ vectors.mT


@_decomposes("linalg_polar")
def _polar(a: Tensor) -> Any:
    u, values, vh = _svd(a)
    return u @ vh, (vh.mT * values.unsqueeze(-2)) @ vh


_decomposes("linalg_matrix_exp")(functools.partial(_apply, "matrix_exp"))
