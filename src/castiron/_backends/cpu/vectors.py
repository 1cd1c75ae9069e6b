"""Says which loops can step by vectors, and what a nest would then cost."""

from collections.abc import Iterable, Mapping, Sequence

from castiron._ir.ops import PREDICATES
from castiron._ir.sizes import Size, Symbol, slope, symbols, upper
from castiron._lower.loops import Accumulator, Apply, Expr, Load, Reduce, Store, walk
from castiron._support.dtypes import HALVES, DType

# The functions that vector_math.h has, with about the cycles that each takes.
VECTOR_FUNCTIONS: Mapping[str, int] = {
    **dict.fromkeys(PREDICATES, 1),
    **dict.fromkeys("add sub mul mul_add neg abs relu clamp_min clamp_max where".split(), 1),
    **dict.fromkeys("bitwise_and bitwise_or bitwise_xor maximum minimum copysign".split(), 2),
    **dict.fromkeys("div reciprocal sqrt hardsigmoid hardswish round floor ceil trunc".split(), 4),
    **dict.fromkeys("rsqrt exp sigmoid silu tanh erf gelu gelu_tanh hypot".split(), 10),
    **dict.fromkeys("expm1 log log1p log2 log10 exp2 sin cos atan2".split(), 20),
    "quantize": 4,
    "pow": 50,
}

# small_types.h loads and stores these. In a vector they are floats, and compare as those do.
_SMALL_DTYPES = frozenset({DType.uint8, DType.int8, DType.int16, *HALVES})
_IN_VECTORS = _SMALL_DTYPES | {DType.float32}
_CHOOSING = ("maximum", "minimum", "where")
_WIDE_FUNCTIONS = ("add", "sub", "mul", "div", "sqrt", "rsqrt")  # on float64, in wide.h
_SUMMED = (DType.float32, DType.float64)

_ACROSS_LANES = 8
_TRANSPOSED_LOAD = 3
_LANE_BY_LANE = 2  # times the cost of scalar code, since the lanes pass through memory


def can_vectorise(roots: Iterable[Store | Expr], index: Symbol) -> bool:
    """Whether any of it gains by vectors. The rest is then computed lane by lane."""
    return any(has_vector_form(x, index) for x in walk(roots) if index in x.free)


def reduces_by_vectors(x: Reduce, lanes: int) -> bool:
    """Whether a reduction that gives one number should step through its terms by vectors."""
    if not (x.dtype == DType.float32 or _is_wide_sum(x)) or upper(x.count) < lanes:
        return False
    loads = [y for y in walk([x.body]) if isinstance(y, Load) and x.index in y.free]
    return any(slope(y.index, x.index) == 1 and y.dtype in _SUMMED for y in loads)


def _is_wide_sum(x: Reduce) -> bool:
    return x.dtype == DType.float64 and x.function == "add"


def transposed_loads(stores: Sequence[Store], index: Symbol, partner: Symbol) -> list[Load]:
    """The loads to read in squares: those that run along `partner`, and not along `index`."""
    exprs = list(walk(store.value for store in stores))
    reduced = {x.index for x in exprs if isinstance(x, Reduce)}
    return [
        x
        for x in exprs
        if isinstance(x, Load) and x.free.isdisjoint(reduced) and has_vector_form(x, index)
        if x.dtype == DType.float32
        if slope(x.index, partner) == 1 and slope(x.index, index) not in (0, 1)
    ]


def estimate_cycles(
    stores: Sequence[Store],
    lanes: int,
    loops: Sequence[tuple[Symbol, Size]],
    vectorised: bool,
    transposing: bool,
) -> float:
    """Roughly, for the whole nest, with each expression in the outermost loop that can hold it."""
    indices = [index for index, _ in loops]
    vector = indices[-1] if vectorised else None
    # For each loop, how often its body runs, and the index that steps by vectors there.
    scopes: dict[Symbol | None, tuple[float, Symbol | None]] = {None: (1, None)}
    trips = 1.0
    for index, count in loops:
        trips *= -(-upper(count) // lanes) if index is vector else upper(count)
        scopes[index] = (trips, index if index is vector else None)

    def scope(expr: Expr) -> tuple[float, Symbol | None]:
        return next(scopes[i] for i in reversed(scopes) if i is None or i in expr.free)

    cycles = 0.0
    squares = transposed_loads(stores, indices[-1], indices[-2]) if transposing else []
    for expr in _reductions_first(stores):
        trips, active = scope(expr)
        is_vector = active is not None and active in expr.free
        if active and is_vector and not has_vector_form(expr, active):
            trips, active, is_vector = trips * lanes * _LANE_BY_LANE, None, False
        if isinstance(expr, Reduce):
            if not is_vector and reduces_by_vectors(expr, lanes):
                scopes[expr.index] = (trips * -(-upper(expr.count) // lanes), expr.index)
                cycles += trips * _ACROSS_LANES
            else:
                scopes[expr.index] = (trips * upper(expr.count), active)
            cycles += scopes[expr.index][0] * 2
        elif isinstance(expr, Load) and active and slope(expr.index, active) not in (0, 1):
            cycles += trips * (_TRANSPOSED_LOAD if expr in squares else 1.5 * lanes)
        else:
            cycles += trips * (
                VECTOR_FUNCTIONS.get(expr.function, 4) if isinstance(expr, Apply) else 1
            )
    return cycles


def _reductions_first(stores: Sequence[Store]) -> list[Expr]:
    """An outer reduction has the older index, so this opens loops from the outside."""
    return sorted(
        walk(stores), key=lambda x: x.index.serial if isinstance(x, Reduce) else float("inf")
    )


def has_vector_form(expr: Expr, index: Symbol) -> bool:
    """Whether this one operation can take and give vectors along `index`."""
    match expr:
        case Load():
            is_held = expr.dtype in _IN_VECTORS or expr.dtype == DType.float64
            return is_held and slope(expr.index, index) is not None
        case Reduce():
            dtypes = _IN_VECTORS if expr.function in _CHOOSING else {DType.float32}
            return (expr.dtype in dtypes or _is_wide_sum(expr)) and index not in symbols(expr.count)
        case Apply(function="cast", arguments=(x,)):
            if expr.dtype == DType.float32:
                return x.dtype in (*_SMALL_DTYPES, DType.bool, DType.float64)
            return x.dtype == DType.float32 and expr.dtype in (DType.bool, DType.float64, *HALVES)
        case Apply(dtype=DType.float64, function=function):
            return function in _WIDE_FUNCTIONS
        case Apply(function="exact_cast"):
            return expr.dtype in _SMALL_DTYPES
        case Apply(function=function) if function in _CHOOSING:
            return expr.dtype in _IN_VECTORS
        case Apply(function=function) if function in VECTOR_FUNCTIONS:
            wanted = DType.bool if function.startswith("bitwise") else DType.float32
            return expr.arguments[-1].dtype == wanted
    return isinstance(expr, Accumulator)
