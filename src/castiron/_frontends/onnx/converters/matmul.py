"""Matrix products, and the determinant."""

from collections import Counter
from collections.abc import Sequence

from castiron._frontends.onnx.context import Context
from castiron._frontends.onnx.converters.pointwise import scaled
from castiron._frontends.onnx.converters.registry import converts
from castiron._frontends.torch.converters.indexing import pick
from castiron._frontends.torch.converters.reductions import reduced
from castiron._ir import ops
from castiron._ir.graph import Value
from castiron._ir.matrices import MatrixFunction
from castiron._ir.quantised import Dequantize
from castiron._ir.sizes import Size, product
from castiron._reference.tensors import Unsupported
from castiron._support.dtypes import DType

Labelled = tuple[Value, list[str]]  # with a label for each axis


def transposed(c: Context, x: Value) -> Value:
    """Its last two axes. A quantised weight's integers are turned, so that a kernel finds them."""
    if (source := c.source(x, Dequantize)) and source.inputs[0].data is not None:
        return c.add(source.op, *(transposed(c, c.with_rank(v, x.rank)) for v in source.inputs))
    return c.transpose(x, x.rank - 2, x.rank - 1)


def linear(c: Context, x: Value, weight: Value, *bias: Value) -> Value:
    return c.add(ops.Linear(), c.conformed(x, x.rank - 1, weight.shape[1]), weight, *bias)


@converts("MatMul")
def matmul(c: Context, left: Value, right: Value) -> Value:
    if right.rank == 2:
        return linear(c, left, transposed(c, right))
    if right.rank == 1:
        return c.reshape(linear(c, left, c.with_rank(right, 2)), left.shape[:-1])
    rows = c.with_rank(left, max(left.rank, 2))
    batch = ops.broadcast(rows.shape[:-2], right.shape[:-2])
    y = c.add(ops.Matmul(), *(c.expand(x, batch + x.shape[-2:]) for x in (rows, right)))
    return c.reshape(y, batch + left.shape[-2:-1] + right.shape[-1:])


@converts("Gemm")
def gemm(
    c: Context,
    left: Value,
    right: Value,
    bias: Value | None = None,
    *,
    alpha: float = 1,
    beta: float = 1,
    transA: int = 0,
    transB: int = 0,
) -> Value:
    if right.rank != 2:
        raise Unsupported(f"its second input must be a matrix, not {right.type}")
    x = transposed(c, left) if transA and left.rank > 1 else left
    weight = right if transB else transposed(c, right)
    if bias and alpha == beta == 1 and bias.shape == weight.shape[:1]:
        return linear(c, x, weight, bias)
    y = scaled(c, linear(c, x, weight), alpha)
    return c.apply("add", y, scaled(c, bias, beta)) if bias and beta else y


@converts("Det")
def determinant(c: Context, x: Value) -> Value:
    """The product of U's diagonal, with a change of sign for each exchange of rows."""
    *batch, size = x.shape[:-1]
    last = x.rank - 1
    packed = c.add(MatrixFunction("lu"), c.cast(c.conformed(x, last, size), DType.float64))
    cells = c.reshape(packed, (*batch, (size + 1) * size))
    diagonal = pick(c, cells, last - 1, c.add(ops.Arange(0, size, size + 1)))
    pivots = c.cast(c.slice(cells, last - 1, size * size, size), DType.int64)
    is_kept = c.apply("eq", pivots, c.add(ops.Arange(1, size, 1)))
    factors = c.apply("where", is_kept, diagonal, c.apply("neg", diagonal))
    return c.cast(c.reshape(reduced(c, "prod", factors, (last - 1,)), batch), x.dtype)


@converts("Einsum")
def einsum(c: Context, *operands: Value, equation: str) -> Value:
    """Contracts the operands from left to right."""
    terms, arrow, result = equation.replace(" ", "").partition("->")
    labels = [_labels(term, x.rank) for term, x in zip(terms.split(","), operands, strict=True)]
    counts = Counter(label for some in labels for label in some)
    batch = sorted((label for label in counts if len(label) > 1), key=int)
    if not arrow:
        result = "..." + "".join(sorted(x for x in counts if counts[x] == 1 and x not in batch))
    wanted = _labels(result, len(result.replace("...", "")) + len(batch))
    (x, own), *others = (_diagonal(c, x, own) for x, own in zip(operands, labels, strict=True))
    for place, other in enumerate(others):
        later = {*wanted, *(label for _, some in others[place + 1 :] for label in some)}
        x, own = _contracted(c, (x, own), other, later)
    return _arranged(c, (x, own), wanted)


def _labels(term: str, rank: int) -> list[str]:
    """The axes of an ellipsis are numbered from its end, so that they broadcast."""
    before, ellipsis, after = term.partition("...")
    hidden = rank - len(before + after) if ellipsis else 0
    return [*before, *map(str, range(-hidden, 0)), *after]


def _diagonal(c: Context, x: Value, labels: Sequence[str]) -> Labelled:
    for axis, label in enumerate(labels):
        if (first := labels.index(label)) < axis:
            places = c.reshape(
                c.counting(x.shape[first]), ops.with_axis((1,) * x.rank, first, x.shape[first])
            )
            x = c.add(ops.Gather((first, axis), False), x, places, places)
    kept = [axis for axis, label in enumerate(labels) if labels.index(label) == axis]
    return c.reshape(x, (x.shape[axis] for axis in kept)), [labels[axis] for axis in kept]


def _arranged(c: Context, operand: Labelled, order: Sequence[str]) -> Value:
    """Summed over the labels that `order` leaves out."""
    x, labels = operand
    x = reduced(c, "sum", x, tuple(axis for axis, label in enumerate(labels) if label not in order))
    kept = [label for label in labels if label in order]
    x = c.reshape(x, (x.shape[labels.index(label)] for label in kept))
    return c.permute(x, map(kept.index, order))


def _contracted(c: Context, left: Labelled, right: Labelled, later: set[str]) -> Labelled:
    sizes: dict[str, Size] = {}
    for x, labels in (left, right):
        sizes |= {k: n for k, n in zip(labels, x.shape, strict=True) if sizes.get(k, 1) == 1}
    shared = [label for label in left[1] if label in right[1]]
    batch, summed = [k for k in shared if k in later], [k for k in shared if k not in later]
    rows, columns = ([k for k in x[1] if k in later and k not in shared] for x in (left, right))

    def matrices(operand: Labelled, *groups: list[str]) -> Value:
        order = [*batch, *groups[0], *groups[1]]
        x = c.expand(_arranged(c, operand, order), (sizes[label] for label in order))
        return c.reshape(
            x, (*x.shape[: len(batch)], *(product(map(sizes.__getitem__, g)) for g in groups))
        )

    multiply = matmul if summed else lambda c, a, b: c.apply("mul", a, b)
    y = multiply(c, matrices(left, rows, summed), matrices(right, summed, columns))
    labels = [*batch, *rows, *columns]
    return c.reshape(y, (sizes[label] for label in labels)), labels
