"""How C spells types, numbers and functions."""

import math
from collections.abc import Iterable, Sequence

import numpy as np

from castiron._backends.cpu.vectors import VECTOR_FUNCTIONS
from castiron._ir.ops import PREDICATES
from castiron._support.dtypes import FLOATS, HALVES, DType

# One float32 takes these from the vector code too, so that its bits never depend on the layout.
_APPROXIMATED = frozenset(
    """exp exp2 expm1 log log1p log2 log10 pow sin cos sigmoid silu tanh erf gelu gelu_tanh
    hardsigmoid hardswish hypot atan2""".split()
)
assert VECTOR_FUNCTIONS.keys() >= _APPROXIMATED


def value_type(dtype: DType) -> str:
    """Half precision is a float that has been rounded."""
    if dtype in FLOATS:
        return "double" if dtype == DType.float64 else "float"
    return "bool" if dtype == DType.bool else f"{dtype}_t"


def memory_type(dtype: DType) -> str:
    return (
        "uint16_t" if dtype in HALVES else "uint8_t" if dtype == DType.bool else value_type(dtype)
    )


def from_memory(text: str, dtype: DType) -> str:
    return f"from_{dtype}({text})" if dtype in HALVES else text


def to_memory(text: str, dtype: DType) -> str:
    return f"to_{dtype}({text})" if dtype in HALVES else text


def literal(value: float, dtype: DType) -> str:
    if dtype == DType.bool:
        return "true" if value else "false"
    if dtype not in FLOATS:
        whole = int(np.array(int(value) % 2**64, np.uint64).astype(dtype.numpy))
        return "INT64_MIN" if whole == -(2**63) else str(whole)
    with np.errstate(over="ignore"):
        real = np.float64(value) if dtype == DType.float64 else np.float32(value)
    if math.isfinite(real):
        text = f"{real!s}{'' if dtype == DType.float64 else 'f'}"
    else:
        text = (
            '__builtin_nanf("")' if math.isnan(real) else f"{'-' * int(real < 0)}__builtin_inff()"
        )
    return from_memory(to_memory(text, dtype), dtype)


def cast(text: str, source: DType, dtype: DType) -> str:
    if source in FLOATS and dtype not in (*FLOATS, DType.bool):
        text = f"real_to_int({text})"
    return from_memory(to_memory(f"({value_type(dtype)}){text}", dtype), dtype)


def vector_type(dtype: DType) -> str:
    return {DType.bool: "mask", DType.float64: "wide"}.get(dtype, "vec")


def vector_call(function: str, arguments: Iterable[str], dtype: DType) -> str:
    family = "wide" if dtype == DType.float64 else "vec"
    return f"{family}_{function}({', '.join(arguments)})"


def splat(text: str, dtype: DType) -> str:
    function = {DType.bool: "splat_mask", DType.float64: "wide_splat"}.get(dtype, "splat")
    return f"{function}({text})"


def vector_cast(text: str, source: DType, dtype: DType) -> str:
    if source == dtype:
        return text
    if DType.float64 in (source, dtype):
        return f"{'WIDE' if dtype == DType.float64 else 'TO_FLOATS'}({text})"
    if dtype == DType.bool or dtype in HALVES:
        return f"vec_to_{dtype}({text})"
    return f"vec_from_bool({text})" if source == DType.bool else text


def vector_access(verb: str, dtype: DType, place: str, pitch: str, *rest: str) -> str:
    if dtype == DType.float32 and pitch == "1":
        return f"{verb}_lanes({', '.join([place, *rest])})"
    kind = "strided" if dtype == DType.float32 else dtype
    return f"{verb}_{kind}({', '.join([place, pitch, *rest])})"


def bitcast(text: str, source: DType, dtype: DType) -> str:
    types = f"{memory_type(dtype)}, {memory_type(source)}"
    return from_memory(f"BITCAST({types}, {to_memory(text, source)})", dtype)


def scalar_call(function: str, arguments: Sequence[str], dtype: DType) -> str:
    """`dtype` is that of the operands."""
    if function == "where":
        return "{} ? {} : {}".format(*arguments)
    if function in _APPROXIMATED and dtype == DType.float32:
        return f"vec_{function}({', '.join(f'splat({x})' for x in arguments)})[0]"
    family = "real" if dtype in FLOATS else "int"
    call = f"{family}_{function}({', '.join(arguments)})"
    return call if function in PREDICATES else f"({value_type(dtype)}){call}"


def block(head: str, lines: Iterable[str]) -> list[str]:
    return [f"{head} {{".lstrip(), *(f"  {line}" for line in lines), "}"]


def or_return(call: str) -> str:
    """A statement that ends the step if the call gives a fault."""
    return f"{{ const int64_t fault = {call}; if (fault) return fault; }}"
