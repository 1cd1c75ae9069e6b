"""Stands in for `istft`, `fftfreq` and `rfftfreq` while a module is exported.

PyTorch's own operators fix a dynamic length. The tracer also finds the shape of `istft`'s result by
a decomposition with several operators for each point of a frame, which can take minutes.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor


@contextlib.contextmanager
def with_dynamic_lengths() -> Iterator[None]:
    with (
        mock.patch.object(torch, "istft", _istft),
        mock.patch.object(torch.fft, "fftfreq", _frequencies(torch.fft.fftfreq, False)),
        mock.patch.object(torch.fft, "rfftfreq", _frequencies(torch.fft.rfftfreq, True)),
    ):
        yield


def _frequencies(original: Callable[..., Tensor], onesided: bool) -> Callable[..., Tensor]:
    def frequencies(n: Any, d: Any = 1.0, **options: Any) -> Tensor:
        if isinstance(n, int | Tensor):
            return original(n, d, **options)
        bins = torch.arange(n // 2 + 1) if onesided else (torch.arange(n) + n // 2) % n - n // 2
        spacing: float = 1 / (n * d)
        return bins.to(options.get("dtype") or torch.get_default_dtype()) * spacing

    return frequencies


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
