"""Stands in for `istft`, `fftfreq`, `rfftfreq` and the usual windows while a module is exported.

PyTorch's own operators fix a dynamic length. The tracer also finds the shape of `istft`'s result by
a decomposition with several operators for each point of a frame, which can take minutes.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from castiron._frontends.torch.stand_ins import stands_in_for

_COSINE_WINDOWS = {"hann": (0.5, -0.5), "hamming": (0.54, -0.46), "blackman": (0.42, -0.5, 0.08)}


@stands_in_for("torch.fft:fftfreq")
def _fftfreq(n: Any, d: Any = 1.0, *, dtype: torch.dtype | None = None, **_: Any) -> Any:
    if not isinstance(n, torch.SymInt):
        return NotImplemented
    return _frequencies(torch.arange(n).add(n // 2).remainder(n) - n // 2, n * d, dtype)


@stands_in_for("torch.fft:rfftfreq")
def _rfftfreq(n: Any, d: Any = 1.0, *, dtype: torch.dtype | None = None, **_: Any) -> Any:
    if not isinstance(n, torch.SymInt):
        return NotImplemented
    return _frequencies(torch.arange(n // 2 + 1), n * d, dtype)


def _frequencies(bins: Tensor, duration: float, dtype: torch.dtype | None) -> Tensor:
    return bins.to(dtype or torch.get_default_dtype()) * (1 / duration)


def _cosine_window(
    weights: Sequence[float], window_length: Any, periodic: bool = True, *rest: Any, **options: Any
) -> Any:
    if not isinstance(window_length, torch.SymInt) or rest or options.keys() & {"alpha", "beta"}:
        return NotImplemented
    period: Any = window_length - int(not periodic)
    angles = torch.arange(window_length, dtype=torch.float64) * math.tau / period
    window = sum(weight * (angles * k).cos() for k, weight in enumerate(weights))
    is_single = torch.full((), window_length) == 1
    return torch.where(is_single, 1, window).to(options.get("dtype") or torch.get_default_dtype())


for _name, _weights in _COSINE_WINDOWS.items():
    stands_in_for(f"torch:{_name}_window")(functools.partial(_cosine_window, _weights))


@torch.library.custom_op("castiron::istft", mutates_args=())
def _operator(
    spectrum: Tensor,
    n_fft: int,
    hop: int,
    width: int,
    window: Tensor | None,
    center: bool,
    normalized: bool,
    onesided: bool,
    length: int,
    return_complex: bool,
) -> Tensor:
    options = (center, normalized, onesided, length, return_complex)
    signal: Tensor = torch.ops.aten.istft(spectrum, n_fft, hop, width, window, *options)
    return signal


@_operator.register_fake
def _(spectrum: Tensor, *options: Any) -> Tensor:
    *_, length, return_complex = options
    dtype = spectrum.dtype if return_complex else spectrum.dtype.to_real()
    return spectrum.new_empty((*spectrum.shape[:-2], length), dtype=dtype)


@stands_in_for("torch:istft")
def _istft(
    input: Tensor,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Tensor | None = None,
    center: bool = True,
    normalized: bool = False,
    onesided: bool | None = None,
    length: int | None = None,
    return_complex: bool = False,
) -> Tensor:
    hop = n_fft // 4 if hop_length is None else hop_length
    width = n_fft if win_length is None else win_length
    if not input.is_complex() or input.ndim not in (2, 3):
        raise ValueError("istft takes a complex tensor of [bins, frames], or a batch of those")
    if not 0 < hop <= width <= n_fft or (window is not None and window.shape != (width,)):
        raise ValueError("istft needs hop_length <= win_length <= n_fft, and a window that long")
    is_half = bool(input.shape[-2] != n_fft) if onesided is None else onesided
    if input.shape[-2] != (bins := n_fft // 2 + 1 if is_half else n_fft):
        raise ValueError(f"istft needs {bins} frequency bins, and got {input.shape[-2]}")
    if is_half and return_complex:
        raise ValueError("istft cannot make a complex signal from one side of its spectrum")
    if length is None:
        length = hop * (input.shape[-1] - 1) + (n_fft % 2 if center else n_fft)
    options = (center, normalized, is_half, length, return_complex)
    signal: Tensor = _operator(input, n_fft, hop, width, window, *options)
    return signal
