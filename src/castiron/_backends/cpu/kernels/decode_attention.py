"""Sets up decode_attention.h, and the loops that merge its chunks."""

import math

from castiron._backends.cpu.kernels.attention import operand_parameters, sinks_of, with_mask
from castiron._backends.cpu.kernels.common import CpuScheduler
from castiron._backends.cpu.kernels.constants import LIMITS
from castiron._backends.cpu.work import Kernel, Parameters
from castiron._ir.sizes import Shape, Size, ceil_div, lower, product, upper
from castiron._lower import loops
from castiron._lower.loops import Expr, apply
from castiron._lower.memory import View, temporary
from castiron._lower.requests import Epilogue, FusedAttention
from castiron._support.dtypes import DType


def suits(s: CpuScheduler, request: FusedAttention) -> bool:
    op, (q, k, v) = request.op, map(s.view, request.operands[:3])
    sees_all = not op.causal or lower(op.past + 1 - k.shape[-2]) >= 0
    by_vectors = all(
        x.strides[-1] == 1 and isinstance(x.shape[-1], int) and x.shape[-1] % s.target.lanes == 0
        for x in (q, k, v)
    )
    return q.shape[-2] == 1 and sees_all and by_vectors and k.dtype == v.dtype


def launch(s: CpuScheduler, request: FusedAttention, epilogue: Epilogue) -> View:
    op, (*batch, _, outputs) = request.op, epilogue.destination.shape
    views, lanes = [s.view(operand) for operand in request.operands], s.target.lanes
    keys = views[1].shape[-2]
    heads, sharing = list(batch), 1
    if batch and isinstance(batch[-1], int) and views[1].shape[-3] == views[2].shape[-3] == 1:
        heads[-1], sharing = 1, batch[-1]
        views = [_heads_as_rows(views[0]), *views[1:3], *map(_heads_as_rows, views[3:])]
    blocks = -(-sharing // LIMITS["MOST_SHARING"])
    rows, vectors = -(-sharing // blocks), upper(outputs) // lanes
    most_vectors = min((s.target.registers - 1) // rows - 1, LIMITS["MOST_VECTORS"])
    chunks = ceil_div(keys, LIMITS["CHUNK"])
    parameters: Parameters = {
        "all": {
            **operand_parameters(op, views, heads),
            "rows": rows,
            "vectors": max(n for n in range(1, most_vectors + 1) if vectors % n == 0),
            "queries": sharing,
        },
        "halves": views[1].dtype == DType.float16,
        "chunks": upper(chunks),
    }
    partial = temporary(DType.float32, (*batch, upper(chunks), outputs + lanes))
    operands = (*with_mask(s, views), partial.memory)
    tasks = product(heads) * chunks * blocks
    s.add_step(Kernel("decode_attention", parameters, operands, None, tasks), "decode attention")

    def merged(index: Shape) -> list[Expr]:
        def part(chunk: Size, column: Size) -> Expr:
            return loops.load(partial, (*index[:-2], chunk, column))

        top = loops.reduce("maximum", chunks, lambda chunk: part(chunk, outputs))
        sinks = [loops.load(sinks_of(s, op, batch), index[:-2])] if op.sinks else []
        top = apply("maximum", top, *sinks) if sinks else top
        top = apply("where", apply("eq", top, -math.inf), 0, top)

        def total(column: Size) -> Expr:
            return loops.reduce(
                "add", chunks, lambda c: part(c, column) * apply("exp", part(c, outputs) - top)
            )

        weights = sum((apply("exp", x - top) for x in sinks), total(outputs + 1))
        if op.zero_masked_rows:
            weights = apply("where", apply("eq", weights, 0), 1, weights)
        return [epilogue.value(index, total(index[-1]) / weights)]

    s.fill([epilogue.destination], merged, "merge_attention")
    return epilogue.destination


def _heads_as_rows(view: View) -> View:
    last = len(view.shape) - 1
    return view.permute((*range(last - 2), last - 1, last - 2, last))
