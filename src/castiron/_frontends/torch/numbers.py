"""ATen operators that take a number from a tensor, or assert something of one."""

import operator
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import fx

from castiron._frontends.torch.frame import UNBOUNDED
from castiron._frontends.torch.scalars import Real
from castiron._frontends.torch.symbolic import Sizes, SymNumber
from castiron._ir.graph import Value
from castiron._ir.requirements import fits
from castiron._ir.sizes import Size, product
from castiron._reference.torch_private import traced_expr
from castiron._support.dtypes import FLOATS, DType

aten = torch.ops.aten

_FLAWS = {"cholesky": "is not positive-definite", "eigh": "holds NaN", "svd": "holds NaN"}


def _item(sizes: Sizes, node: fx.Node, x: Value) -> Real | Size:
    c = sizes.frame
    if x.dtype in FLOATS:
        return Real("float", (c.reshape(x, ()),))
    limits = (0, 1) if x.dtype == DType.bool else sizes.range_of(node.meta["val"])
    if (x, limits) not in c.made:
        c.made[x, limits] = c.bind(x, *limits, name=x.name)
    found: Size = c.made[x, limits]
    return found


def _assert_number(sizes: Sizes, node: fx.Node, holds: Size, message: str) -> None:
    condition = node.args[0]
    if isinstance(condition, fx.Node):
        if _says_nms_keeps_two(condition):
            return
        example = condition.meta.get("val")
        expr: Any = traced_expr(example) if isinstance(example, SymNumber) else None
        if expr is not None and expr.free_symbols:
            message = f"the model needs {sizes.spell(expr)}"
    sizes.frame.require(holds + 0, message)


def _says_nms_keeps_two(condition: fx.Node) -> bool:
    """torchvision tells the tracer so, though it may keep one box or none."""
    match condition:
        case fx.Node(target=operator.ge, args=(fx.Node(args=(fx.Node(target=maker), 0)), 2)):
            return str(maker) == "torchvision.nms.default"
    return False


def _assert_tensor(sizes: Sizes, _: fx.Node, x: Value, message: str = "") -> None:
    c = sizes.frame
    c.require(c.bind(c.cast(x, DType.bool), 0, 1), message or "an assertion of the model's failed")


def _assert_factorised(sizes: Sizes, _: fx.Node, info: Value, function: str, **__: Any) -> None:
    flaw = next((x for word, x in _FLAWS.items() if word in function), "is singular")
    sizes.frame.fail_if_any(sizes.frame.apply("ne", info, 0), f"{function}: the matrix {flaw}")


def _assert_range(
    sizes: Sizes, node: fx.Node, size: Size, min: int | None = None, max: int | None = None
) -> None:
    is_size = node.target is aten.sym_constrain_range_for_size.default
    if min is not None or is_size:
        sizes.frame.need(fits(min or 0, size))
    if max is not None and max < UNBOUNDED:
        sizes.frame.need(fits(size, max))


def _from_example(sizes: Sizes, node: fx.Node, *_: Any) -> Size:
    return sizes.size(node.meta["val"])


# Each takes the sizes, the node and its arguments.
NUMBER_OPERATORS: Mapping[Any, Callable[..., Any]] = {
    aten.sym_size.int: lambda _, __, x, dim: x.shape[dim],
    aten.sym_numel.default: lambda _, __, x: product(x.shape),
    aten.sym_stride.int: _from_example,
    aten.sym_storage_offset.default: _from_example,
    aten.item.default: _item,
    aten._local_scalar_dense.default: _item,
    aten._assert_scalar.default: _assert_number,
    aten._assert_async.default: _assert_tensor,
    aten._assert_async.msg: _assert_tensor,
    aten._linalg_check_errors.default: _assert_factorised,
    aten.sym_constrain_range.default: _assert_range,
    aten.sym_constrain_range_for_size.default: _assert_range,
}
