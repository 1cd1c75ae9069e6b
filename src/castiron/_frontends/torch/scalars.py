"""Python's arithmetic on numbers that are not known until the program runs.

An integer is a Size, and so is a bool. A float is a `Real`: the recipe for computing it.
"""

import math
import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, TypeAlias

import numpy as np

from castiron._frontends.torch.frame import UNBOUNDED, Frame
from castiron._ir import conditions, sizes
from castiron._ir.conditions import Grid, always, at_most, equal, less
from castiron._ir.graph import Value
from castiron._ir.ops import PREDICATES
from castiron._ir.sizes import Size, Symbol, Symbolic
from castiron._reference.tensors import Unsupported
from castiron._support.dtypes import DType


@dataclass(frozen=True)
class Real:
    """A Graph function in float64, or `float` of a size or of a tensor's one element.

    `float32` rounds to that dtype.
    """

    function: str
    operands: tuple["Scalar | Value", ...]


Scalar: TypeAlias = float | Size | Real

_ROUNDINGS = ("trunc", "floor", "ceil", "round")
_SAMPLES = 64

# Each function on numbers that are known.
_PLAIN: Mapping[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in "add sub mul neg pos pow".split()},
    **{name: getattr(operator, name) for name in (*PREDICATES, "lshift", "rshift")},
    **{name: getattr(math, name) for name in "trunc floor ceil sqrt log2".split()},
    "div": operator.truediv,
    "floor_divide": operator.floordiv,
    "remainder": operator.mod,
    "abs": abs,
    "round": round,
    "float": float,
    "float32": lambda x: float(np.float32(x)),
    "minimum": min,
    "maximum": max,
    "and": operator.and_,
    "or": operator.or_,
    "not": operator.not_,
    "where": lambda condition, if_true, if_false: if_true if condition else if_false,
}

_ON_GRIDS: Mapping[str, Callable[..., Any]] = {
    **{name: _PLAIN[name] for name in ("add", "sub", "mul", "div", "neg", "pow", *PREDICATES)},
    **{
        name: getattr(np, name)
        for name in (*_ROUNDINGS, *"sqrt log2 abs minimum maximum floor_divide remainder".split())
    },
    "float": lambda x: x,
    "float32": lambda x: x.astype(np.float32),
}

# The names that Python, torch and SymPy have for them, in lower case.
_ALIASES = {
    alias: name
    for name, aliases in {
        "mul": "mult",
        "div": "truediv inttruediv floattruediv",
        "floor_divide": "floordiv cleandiv",
        "remainder": "mod pythonmod",
        "neg": "usub",
        "pos": "uadd identity",
        "pow": "floatpow powbynatural",
        "trunc": "int sym_int trunctoint",
        "floor": "floortoint",
        "ceil": "ceiling ceiltoint",
        "round": "roundtoint",
        "sqrt": "_sym_sqrt sym_sqrt opaqueunaryfn_sqrt",
        "log2": "_sym_log2 sym_log2 opaqueunaryfn_log2",
        "float": "sym_float tofloat",
        "minimum": "min sym_min",
        "maximum": "max sym_max",
        "and": "and_ bitand",
        "or": "or_ bitor",
        "not": "not_ sym_not",
        "where": "sym_ite",
        "eq": "equality",
        "ne": "noteq unequality",
        "lt": "strictlessthan",
        "le": "lte lessthan",
        "gt": "strictgreaterthan",
        "ge": "gte greaterthan",
    }.items()
    for alias in aliases.split()
}
_ASSOCIATIVE = ("add", "mul", "minimum", "maximum", "and", "or")


def calculate(c: Frame, name: str, *operands: Any) -> Any:
    function = _ALIASES.get(name.lower(), name.lower())
    if function not in _PLAIN or (function == "round" and len(operands) > 1):
        raise Unsupported(f"{name} of a dynamic number is not supported")
    if function in _ASSOCIATIVE and len(operands) > 2:
        return calculate(c, name, calculate(c, name, *operands[:-1]), operands[-1])
    if all(isinstance(x, int | float) for x in operands) or (
        function == "where" and isinstance(operands[0], int)
    ):
        return _PLAIN[function](*operands)
    if function == "pos":
        return operands[0]
    is_real = function in ("div", "sqrt", "log2", "float", "float32")
    if not is_real and all(isinstance(x, int | Symbolic) for x in operands):
        return _whole(c, function, *(x + 0 for x in operands))  # which makes an int of a bool
    if function not in _ON_GRIDS:
        raise Unsupported(f"{name} of a dynamic float is not supported")
    real = Real(function, operands)
    if function not in (*_ROUNDINGS, *PREDICATES):
        return real
    if real not in c.made:
        c.made[real] = _as_size(c, real)
    return c.made[real]


def as_tensor(c: Frame, number: Scalar | Value, dtype: DType = DType.float64) -> Value:
    if not isinstance(number, Real):
        return c.tensor(number, dtype)
    operands = [as_tensor(c, operand) for operand in number.operands]
    if number.function == "float32":
        return c.cast(c.cast(operands[0], DType.float32), dtype)
    is_leaf = number.function == "float"
    return c.cast(operands[0] if is_leaf else c.apply(number.function, *operands), dtype)


def _whole(c: Frame, function: str, *operands: Size) -> Any:
    call: list[Any] = [function, *operands]
    match call:
        case [("add" | "sub" | "mul" | "neg"), *_]:
            return _PLAIN[function](*operands)
        case [("floor_divide" | "remainder"), left, right]:
            c.require(1 - equal(right, 0), f"the model divides by {right}, which must not be 0")
            sign = 1 - 2 * less(right, 0)  # a Size divides only by what is positive
            quotient = (sign * left) // (sign * right)
            return quotient if function == "floor_divide" else left - right * quotient
        case ["pow", base, int(exponent)] if exponent >= 0:
            return sizes.product([base] * exponent)
        case ["lshift", left, int(places)]:
            return left * (1 << places)
        case ["rshift", left, int(places)]:
            return left // (1 << places)
        case [("minimum" | "maximum"), left, right]:
            for small, large in ((left, right), (right, left)):
                if always(at_most(small, large)):
                    return small if function == "minimum" else large
            return (sizes.minimum if function == "minimum" else sizes.maximum)(left, right)
        case ["abs", x]:
            return sizes.maximum(x, -x)
        case [("trunc" | "floor" | "ceil" | "round"), x]:
            return x
        case [("eq" | "ne"), left, right]:
            return equal(left, right) if function == "eq" else 1 - equal(left, right)
        case [("lt" | "ge"), left, right]:
            return less(left, right) if function == "lt" else at_most(right, left)
        case [("gt" | "le"), left, right]:
            return less(right, left) if function == "gt" else at_most(left, right)
        case [("and" | "or"), left, right] if _is_bool(left) and _is_bool(right):
            return sizes.minimum(left, right) if function == "and" else sizes.maximum(left, right)
        case ["not", x]:
            return equal(x, 0)
        case ["where", condition, if_true, if_false]:
            return conditions.choose(condition, if_true, if_false)
    raise Unsupported(f"{function} of these dynamic integers is not supported")


def _is_bool(size: Size) -> bool:
    return sizes.lower(size) >= 0 and sizes.upper(size) <= 1


def _as_size(c: Frame, real: Real) -> Size:
    """Integer arithmetic stands for float arithmetic only if they agree at every size."""
    leaves = _leaves(real)
    if any(isinstance(leaf, Value) for leaf in leaves):
        lowest, highest = (0, 1) if real.function in PREDICATES else (-UNBOUNDED, UNBOUNDED)
        return c.bind(as_tensor(c, real, DType.int64), lowest, highest)
    used = conditions.in_order(frozenset().union(*(sizes.symbols(leaf) for leaf in leaves)))
    complete = conditions.every_value(used)
    with np.errstate(all="ignore"):
        table = _on_grid(real, grid := complete or _sampled(used))
    is_defined = np.isfinite(table)
    defined = table[is_defined]
    if not defined.size:
        raise Unsupported("a size is not a finite number")
    for candidate in (int(defined[0]), _rounded(real)) if complete else ():
        if candidate is not None and np.all(
            (conditions.evaluate(candidate, grid) == table) | ~is_defined
        ):
            return candidate
    lowest, highest = (0, 1) if real.function in PREDICATES else (defined.min(), defined.max())
    return c.bind(as_tensor(c, real, DType.int64), int(lowest), int(highest))


def _leaves(number: Scalar | Value) -> list[Any]:
    if isinstance(number, Real):
        return [leaf for operand in number.operands for leaf in _leaves(operand)]
    return [] if isinstance(number, int | float) else [number]


def _sampled(used: list[Symbol]) -> Grid:
    count = min(_SAMPLES, max(int(conditions.MOST_POINTS ** (1 / len(used))), 2))
    return conditions.grid_of({s: np.linspace(s.lower, s.upper, count).round() for s in used})


def _on_grid(number: Any, grid: Grid) -> np.ndarray:
    if isinstance(number, Real):
        found = _ON_GRIDS[number.function](*(_on_grid(x, grid) for x in number.operands))
    else:
        found = conditions.evaluate(number, grid) if isinstance(number, Symbolic) else number
    return np.asarray(found, np.float64)


def _rounded(real: Real) -> Size | None:
    """What `real` would be if floats did not round on the way."""
    is_comparison = real.function in PREDICATES
    ratio = _ratio(Real("sub", real.operands) if is_comparison else real.operands[0])
    if ratio is None or sizes.upper(ratio[1]) <= 0:
        return None
    top, bottom = ratio
    if is_comparison:
        holds: Size = _whole(Frame(), real.function, top, 0)
        return holds
    if real.function == "round":
        return (2 * top + bottom) // (2 * bottom)
    return sizes.ceil_div(top, bottom) if real.function == "ceil" else top // bottom


def _ratio(number: Any) -> tuple[Size, Size] | None:
    if isinstance(number, float):
        if not math.isfinite(number):
            return None
        return Fraction(number).limit_denominator(10_000).as_integer_ratio()
    if not isinstance(number, Real):
        return number, 1
    call: list[Any] = [number.function, *map(_ratio, number.operands)]
    match call:
        case ["float" | "float32", (a, b)]:
            return a, b
        case ["add", (a, b), (c, d)]:
            return a * d + c * b, b * d
        case ["sub", (a, b), (c, d)]:
            return a * d - c * b, b * d
        case ["mul", (a, b), (c, d)]:
            return a * c, b * d
        case ["div", (a, b), (c, d)]:
            return a * d, b * c
    return None
