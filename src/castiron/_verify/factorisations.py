"""Where a factorisation has many right answers, or none that rounding does not decide."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from castiron._ir.graph import Graph, Node, Value
from castiron._ir.matrices import MatrixFunction
from castiron._reference.answers import TOLERANCE, error
from castiron._reference.interpreter import interpret
from castiron._reference.model import Model
from castiron._reference.tensors import comparable

# As shares of a matrix's largest value. Below these, float32's rounding decides the result.
_LEAST_GAPS = {"lu": 1e-6, "cholesky": 1e-6, "householder": 1e-6, "eigh": 1e-4, "svd": 1e-4}


def is_spectral(node: Node) -> bool:
    """Whether it gives vectors that are defined only up to sign, and to rotation at a tie."""
    return isinstance(node.op, MatrixFunction) and node.op.function in ("eigh", "svd")


def spectra(graph: Graph) -> dict[Value, Node]:
    return {node.output: node for node in graph.nodes if is_spectral(node)}


def are_equivalent(node: Node, ours: Tensor, theirs: Tensor) -> bool:
    """Whether ours has the same values, and orthonormal vectors that give the same matrix."""
    count = ours.shape[-2]

    def invariants(packed: Tensor) -> Iterator[Tensor]:
        values, last = packed[..., -1:], packed[..., -1 - count : -1]
        first = packed[..., : -1 - count] if node.op.name == "svd" else last
        scale = theirs[..., -1:].abs().amax(-2, keepdim=True).clamp_min(1e-300)
        yield from (values / scale, last.mT @ (first * values / scale))
        yield from (first @ first.mT, last @ last.mT)

    if ours.shape != theirs.shape or not count:
        return False
    pairs = zip(invariants(ours), invariants(theirs), strict=True)
    return all(torch.allclose(x, y, 0, TOLERANCE) for x, y in pairs)


def ill_posed(graph: Graph, inputs: Sequence[Tensor], usual: Sequence[Tensor] | None = None) -> str:
    """Says where a matrix is all but singular, or has equal values. Empty if none is.

    With `usual`, it must be more so than for those inputs, since some models' matrices always are.
    """
    if not (nodes := [x for x in graph.nodes if x.op.name in _LEAST_GAPS]):
        return ""

    def degeneracies(inputs: Sequence[Tensor]) -> list[int]:
        tensors = interpret(graph, inputs, keep={node.inputs[0] for node in nodes})
        return [_degeneracy(x.op.name, tensors[x.inputs[0]].nan_to_num(0, 0, 0)) for x in nodes]

    try:
        found, allowed = degeneracies(inputs), degeneracies(usual) if usual else [0] * len(nodes)
    except (RuntimeError, IndexError):
        return ""
    worse = (node for node, count, most in zip(nodes, found, allowed, strict=True) if count > most)
    flaws = (f"{x.origin}: a matrix is nearly singular, or has repeated values" for x in worse)
    return next(flaws, "")


def _degeneracy(function: str, a: Tensor) -> int:
    """The most values of one matrix that are too near zero, or too near the next."""
    if not a.numel():
        return 0
    is_symmetric = function in ("eigh", "cholesky")
    values = torch.linalg.eigvalsh(a) if is_symmetric else torch.linalg.svdvals(a).flip(-1)
    gaps = [] if function == "eigh" else [values]
    gaps += [values.diff()] if function in ("eigh", "svd") else []
    least = _LEAST_GAPS[function] * values.abs().amax(-1, keepdim=True)
    return int((torch.cat(gaps, -1) <= least).sum(-1).max())


def dependence_on_signs(model: Model) -> Iterator[str]:
    """A note for the user, if other signs of the vectors would change the example's results."""
    graph = model.graph

    def results(flipped: Value | None, rows: slice) -> list[Tensor]:
        def flip(value: Value, packed: Tensor) -> Tensor:
            if value is flipped:
                packed[..., rows, :-1] *= -1
            return packed

        tensors = interpret(graph, model.example, flip, keep=())
        return [tensors[value] for value in graph.outputs]

    usual = results(None, slice(0)) if spectra(graph) else []
    for value, node in spectra(graph).items():
        others = (results(value, rows) for rows in (slice(None), slice(1)))
        pairs = (pair for other in others for pair in zip(other, usual, strict=True))
        if any(error(*map(comparable, pair)) > TOLERANCE for pair in pairs):
            yield (
                f"{node.origin}: the results depend on the signs of the vectors from "
                f"{node.op.name}, which are arbitrary and may differ from PyTorch's. They were "
                "checked with PyTorch's vectors given the same signs."
            )
