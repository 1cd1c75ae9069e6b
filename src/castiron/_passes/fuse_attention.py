"""Finds attention that a model spells as matmul, softmax and matmul. Rounding changes slightly."""

import math

import numpy as np

from castiron._ir import ops
from castiron._ir.attention import Attention, can_fuse
from castiron._ir.graph import Node, Value
from castiron._ir.rewrite import Rewriter, rewrite_pass
from castiron._ir.sizes import Shape


@rewrite_pass
def fuse_attention(b: Rewriter, node: Node) -> Value | None:
    if not isinstance(node.op, ops.Matmul):
        return None
    left, right = node.inputs
    if fused := _attend(b, left, right):
        return fused
    # v @ weights' is the transpose of weights @ v'.
    turn, rank = b.private_source(right), right.rank
    if turn and turn.op == ops.Permute((*range(rank - 2), rank - 1, rank - 2)):
        fused = _attend(b, turn.inputs[0], _transposed(b, left))
    return fused and _transposed(b, fused)


def _attend(b: Rewriter, weights: Value, v: Value) -> Value | None:
    if found_sinks := _with_sinks(b, weights):
        return _fused(b, *found_sinks, v, weights.shape, zero_masked_rows=False)
    guarded = _before_nan_guard(b, weights)
    softmax = (
        b.producers.get(guarded) if guarded else b.private_source(_before_regrouping(b, weights))
    )
    if not softmax or softmax.op != ops.Softmax(softmax.output.rank - 1):
        return None
    return _fused(b, softmax.inputs[0], (), v, weights.shape, bool(guarded))


def _fused(
    b: Rewriter,
    scores: Value,
    sinks: tuple[float, ...],
    v: Value,
    shape: Shape,
    zero_masked_rows: bool,
) -> Value | None:
    found = _scores(b, scores)
    if not found:
        return None
    product, scale, masks = found
    (q, q_scale), (k, k_scale) = (_unscaled(b, operand) for operand in product.inputs)
    scale *= q_scale * k_scale
    if not can_fuse(q, k, v, *masks) or not 1e-20 < abs(scale) < 1e20:
        return None
    operands = [q, _transposed(b, k), b.reshape(v, q.shape[:-2] + v.shape[-2:])]
    if masks:
        operands.append(b.combine("add", masks))
    y = b.add(Attention(scale, False, zero_masked_rows, sinks=sinks), *operands)
    return b.reshape(y, shape[:-2] + y.shape[-2:])


def _with_sinks(b: Rewriter, weights: Value) -> tuple[Value, tuple[float, ...]] | None:
    """Reads softmax(cat(scores, sinks))[..., :-1], for one text and a constant sink a head."""
    cut, last = b.private_source(weights), weights.rank - 1
    if not cut or cut.op != ops.Slice(last, 0, weights.shape[-1]) or weights.shape[0] != 1:
        return None
    softmax = b.private_source(cut.inputs[0])
    if not softmax or softmax.op != ops.Softmax(last):
        return None
    joined = b.source(_before_centring(b, softmax.inputs[0]), ops.Concat)
    if not joined or joined.op != ops.Concat(last) or joined.inputs[0].shape != weights.shape:
        return None
    scores, sinks = joined.inputs[0], joined.inputs[-1]
    sinks = repeat.inputs[0] if (repeat := b.source(sinks, ops.Expand)) else sinks
    if sinks.data is None or joined.output.shape[-1] != weights.shape[-1] + 1:
        return None
    is_by_head = sinks.shape[:-2] == weights.shape[:-2] and np.all(
        sinks.data == sinks.data[..., :1, :]
    )
    if not (is_by_head and np.isfinite(sinks.data).all()):
        return None
    return scores, tuple(sinks.data[..., 0, 0].ravel().tolist())


def _before_centring(b: Rewriter, x: Value) -> Value:
    """To a softmax, it is all one whether each row's maximum was subtracted."""
    if (node := b.producers.get(x)) and node.op == ops.Pointwise("sub"):
        top = b.producers.get(node.inputs[1])
        if top and top.op == ops.Reduce("amax", (x.rank - 1,)) and top.inputs == node.inputs[:1]:
            return node.inputs[0]
    return x


def _before_nan_guard(b: Rewriter, weights: Value) -> Value | None:
    """`where(isnan(x), 0, x)` is how exporters give zeros for a query that sees no key."""
    choice = b.private_source(weights)
    if not choice or choice.op != ops.Pointwise("where"):
        return None
    test, zero, x = b.private_source(choice.inputs[0]), *choice.inputs[1:]
    is_guard = test and test.op == ops.Pointwise("ne") and test.inputs == (x, x)
    return x if is_guard and zero.number == 0 and b.uses.get(x) == 3 else None


def _scores(b: Rewriter, scores: Value, room: int = 2) -> tuple[Node, float, list[Value]] | None:
    """Read `scores` as product * scale + up to `room` masks, which get the product's rank."""
    unscaled, scale = _unscaled(b, _before_regrouping(b, scores))
    node = b.private_source(_before_regrouping(b, unscaled))
    if node and isinstance(node.op, ops.Matmul):
        return node, scale, []
    if node and node.op == ops.Pointwise("add") and scale == 1 and room:
        for term, mask in (node.inputs, node.inputs[::-1]):
            if term.shape == node.output.shape and (found := _scores(b, term, room - 1)):
                shape = found[0].output.shape
                if term.shape != shape:
                    mask = b.with_rank(mask, max(mask.rank, 2))
                    mask = b.expand(mask, term.shape[:-2] + mask.shape[-2:])
                    mask = b.reshape(mask, shape[:-2] + mask.shape[-2:])
                return found[0], found[1], [*found[2], b.with_rank(mask, len(shape))]
    return None


def _before_regrouping(b: Rewriter, x: Value) -> Value:
    """Look through reshapes that only group the batch axes differently."""
    earliest = x
    while (node := b.private_source(x)) and node.op.keeps_order(*node.types):
        x = node.inputs[0]
        earliest = x if x.shape[-2:] == earliest.shape[-2:] else earliest
    return earliest


def _unscaled(b: Rewriter, x: Value) -> tuple[Value, float]:
    node = b.private_source(x)
    if node and node.op in (ops.Pointwise("mul"), ops.Pointwise("div")):
        value, factor = node.inputs
        if (number := factor.number) and math.isfinite(number) and value.shape == x.shape:
            return value, number if node.op.name == "mul" else 1 / number
    return x, 1.0


def _transposed(b: Rewriter, x: Value) -> Value:
    return b.transpose(x, x.rank - 2, x.rank - 1)
