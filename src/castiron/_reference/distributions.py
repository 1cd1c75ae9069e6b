"""PyTorch's random operators, as functions of random bits.

The compiler traces these, and a check runs them in the model in place of PyTorch's own. Each takes
a `Draw`, which it calls once, and the operator's arguments in the order of its schema.
"""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from castiron._reference.torch_private import assert_async, name_of, schema_of

F = TypeVar("F", bound=Callable[..., Any])
Draw = Callable[[Sequence[int]], Tensor]  # gives int64 bits of this shape

_SELU_SATURATION = 1.7580993408473766
_DISTRIBUTIONS: dict[str, Callable[..., Any]] = {}


def is_draw(operator: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    """Whether PyTorch would draw for this call, from a distribution that castiron has."""
    if _name(operator) not in _DISTRIBUTIONS:
        return False
    given = arguments(operator, args, kwargs)
    if "dropout_p" in given:
        return bool(given["dropout_p"])
    if _name(operator) == "native_dropout":
        return given["train"] is not False
    if "train" in given:
        return bool(given["train"] and 0 < given["p"] < 1)
    return bool(given.get("training", True))


def sample(draw: Draw, operator: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    given = arguments(operator, args, kwargs)
    positional = [x.name for x in schema_of(operator).arguments if not x.kwarg_only]
    values = [given[name] for name in positional if name != "generator"]
    options = {name: x for name, x in kwargs.items() if name not in (*positional, "generator")}
    drawn = _DISTRIBUTIONS[_name(operator)](draw, *values, **options)
    if (out := kwargs.get("out")) is not None:
        return out.resize_(drawn.shape).copy_(drawn)
    return values[0].copy_(drawn) if name_of(operator).endswith("_") else drawn


def arguments(operator: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """By name, with defaults."""
    defaults = {x.name: x.default_value for x in schema_of(operator).arguments}
    return defaults | dict(zip(defaults, args, strict=False)) | dict(kwargs)


def _name(operator: Any) -> str:
    is_aten = getattr(operator, "namespace", "") == "aten"
    return name_of(operator).removesuffix("_").removesuffix("_functional") * is_aten


def _defines(names: str) -> Callable[[F], F]:
    def register(function: F) -> F:
        _DISTRIBUTIONS.update(dict.fromkeys(names.split(), function))
        return function

    return register


# From bits to numbers. Every dtype reads the same leading bits, so they differ only by rounding.


def _leading(bits: Tensor, count: int) -> Tensor:
    return bits.bitwise_right_shift(64 - count).bitwise_and(2**count - 1)


def _digits(dtype: torch.dtype) -> int:
    return 1 - round(math.log2(torch.finfo(dtype).eps))


def _wide(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def _unit(bits: Tensor, dtype: torch.dtype) -> Tensor:
    """In [0, 1), even after it is rounded to `dtype`."""
    return _leading(bits, _digits(dtype)).to(_wide(dtype)) * 2.0 ** -_digits(dtype)


def _open_unit(bits: Tensor, dtype: torch.dtype) -> Tensor:
    """In (0, 1)."""
    count = _digits(_wide(dtype))
    return (_leading(bits, count) | 1).to(_wide(dtype)) * 2.0**-count


def _standard_normal(bits: Tensor, dtype: torch.dtype) -> Tensor:
    """By the Box-Muller transform."""
    radius = ((_leading(bits, 32) + 1).to(_wide(dtype)) * 2.0**-32).log().mul(-2).sqrt()
    return radius * ((bits & (2**32 - 1)).to(_wide(dtype)) * (math.tau * 2.0**-32)).cos()


def _uniforms(draw: Draw, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    if dtype.is_complex:
        return torch.view_as_complex(_uniforms(draw, [*shape, 2], dtype.to_real()))
    return _unit(draw(shape), dtype)


def _normals(draw: Draw, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """The parts of a complex number share its variance."""
    if dtype.is_complex:
        return torch.view_as_complex(_normals(draw, [*shape, 2], dtype.to_real()) * 0.5**0.5)
    return _standard_normal(draw(shape), dtype)


def _integers(bits: Tensor, low: int, high: int | Tensor) -> Tensor:
    if isinstance(span := high - low, int) and not 0 < span < 2**63:
        if span not in (2**63, 2**64):
            raise ValueError(f"cannot draw integers from {low} up to {high}")
        return bits if span == 2**64 else _leading(bits, 63) + low
    return _leading(bits, 63) % span + low


def _chance(draw: Draw, shape: Sequence[int], p: Tensor | float) -> Tensor:
    return _unit(draw(shape), _wide(p.dtype) if isinstance(p, Tensor) else torch.float32) < p


def _like(x: Tensor, values: Tensor, **options: Any) -> Tensor:
    """With the strides that PyTorch gives it, on which a later view may rely."""
    kept = {name: options.get(name) for name in ("dtype", "memory_format")}
    return torch.empty_like(x, **kept).copy_(values)


def _require(holds: Tensor, message: str) -> None:
    assert_async(holds.all(), message)


# Operators that make a tensor.


def _sized(numbers: Any, draw: Draw, size: Sequence[int], **options: Any) -> Tensor:
    dtype = options.get("dtype") or getattr(options.get("out"), "dtype", torch.get_default_dtype())
    drawn: Tensor = numbers(draw, size, dtype).to(dtype)
    return drawn


def _shaped(numbers: Any, draw: Draw, x: Tensor, **options: Any) -> Tensor:
    return _like(x, numbers(draw, x.shape, options.get("dtype") or x.dtype), **options)


for _stem, _numbers in (("rand", _uniforms), ("randn", _normals)):
    _defines(_stem)(functools.partial(_sized, _numbers))
    _defines(f"{_stem}_like")(functools.partial(_shaped, _numbers))


@_defines("randint")
def _randint(draw: Draw, *args: Any, dtype: Any = None, **_: Any) -> Tensor:
    *bounds, size = args
    return _integers(draw(size), *(0, *bounds)[-2:]).to(dtype or torch.int64)


@_defines("randint_like")
def _randint_like(draw: Draw, x: Tensor, *bounds: Any, **options: Any) -> Tensor:
    return _like(x, _integers(draw(x.shape), *(0, *bounds)[-2:]), **options)


@_defines("randperm")
def _randperm(draw: Draw, count: int, dtype: Any = None, **_: Any) -> Tensor:
    return draw([count]).argsort().to(dtype or torch.int64)


@_defines("normal")
def _normal(draw: Draw, *args: Any, **options: Any) -> Tensor:
    if len(args) == 3 and isinstance(args[0], Tensor):
        x, mean, std = args
        mean = complex(mean, mean) if x.is_complex() else mean
        return _like(x, _normals(draw, x.shape, x.dtype) * std + mean)
    mean, std, *size = args
    if size:
        return _sized(lambda *kind: _normals(*kind) * std + mean, draw, *size, **options)
    if isinstance(std, Tensor):
        _require(std >= 0, "normal needs a standard deviation of 0 or more")
    x = torch.broadcast_tensors(*(x for x in (mean, std) if isinstance(x, Tensor)))[0]
    drawn: Tensor = _normals(draw, x.shape, x.dtype) * std + mean
    return drawn.to(x.dtype)


@_defines("multinomial")
def _multinomial(draw: Draw, weights: Tensor, count: int, replacement: bool, **_: Any) -> Tensor:
    are_valid = ((weights >= 0) & (weights < math.inf)).all() & (weights > 0).any(-1).all()
    _require(are_valid, "multinomial needs finite weights of 0 or more, and not only zeros")
    if replacement:
        sums = weights.double().cumsum(-1)
        places = _unit(draw([*weights.shape[:-1], count]), torch.float64) * sums[..., -1:]
        return torch.searchsorted(sums, places, right=True)
    # Each category arrives after an exponential wait, and the first ones are taken.
    speeds = weights / -_open_unit(draw(weights.shape), weights.dtype).log()
    is_one = isinstance(count, int) and count == 1
    return speeds.argmax(-1, keepdim=True) if is_one else speeds.topk(count).indices


# Operators that fill a tensor.


@_defines("uniform")
def _uniform(draw: Draw, x: Tensor, low: float, high: float, **_: Any) -> Tensor:
    if x.is_complex():
        return torch.view_as_complex(_uniform(draw, torch.view_as_real(x), low, high))
    drawn = (_unit(draw(x.shape), x.dtype) * (high - low) + low).to(x.dtype)
    return _like(x, drawn if low == 0 and high == 1 else drawn.masked_fill(drawn >= high, low))


@_defines("random")
def _random(draw: Draw, x: Tensor, *bounds: Any, **_: Any) -> Tensor:
    low, high = (0, *(bounds or [None]))[-2:]
    if high is None and x.is_floating_point():
        high = 2 ** _digits(x.dtype) + 1
    elif high is None:
        high = 2 if x.dtype == torch.bool else torch.iinfo(x.dtype).max + 1
    return _like(x, _integers(draw(x.shape), low, high))


@_defines("bernoulli")
def _bernoulli(draw: Draw, x: Tensor, *chances: Tensor | float, **_: Any) -> Tensor:
    (p,) = chances or (x,)
    if isinstance(p, Tensor):
        _require((p >= 0) & (p <= 1), "bernoulli needs probabilities from 0 to 1")
    return _like(x, _chance(draw, x.shape, p))


@_defines("exponential")
def _exponential(draw: Draw, x: Tensor, rate: float, **_: Any) -> Tensor:
    return _like(x, _open_unit(draw(x.shape), x.dtype).log() / -rate)


@_defines("geometric")
def _geometric(draw: Draw, x: Tensor, p: float, **_: Any) -> Tensor:
    return _like(x, (_open_unit(draw(x.shape), torch.float64).log() / math.log1p(-p)).ceil())


@_defines("log_normal")
def _log_normal(draw: Draw, x: Tensor, mean: float, std: float, **_: Any) -> Tensor:
    return _like(x, (_standard_normal(draw(x.shape), x.dtype) * std + mean).exp())


@_defines("cauchy")
def _cauchy(draw: Draw, x: Tensor, median: float, sigma: float, **_: Any) -> Tensor:
    angles = (_open_unit(draw(x.shape), torch.float64) - 0.5) * math.pi
    return _like(x, angles.tan() * sigma + median)


# Layers. PyTorch makes most of them of `bernoulli_`, which gives the same elements here.


def _dropout(by_channel: bool, is_alpha: bool, draw: Draw, x: Tensor, p: float, _: bool) -> Tensor:
    shape = [*x.shape[:2], *[1] * (x.ndim - 2)] if by_channel else x.shape
    kept = _chance(draw, shape, 1 - p).to(x.dtype)
    if not is_alpha:
        return x * (kept / (1 - p))
    scale = ((_SELU_SATURATION**2 * p + 1) * (1 - p)) ** -0.5
    return torch.add(x * (kept * scale), (kept - 1 + p) * (_SELU_SATURATION * scale))


for _stem in ("dropout", "feature_dropout", "alpha_dropout", "feature_alpha_dropout"):
    _defines(_stem)(functools.partial(_dropout, "feature" in _stem, "alpha" in _stem))


@_defines("native_dropout")
def _native_dropout(draw: Draw, x: Tensor, p: float, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
    kept = _chance(draw, x.shape, 1 - p)
    return x * kept * (1 / (1 - p) if p < 1 else 0), kept


@_defines("rrelu")
def _rrelu(draw: Draw, x: Tensor, low: float, high: float, *_: Any, **__: Any) -> Tensor:
    return torch.where(x <= 0, x * _uniform(draw, x, low, high), x)


@_defines("rrelu_with_noise")
def _rrelu_with_noise(draw: Draw, x: Tensor, _: Tensor, *args: Any, **__: Any) -> Tensor:
    """The noise that it would leave serves only a backward pass."""
    drawn: Tensor = _rrelu(draw, x, *args)
    return drawn


@_defines("scaled_dot_product_attention")
def _attention(
    draw: Draw, *args: Any, scale: float | None = None, enable_gqa: bool = False
) -> Tensor:
    q, k, v, mask, p, is_causal = args
    if enable_gqa:
        k, v = (x.repeat_interleave(q.shape[-3] // x.shape[-3], -3) for x in (k, v))
    scores = q @ k.mT * (q.shape[-1] ** -0.5 if scale is None else scale)
    if is_causal:
        mask = torch.ones(scores.shape[-2:], dtype=torch.bool).tril()
    if mask is not None:
        scores = scores.where(mask, -math.inf) if mask.dtype == torch.bool else scores + mask
    weights = scores.softmax(-1).masked_fill(scores.isneginf().all(-1, keepdim=True), 0)
    mixed: Tensor = _dropout(False, False, draw, weights, p, True) @ v
    return mixed
