"""Every Core ATen operator has a way in, and every Graph operator a reference."""

import torch
import torch.nn.functional as F
from checking import assert_same
from stages import captured

from castiron._frontends.torch.converters.registry import CONVERTERS
from castiron._frontends.torch.functional import decompositions
from castiron._frontends.torch.numbers import NUMBER_OPERATORS
from castiron._reference.interpreter import interpret

aten = torch.ops.aten


def test_core_inference_operators_convert_or_decompose():
    names = (n[6:] for n in torch._C._dispatch_get_all_op_names() if n.startswith("aten::"))
    parts = (name.partition(".") for name in names)
    operators = (getattr(getattr(aten, name), kind or "default") for name, _, kind in parts)
    handled = {*CONVERTERS, *NUMBER_OPERATORS, *decompositions()}
    missing = {
        op._opname
        for op in operators
        if torch.Tag.core in op.tags and op not in handled
        if "backward" not in op._opname and not op._schema.is_mutable
        if any("Tensor" in str(result.type) for result in op._schema.returns)
    }
    assert missing == {"rand", "randn", "randperm"}


def test_references_agree_with_pytorch():
    def model(x, places):
        return (
            x.scatter_reduce(2, places, x, "amax"),
            x.index_add(1, places[0, 0, :2], x[:, :2]),
            x.index_put((places[0, 0, :1] - 2,), x[:1] + 1),
            *x.cummin(1),
            x.logcumsumexp(2),
            *x.topk(3),
            *F.max_pool2d(x, 2, ceil_mode=True, return_indices=True),
            *F.adaptive_max_pool2d(x, 3, return_indices=True),
            x.diagonal(1, 1, 2),
            x.view(torch.int32),
            torch.special.erfcx(x),
        )

    args = torch.randn(3, 5, 7), torch.randint(0, 2, (2, 4, 6))
    graph = captured(model, *args).graph
    tensors = interpret(graph, args)
    assert_same(tuple(tensors[value] for value in graph.outputs), model(*args))
