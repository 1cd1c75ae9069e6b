"""Follows the elements of small tensors that are computed from shapes.

ONNX says a dynamic reshape with Shape, Gather and Concat nodes. Here each element of their results
is a Size, or a `Real` for a float, so that none of those nodes needs to run.
"""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from castiron._frontends.torch.frame import Frame
from castiron._frontends.torch.scalars import Real, calculate
from castiron._ir import ops
from castiron._ir.conditions import always, at_most, choose, less
from castiron._ir.graph import Node, Value
from castiron._ir.sizes import Size, Symbolic, bounds, product, upper
from castiron._ir.symbols import is_static
from castiron._reference.operators import evaluate
from castiron._reference.tensors import Unsupported, to_tensor
from castiron._support.dtypes import FLOATS, HALVES, DType

_MOST_ELEMENTS = 64
_RENAMED = {
    "clamp_min": "maximum",
    "clamp_max": "minimum",
    "bitwise_and": "and",
    "bitwise_or": "or",
}
_REDUCED_BY = {"sum": "add", "prod": "mul", "amax": "maximum", "amin": "minimum"}


def is_small(x: Value) -> bool:
    is_fixed = all(isinstance(size, int) for size in x.shape)
    return is_fixed and upper(product(x.shape)) <= _MOST_ELEMENTS and x.dtype not in HALVES


def as_elements(items: Sequence[Any], shape: Any) -> np.ndarray:
    return np.fromiter(items, object, len(items)).reshape(shape)


def decided(condition: Size) -> Size:
    """0 or 1, if the condition is the same at every size."""
    if isinstance(condition, int):
        return condition
    return 1 if always(condition) else 0 if always(1 - condition) else condition


def _moved_inputs(node: Node) -> Sequence[Value]:
    """Those whose elements make up the result, if the node only moves them to known places."""
    op = node.op
    if isinstance(op, ops.ViewOp | ops.Concat | ops.SliceScatter):
        return node.inputs if is_static(op) else ()
    if isinstance(op, ops.Gather) or (isinstance(op, ops.Scatter) and not op.combine):
        count = len(node.inputs) - len(op.axes)
        return node.inputs[:count] if all(x.data is not None for x in node.inputs[count:]) else ()
    return ()


def result_elements(c: Frame, node: Node, operands: Sequence[np.ndarray]) -> np.ndarray | None:
    """None if they cannot be told without running the node."""
    op, result = node.op, node.output
    try:
        if isinstance(op, ops.Arange) and isinstance(op.length, int):
            return as_elements([op.start + i * op.step for i in range(op.length)], op.length)
        if moved := _moved_inputs(node):
            return _moved(node, operands[: len(moved)])
        if isinstance(op, ops.Cast):
            function = functools.partial(_cast, c, result.dtype)
        elif isinstance(op, ops.Pointwise):
            function = functools.partial(_apply, c, op.function, node.inputs[-1].dtype)
        elif isinstance(op, ops.Reduce) and op.kind in _REDUCED_BY and operands[0].size > 0:
            function = functools.partial(_apply, c, _REDUCED_BY[op.kind], result.dtype)
            combine = np.frompyfunc(function, 2, 1, identity=None)
            return np.asarray(combine.reduce(operands[0], op.axes, keepdims=True), object)
        else:
            return None
        columns = (array.flat for array in np.broadcast_arrays(*operands))
        return as_elements(list(map(function, *columns)), result.shape)
    except (Unsupported, ArithmeticError, ValueError, IndexError):
        return None


def _moved(node: Node, operands: Sequence[np.ndarray]) -> np.ndarray:
    """The operator's reference moves each element's number."""
    table = np.concatenate([array.ravel() for array in operands])
    numbers = torch.arange(len(table)).split([array.size for array in operands])
    inputs = [part.reshape(array.shape) for part, array in zip(numbers, operands, strict=True)]
    inputs += (to_tensor(x.data, x.dtype) for x in node.inputs[len(inputs) :] if x.data is not None)
    (places,) = evaluate(node.op, inputs)
    return as_elements(list(table[places.flatten().numpy()]), places.shape)


def _cast(c: Frame, dtype: DType, x: Any) -> Any:
    if dtype == DType.bool:
        return _apply(c, "ne", dtype, x, 0)
    if dtype not in FLOATS:
        x = calculate(c, "trunc", x)
    return _rounded(c, dtype, x)


def _apply(c: Frame, function: str, dtype: DType, *operands: Any) -> Any:
    if function in ("trunc_divide", "fmod") and dtype not in FLOATS:
        left, right = operands
        if not always(at_most(0, right)):
            raise Unsupported
        quotient = calculate(c, "floor_divide", left, right)
        if not always(at_most(0, left)):
            quotient = choose(less(left, 0), -(-left // right), quotient)
        return quotient if function == "trunc_divide" else left - right * quotient
    if function == "reciprocal":
        function, operands = "div", (1, *operands)
    if function in ops.PREDICATES or (function == "bitwise_xor" and dtype == DType.bool):
        return decided(calculate(c, function.replace("bitwise_xor", "ne"), *operands))
    return _rounded(c, dtype, calculate(c, _RENAMED.get(function, function), *operands))


def _rounded(c: Frame, dtype: DType, x: Any) -> Any:
    """As a tensor of this dtype would hold it."""
    if dtype == DType.float32 and isinstance(x, Real | float):
        return calculate(c, "float32", x)
    if isinstance(x, int | Symbolic) and dtype not in (DType.bool, DType.float64):
        low, high = bounds(x)
        exact = 2**24 if dtype == DType.float32 else np.iinfo(dtype.numpy).max
        if max(high, -low - 1) > exact or (dtype == DType.uint8 and low < 0):
            if dtype == DType.float32:
                return calculate(c, "float32", x)
            raise OverflowError
    return x
