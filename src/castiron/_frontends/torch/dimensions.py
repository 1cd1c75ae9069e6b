"""The inputs' dynamic dimensions: their names, their bounds, and examples that keep them."""

from collections.abc import Mapping, Sequence
from typing import Any

import sympy
import torch
from torch import nn
from torch.export import Dim, ExportedProgram

from castiron._frontends.torch.frame import UNBOUNDED
from castiron._frontends.torch.symbolic import limits
from castiron._ir.sizes import Symbol
from castiron._reference.tensors import tiled
from castiron._reference.torch_private import (
    IntWrapper,
    ValueRanges,
    map_with_shapes,
    named_arguments,
    pytree,
    shape_env_of,
    traced_expr,
)
from castiron._support.errors import CompileError

# What `dynamic_shapes` says, by an argument's place in flattened order and an axis.
Axis = tuple[int, int]  # an argument's place in flattened order, and one of its axes
Declared = Mapping[Axis, Any]


def declared_dims(module: nn.Module, example: Any, shapes: Any) -> Declared:
    """Those that have a bound."""
    leaves, (specs, _) = pytree.tree_leaves(example), declared_specs(module, example, shapes)
    return {
        (place, axis): dim
        for place, spec in specs.items()
        for axis, dim in dynamic_axes(leaves[place], spec)
        if dim.max is not None
    }


def declared_specs(
    module: nn.Module, example: Any, shapes: Any
) -> tuple[dict[int, Any], dict[int, str]]:
    """What `shapes` says of each tensor and integer, and its name, by its place."""
    leaves, nesting = pytree.tree_flatten(example)
    # Each needs an identity of its own.
    leaves = [IntWrapper(x) if type(x) is int else x for x in leaves]
    leaves = [x.detach() if isinstance(x, torch.Tensor) else x for x in leaves]
    places = {id(leaf): place for place, leaf in enumerate(leaves)}
    specs, names = dict[int, Any](), dict[int, str]()

    def note(_: Any, leaf: Any, spec: Any) -> None:
        """The path that it is given starts afresh in a dataclass."""
        if isinstance(leaf, torch.Tensor | IntWrapper):
            specs[places[id(leaf)]] = spec

    if shapes:
        args, kwargs = pytree.tree_unflatten(leaves, nesting)
        try:
            named, shapes = named_arguments(module, args, kwargs, shapes)
        except KeyError as missing:
            raise ValueError(f"dynamic_shapes has no entry for the argument {missing}") from None
        arguments = named if isinstance(shapes, dict) else type(shapes)(named.values())
        map_with_shapes(note, arguments, shapes, tree_name="inputs")
        for path, leaf in pytree.tree_leaves_with_path(named):
            if (place := places.get(id(leaf), -1)) in specs:
                keys = (getattr(key, "key", getattr(key, "idx", key)) for key in path)
                names[place] = ".".join(str(key).lstrip(".") for key in keys)
    return specs, names


def dynamic_axes(leaf: Any, spec: Any) -> list[tuple[int, Any]]:
    if not (isinstance(leaf, torch.Tensor) and isinstance(spec, dict | list | tuple)):
        return []
    dims = spec.items() if isinstance(spec, dict) else enumerate(spec)
    return [(axis, dim) for axis, dim in dims if axis in range(leaf.ndim) and is_dynamic(dim)]


def is_dynamic(dim: Any) -> bool:
    return hasattr(dim, "max") and getattr(dim, "type", None) != Dim.STATIC.type


def named_bounds(name: str, size: Any) -> tuple[int, int]:
    """The least and the greatest size of a dimension that the user gives by name."""
    match size:
        case int():
            return size, size
        case range() if size:  # before any other sequence
            return min(size[0], size[-1]), max(size[0], size[-1])
        case (int(), int()):
            return size[0], size[1]
        case object(min=(int() | None) as lowest, max=int(highest)):  # a Dim that has a bound
            return lowest or 0, highest
    raise CompileError(
        f"The {name} needs a size, or its two bounds, as (1, 64) or Dim('{name}', max=64): "
        "memory is planned for the largest."
    )


def traceable(example: Any, declared: Declared) -> Any:
    """PyTorch fixes a size that is 0 or 1 in the example, so trace with 2 in its place."""
    leaves, nesting = pytree.tree_flatten(example)
    for (place, axis), dim in declared.items():
        root: Any = getattr(dim, "root", dim)
        shape = list(leaves[place].shape)
        enough = 2 if root is dim else int(dim.fn(2))
        if (root.min or 0) < 2 <= root.max and (dim.min or 0) <= shape[axis] < enough:
            shape[axis] = enough
            leaves[place] = tiled(leaves[place], shape)
    return pytree.tree_unflatten(leaves, nesting)


def repair_loaded_sizes(program: ExportedProgram) -> None:
    """Make the symbols of a program from a file as the tracer had them, so that it can run again.

    Loading takes `32 * k` for a symbol, which decomposition trips over. It also drops the
    assumption that no size is 0 or 1, and then a batch of 1 would come to break a guard.
    """
    if (environment := shape_env_of(program.graph_module)) is None:
        return
    ranges, hints = environment.var_to_range, environment.backed_var_to_val
    for expr in [expr for expr in ranges if not expr.is_Symbol]:
        del ranges[expr]
    for expr in [expr for expr in hints if not expr.is_Symbol]:
        hint = hints.pop(expr)
        if len(expr.free_symbols) == 1 and expr in program.range_constraints:
            (root,) = expr.free_symbols
            hints.setdefault(root, (hint - expr.subs(root, 0)) // sympy.diff(expr, root))
    arguments = (node.meta.get("val") for node in program.graph.find_nodes(op="placeholder"))
    numbers = {x.node.expr for x in arguments if isinstance(x, torch.SymInt)}  # these are no sizes
    for root, hint in hints.items():
        if (
            hint >= 2
            and root not in numbers
            and root.is_integer
            and root in ranges
            and ranges[root].lower < 2 < ranges[root].upper
        ):
            ranges[root] = ValueRanges(2, ranges[root].upper)


def refuse_fixed_dims(
    name: str, place: int, exported: Any, final: Any, ranges: Mapping[Any, Any], declared: Declared
) -> None:
    """With Dim.AUTO, or in a decomposition, PyTorch fixes a dynamic size and says nothing."""
    for axis, (before, after) in enumerate(zip(exported.shape, final.shape, strict=True)):
        dim = declared.get((place, axis))
        is_wanted = dim is not None and (dim.min or 0) < dim.max
        was_dynamic = not isinstance(before, int) and traced_expr(before) in ranges
        if (is_wanted or was_dynamic) and (isinstance(after, int) or after.node.expr.is_number):
            raise CompileError(
                f"Dimension {axis} of input '{name}' is to be dynamic, but PyTorch traced the "
                f"model for {after} alone. If the model keeps tensors from an earlier call, build "
                "it afresh and export it before it is run; otherwise make the size static."
            )


def input_symbols(
    examples: Mapping[int, tuple[str, torch.Tensor]],
    all_ranges: Sequence[Mapping[Any, Any]],
    declared: Declared,
) -> dict[sympy.Symbol, Symbol]:
    """`examples` are each tensor's name and fake, by its place among the flattened arguments."""
    uses: dict[sympy.Symbol, list[tuple[Any, str, int, Any]]] = {}
    for place, (name, example) in examples.items():
        for axis, size in enumerate(example.shape):
            expr = sympy.Integer(size) if isinstance(size, int) else size.node.expr
            if len(expr.free_symbols) == 1:
                (root,) = expr.free_symbols
                if sympy.diff(expr, root).is_Integer:
                    uses.setdefault(root, []).append(
                        (expr, name, axis, declared.get((place, axis)))
                    )
    return {root: _symbol(root, found, all_ranges) for root, found in uses.items()}


def _symbol(
    root: sympy.Symbol, uses: Sequence[tuple[Any, str, int, Any]], all_ranges: Sequence[Any]
) -> Symbol:
    lowest, highest, names = 0, UNBOUNDED, []
    for expr, _, _, dim in uses:
        step, offset = int(sympy.diff(expr, root)), int(expr.subs(root, 0))
        for low, high in (limits(ranges[expr]) for ranges in all_ranges[:1] if expr in ranges):
            # The tracer's own assumption, that a size is at least 2, is not the user's bound.
            if low == 2 and dim is not None and not isinstance(dim, Dim):
                low = 1 if dim.min is None else dim.min
            if step > 0:
                lowest = max(lowest, -((offset - low) // step))
                highest = min(highest, (high - offset) // step if high < UNBOUNDED else high)
        if isinstance(dim, Dim) and (hasattr(dim, "root") or expr == root):
            names.append(getattr(dim, "root", dim).__name__)
    for low, high in (limits(ranges[root]) for ranges in all_ranges if root in ranges):
        lowest, highest = max(lowest, low if low > 2 else 0), min(highest, high)

    expr, name, axis, _ = min(uses, key=lambda use: bool(use[0] != root))
    if highest >= UNBOUNDED // 2:
        raise CompileError(
            f"Dimension {axis} of input '{name}' is dynamic, and has no upper bound. Memory is "
            "planned for the largest size, so give one where you export or compile, as in\n"
            f"    dynamic_shapes=({{{axis}: torch.export.Dim('{[*names, 'n'][0]}', max=64)}},)"
        )
    return Symbol([*names, _solved(expr, root, f"{name}.shape[{axis}]")][0], lowest, highest)


def _solved(expr: Any, root: sympy.Symbol, size: str) -> str:
    """A .pt2 file keeps no names, so a symbol is named after the dimension that gives it."""
    step, offset = int(sympy.diff(expr, root)), int(expr.subs(root, 0))
    if offset:
        size = f"({size} {'-' if offset > 0 else '+'} {abs(offset)})"
    return size if step == 1 else f"({size} // {step})"
