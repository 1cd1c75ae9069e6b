"""Operators whose sizes, or whose work, depend on data."""

from castiron._interop.onnx.moves import counting
from castiron._interop.onnx.writer import ABSENT, Writer, integers, translates
from castiron._ir import dynamic
from castiron._ir.graph import Graph, TensorType, Value
from castiron._ir.sizes import Symbol, upper
from castiron._support.dtypes import DType

# ONNX cannot refuse a call.
translates(dynamic.Check)(lambda w, op: Value(w.result))
translates(dynamic.CheckFinite)(lambda w, op, x: Value(w.result))


@translates(dynamic.Bind)
def _bind(w: Writer, op: dynamic.Bind, number: Value) -> Value:
    w.known_sizes[op.symbol] = w.reshape(number, (1,))
    return number


@translates(dynamic.Nonzero)
def _nonzero(w: Writer, op: dynamic.Nonzero, flags: Value) -> Value:
    places = w.onnx("NonZero", flags, like=TensorType(DType.int64, (1, op.count)))
    return w.onnx("Squeeze", places, integers(0))


@translates(dynamic.NMS)
def _nms(w: Writer, op: dynamic.NMS, boxes: Value, groups: Value, threshold: Value) -> Value:
    """Each group is one of ONNX's classes, in which only its own boxes score above zero."""
    count, kinds = boxes.shape[0], Symbol("groups", 0, upper(boxes.shape[0]))
    classes = w.onnx("Unique", groups, like=TensorType(DType.int64, (kinds,)))
    members = w.apply("eq", w.reshape(classes, (1, kinds, 1)), groups)
    scores = w.cast(w.apply("sub", count, counting(w, count)), DType.float32)
    chosen = w.onnx(
        "NonMaxSuppression",
        w.with_rank(w.cast(boxes, DType.float32), 3),
        w.apply("where", members, scores, 0),
        w.size(count),
        w.reshape(w.cast(threshold, DType.float32), (1,)),
        w.reshape(w.scalar(0.5, DType.float32), (1,)),
        like=TensorType(DType.int64, (op.count, 3)),
    )
    return w.onnx("Unique", w.slice(chosen, 1, 2, 1))  # it flattens and sorts


@translates(dynamic.Branch)
def _branch(w: Writer, op: dynamic.Branch, test: Value, *inputs: Value) -> tuple[Value, ...]:
    def nested(graph: Graph) -> Graph:
        inner = Writer(w)
        return inner.finish((), inner.inline(graph, inputs))

    branches = {"then_branch": nested(op.if_true), "else_branch": nested(op.if_false)}
    return w.onnx_many("If", [test], w.results, **branches)


@translates(dynamic.While)
def _while(w: Writer, op: dynamic.While, *inputs: Value) -> tuple[Value, ...]:
    carried, fixed = inputs[: len(w.results)], inputs[len(w.results) :]

    def goes_on(writer: Writer, values: tuple[Value, ...]) -> Value:
        return writer.reshape(writer.inline(op.condition, values + fixed)[0], ())

    inner, before = Writer(w), tuple(Value(x.type) for x in carried)
    after = inner.inline(op.body, before + fixed)
    turn_and_test = (Value(TensorType(dtype, ())) for dtype in (DType.int64, DType.bool))
    body = inner.finish((*turn_and_test, *before), (goes_on(inner, after), *after))
    return w.onnx_many("Loop", [ABSENT, goes_on(w, carried), *carried], w.results, body=body)


@translates(dynamic.For)
def _for(w: Writer, op: dynamic.For, *inputs: Value) -> tuple[Value, ...]:
    carried, sequences, fixed = op.split(inputs)
    inner, own = Writer(w), [Value(x.type) for x in op.body.inputs[: op.carried + op.sequences]]
    body = inner.finish(own, inner.inline(op.body, (*own, *fixed)))
    operands = (*carried, *sequences)
    return w.onnx_many("Scan", operands, w.results, body=body, num_scan_inputs=op.sequences)
