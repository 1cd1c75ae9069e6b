"""Makes TorchScript's arithmetic on sizes plain Python, which torch.export can follow.

A script computes them with list and number operators that the tracer does not take. A trace
computes them in tensors, whose values the tracer cannot see.
"""

import math
import operator
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import fx

from castiron._reference.torch_private import schema_of

aten = torch.ops.aten


def _slice(items: Any, start: Any = None, end: Any = None, step: int = 1) -> Any:
    return items[start:end:step]


def _divide(left: Any, right: Any, rounding_mode: str | None = None) -> Any:
    if rounding_mode == "floor":
        return left // right
    return math.trunc(left / right) if rounding_mode else left / right


def _cast(number: Any, dtype: torch.dtype) -> Any:
    return torch.sym_float(number) if dtype.is_floating_point else torch.sym_int(number)


def _add(left: Any, right: Any, alpha: Any = 1) -> Any:
    return left + (right if alpha == 1 else alpha * right)


def _subtract(left: Any, right: Any, alpha: Any = 1) -> Any:
    return left - alpha * right


def _subtract_from(right: Any, left: Any, alpha: Any = 1) -> Any:
    return left - alpha * right


def _branch(test: Any, if_true: Any, if_false: Any, operands: Any) -> Any:
    if isinstance(test, torch.Tensor):
        return torch.cond(test, if_true, if_false, operands)
    return (if_true if test else if_false)(*operands)


# By ATen's names, which are the same for numbers and for tensors.
_ON_NUMBERS: Mapping[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in "mul neg pow eq ne lt le gt ge".split()},
    "add": _add,
    "sub": _subtract,
    "rsub": _subtract_from,
    "div": _divide,
    "floordiv": operator.floordiv,
    "floor_divide": operator.floordiv,
    "remainder": operator.mod,
    "ceil": math.ceil,
    "floor": math.floor,
    "Float": torch.sym_float,
    "slice": _slice,
    "len": len,
}


def compute_sizes_in_python(module: fx.GraphModule) -> None:
    for part in module.modules():
        if isinstance(part, fx.GraphModule):
            _retarget(part.graph)
            _shadow_tensors(part)
            part.recompile()


def _name(node: fx.Node) -> str:
    return str(node.target).split(".")[1] if str(node.target).startswith("aten.") else ""


def _takes_tensors(schema: Any) -> bool:
    return any(isinstance(argument.type, torch.TensorType) for argument in schema.arguments)


def _retarget(graph: fx.Graph) -> None:
    for node in graph.nodes:
        schema = schema_of(node.target)
        if node.target is torch.cond:
            node.target = _branch
        elif _name(node) == "__interpolate":
            node.target = F.interpolate
        elif schema and _name(node) in _ON_NUMBERS and not _takes_tensors(schema):
            node.target = _ON_NUMBERS[_name(node)]


def _shadow_tensors(module: fx.GraphModule) -> None:
    """Beside each tensor that only holds a size, compute the number. Use that where one is read."""
    graph, numbers = module.graph, dict[fx.Node, Any]()
    for node in list(graph.nodes):
        if node.op == "get_attr" and str(node.target).startswith("lifted_tensor"):
            if (constant := operator.attrgetter(str(node.target))(module)).ndim == 0:
                numbers[node] = constant.item()
        elif _name(node) == "scalar_tensor":
            numbers[node] = node.args[0]
        elif node.all_input_nodes and all(x in numbers for x in node.all_input_nodes):
            args, kwargs = fx.map_arg((node.args, node.kwargs), numbers.__getitem__)
            with graph.inserting_before(node):
                if _name(node) == "_local_scalar_dense":
                    node.replace_all_uses_with(graph.call_function(operator.pos, args))
                    graph.erase_node(node)
                elif _name(node) in ("detach", "clone"):
                    numbers[node] = args[0]
                elif _name(node) == "_to_copy" and set(kwargs) == {"dtype"}:
                    numbers[node] = graph.call_function(_cast, args, kwargs)
                elif _name(node) in _ON_NUMBERS:
                    numbers[node] = graph.call_function(_ON_NUMBERS[_name(node)], args, kwargs)
