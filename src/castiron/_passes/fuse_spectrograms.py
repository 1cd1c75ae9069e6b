"""Moves the window before a real FFT, and the magnitude or power after any FFT, into its kernel."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from castiron._ir import ops
from castiron._ir.fft import FFT
from castiron._ir.graph import Graph, Node, Op, Value
from castiron._ir.rewrite import Rewriter, rewrite


def fuse_spectrograms(graph: Graph) -> Graph:
    if not any(isinstance(node.op, FFT) for node in graph.nodes):
        return graph
    for rule in (_fuse_window, _fuse_spectrum, _fuse_square):
        graph = rewrite(graph, rule)
    return graph


def _fuse_window(b: Rewriter, node: Node) -> Value | None:
    op, source = node.op, node.inputs and b.private_source(node.inputs[0])
    if not (isinstance(op, FFT) and op.kind == "r2c" and len(node.inputs) == 1):
        return None
    if not source or source.op != ops.Pointwise("mul"):
        return None
    upright = ops.with_axis((1,) * source.output.rank, op.axis, op.length)
    for signal, window in (source.inputs, source.inputs[::-1]):
        is_window = ops.broadcast(window.shape, (1,) * signal.rank) == upright
        if is_window and signal.shape == source.output.shape:
            return b.add(op, signal, b.reshape(window, (op.length,)))
    return None


def _fuse_spectrum(b: Rewriter, node: Node) -> Value | None:
    """Of `abs(z)`, `z.real ** 2 + z.imag ** 2` and `(view_as_real(z) ** 2).sum(-1)`."""
    if node.op == ops.Pointwise("hypot"):
        return _from_parts(b, "magnitude", node.inputs, 1)
    if node.op == ops.Pointwise("add"):
        real, imag = (_squared(b, x) for x in node.inputs)
        return _from_parts(b, "power", (real, imag), 2) if real and imag else None
    if not (node.inputs and node.op == ops.Reduce("sum", (node.inputs[0].rank - 1,))):
        return None
    pairs = _squared(b, node.inputs[0])
    source = pairs and b.producers.get(pairs)
    if source and source.op == ops.Concat(node.output.rank - 1) and len(source.inputs) == 2:
        is_pairs = all(x.shape == node.output.shape for x in source.inputs)
        return _from_parts(b, "power", source.inputs, 1) if is_pairs else None
    if pairs and source and isinstance(source.op, FFT) and source.op.gives_pairs:
        return b.reshape(_giving(b, "power", source), node.output.shape)
    return None


def _squared(b: Rewriter, value: Value) -> Value | None:
    """What it is the square of, if nothing else reads either."""
    node = b.private_source(value)
    if node and node.op == ops.Pointwise("mul") and node.inputs[0] is node.inputs[1]:
        return node.inputs[0] if b.uses.get(node.inputs[0]) == 2 else None
    return None


def _views_behind(b: Rewriter, value: Value) -> tuple[list[Op], Value]:
    """The views that lead to `value`, each but the last with one reader, and what they start at."""
    views: list[Op] = []
    node = b.producers.get(value)
    while node and node.op.is_view:
        views.insert(0, node.op)
        value = node.inputs[0]
        node = b.private_source(value)
    return views, value


def _from_parts(b: Rewriter, spectrum: Any, parts: Sequence[Value], uses: int) -> Value | None:
    """If they are the same views of an FFT's two parts, and have no more `uses` than that."""
    real, imag = parts
    (ours, pairs), (theirs, other) = _views_behind(b, real), _views_behind(b, imag)
    source = b.producers.get(pairs)
    if not (source and isinstance(source.op, FFT) and source.op.gives_pairs and pairs is other):
        return None
    cuts = {ops.Slice(pairs.rank - 1, part, 1) for part in (0, 1)}
    is_private = b.uses[pairs] == 2 and b.uses[real] == b.uses[imag] == uses
    if not is_private or {*ours[:1], *theirs[:1]} != cuts or ours[1:] != theirs[1:]:
        return None
    result, views = _giving(b, spectrum, source), ours[1:]
    if views and isinstance(views[0], ops.Reshape):  # which drops the axis of the parts
        return _replay(b, views[1:], b.reshape(result, views[0].shape))
    return _replay(b, views, b.reshape(result, (*result.shape, 1)))


def _giving(b: Rewriter, spectrum: Any, fft: Node) -> Value:
    assert isinstance(fft.op, FFT)
    return b.add(replace(fft.op, spectrum=spectrum), *fft.inputs)


def _replay(b: Rewriter, views: list[Op], value: Value) -> Value:
    for view in views:
        value = b.add(view, value)
    return value


def _fuse_square(b: Rewriter, node: Node) -> Value | None:
    x = node.inputs[0] if node.op == ops.Pointwise("mul") else None
    if x is None or x is not node.inputs[1] or b.uses.get(x) != 2:
        return None
    views, whole = _views_behind(b, x)
    source = b.private_source(whole) if views else b.producers.get(whole)
    if not (source and isinstance(source.op, FFT) and source.op.spectrum == "magnitude"):
        return None
    return _replay(b, views, _giving(b, "power", source))
