"""Factorisations and solves, and how a check treats the freedom that they have."""

import math

import pytest
import torch
from checking import Function, assert_same, check, net
from torch import linalg, nn
from torch.export import Dim

import castiron
from castiron._backends.cuda import emulator
from castiron._ir.graph import Node, Origin
from castiron._ir.matrices import MatrixFunction
from castiron._reference.matrices import SameSigns, matrix_function
from castiron._reference.torch_private import RELEASE
from castiron._verify.factorisations import are_equivalent

BATCH = {0: Dim("batch", min=1, max=300)}


def positive(a):
    return a @ a.mT + torch.eye(a.shape[-2])


def solvers(a, b):
    factors, pivots = linalg.lu_factor(a)
    lower = linalg.cholesky(positive(a))
    return {
        "inverse": linalg.inv(a),
        "solve": (
            linalg.solve(a, b),
            linalg.solve(a, b[0, :, 0]),
            linalg.solve(a, b.mT, left=False),
        ),
        "determinant": (a.det(), *a.slogdet()),
        "lu": (factors, pivots, *linalg.lu(b), linalg.lu_solve(factors, pivots, b, adjoint=True)),
        "cholesky": (lower, torch.cholesky_solve(b, lower), torch.cholesky_inverse(lower)),
        "triangle": linalg.solve_triangular(a, b, upper=True, unitriangular=True),
        "qr": (*linalg.qr(b), *linalg.qr(b, "complete")),
        "powers": (linalg.matrix_power(a, -2), linalg.matrix_exp(a)),
    }


def spectra(a, b):
    return {
        "eigh": (*linalg.eigh(a), linalg.eigvalsh(a, "U")),
        "svd": (*linalg.svd(a), *linalg.svd(b), *linalg.svd(b.mT, full_matrices=False)),
        "built on them": (linalg.pinv(b), linalg.matrix_norm(b, "nuc"), linalg.cond(a)),
        "lstsq": tuple(linalg.lstsq(b, a, driver="gelsd")),
    }


@pytest.mark.parametrize(
    ("functions", "dtype"), [(solvers, torch.float32), (spectra, torch.float64)]
)
def test_batches_of_any_size(functions, dtype):
    def matrices(count):
        a = linalg.qr(torch.randn(count, 4, 4)).Q * (torch.rand(count, 1, 4) + 1)
        return a.to(dtype), (torch.rand(count, 4, 2) * 100).to(dtype)

    model = Function(functions)
    program = castiron.compile(model, matrices(3), dynamic_shapes=((BATCH, BATCH),), verify=False)
    for arguments in (matrices(1), matrices(300)):
        with SameSigns():
            assert_same(
                program(*arguments), model(*arguments), 1e-4 if functions is solvers else 1e-9
            )


def test_degenerate_and_extreme_matrices_are_decomposed():
    def forward(a):
        u, values, vh = linalg.svd(a)
        roots, vectors = linalg.eigh(a + a.mT)
        q, r = linalg.qr(a)
        products = (u * values[:, None]) @ vh, (vectors * roots[:, None]) @ vectors.mT, q @ r
        return products, [x @ x.mT for x in (u, vh, vectors, q)], linalg.matrix_rank(a)

    x, eye = torch.randn(5, 5, dtype=torch.float64), torch.eye(5, dtype=torch.float64)
    graded = x * torch.logspace(0, -80, 5, dtype=torch.float64)
    a = torch.stack(
        [0 * x, eye, x**0, x[:, :2] @ x[:2], eye.roll(1, 0), x * 1e200, x * 1e-200, graded]
    )
    products, identities, ranks = castiron.compile(Function(forward), (a,), verify=False)(a)
    scale = a.abs().amax((1, 2), keepdim=True) + 1e-300
    for got, want in zip(products, (a, a + a.mT, a), strict=True):
        assert ((got - want) / scale).abs().max() < 1e-13
    assert (torch.stack(identities) - eye).abs().max() < 1e-13
    assert ranks.equal(linalg.matrix_rank(a))


def test_what_pytorch_rejects_is_an_error_and_nothing_hangs():
    def forward(a, b, c, d):
        unchecked = linalg.inv_ex(d).info, linalg.cholesky_ex(d).info, d.det(), d.matrix_exp()
        return a.inverse(), linalg.cholesky(b), linalg.svdvals(c), linalg.eigvalsh(c), *unchecked

    eye, ones = torch.eye(3), torch.ones(3, 3)
    program = castiron.compile(Function(forward), (eye,) * 4, verify=False)
    for place, (bad, words) in enumerate(
        [(ones, "singular"), (-eye, "definite"), (eye / 0, "NaN")]
    ):
        with pytest.raises(castiron.RunError, match=rf"py:\d+.*{words}"):
            program(*(bad if at == place else eye for at in range(4)))
    assert_same(program(eye, eye, eye, ones), forward(eye, eye, eye, ones))
    results = program(ones * math.nan, eye, ones * math.inf, ones * math.inf)
    assert all(results[place].isnan().all() for place in (0, 2, 3, 7))


@pytest.mark.skipif(RELEASE < (2, 13), reason="PyTorch cannot decompose a check in a branch")
def test_a_branch_solves_and_checks_too():
    def solved(a):
        return (a.inverse() + linalg.lstsq(a, a + 1).solution).contiguous()

    model = Function(lambda a: torch.cond(a.sum() > 0, solved, torch.neg, (a,)))
    program = castiron.compile(model, (torch.eye(3),), verify=False)
    assert_same(program(a := torch.eye(3) * 2 + torch.rand(3, 3)), solved(a))
    with pytest.raises(castiron.RunError, match="singular"):
        program(torch.ones(3, 3))


def test_kabsch_passes_the_check_at_every_number_of_points(caplog):
    def kabsch(p, q):
        u, _, vh = linalg.svd((p - p.mean(0)).T @ (q - q.mean(0)))
        flip = torch.cat([torch.ones(2), (u @ vh).det()[None]])
        return (vh.T * flip) @ u.T

    points, sizes = torch.randn(9, 3), {0: Dim("points", min=2, max=40)}
    model = Function(kabsch)
    program = castiron.compile(model, (points, torch.randn(9, 3)), dynamic_shapes=((sizes, sizes),))
    assert "signs" not in caplog.text
    turn, flat = linalg.matrix_exp(points[:3] - points[:3].T), points * torch.tensor([1, 1, 0])
    assert_same(program(flat, flat @ turn.T), turn)


@pytest.mark.parametrize("quantize", [None, pytest.param("w8", marks=pytest.mark.slow)])
def test_vectors_are_checked_up_to_their_freedom(quantize, caplog):
    def forward(self, x):
        y = self.layer(x)
        return linalg.eigh(y @ y.T).eigenvectors  # three of its values are 0

    model = net(forward, layer=nn.Linear(64, 2))
    castiron.compile(model, (torch.randn(5, 64),), quantize=quantize)
    assert "depend on the signs" in caplog.text


def test_vectors_that_are_not_the_matrixs_are_not_equivalent():
    node = Node(op := MatrixFunction("eigh"), (), (), Origin())
    packed = matrix_function(op, torch.diag(torch.tensor([1.0, 1.0, 2.0], dtype=torch.float64)))
    assert are_equivalent(node, packed[[1, 0, 2]], packed)
    assert not are_equivalent(node, packed[:, [0, 2, 1, 3]], packed)


def test_a_gpu_leaves_them_to_the_host():
    model = Function(lambda a: (linalg.eigvalsh(a), a.matrix_exp()))
    with emulator.running():
        check(model, torch.randn(2, 3, 3), target="cuda")


def test_empty_matrices():
    check(lambda a: (a.det(), linalg.inv(a), linalg.svdvals(a)), torch.zeros(2, 0, 0))
