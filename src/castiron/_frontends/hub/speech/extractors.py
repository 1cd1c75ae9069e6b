"""Puts the work of a feature extractor into modules, since it is NumPy and cannot be traced.

An extractor is a black box here. A module takes its settings, and must give its values on probes.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor, nn

from castiron._frontends.hub.architectures import reading
from castiron._support.hub import HUB_PREFIX
from castiron.speech._windows import Framing, Windows

_TOLERANCE = 1e-3  # of features that are about 1


def load_extractor(source: str) -> Any:
    problem = f"{source} has no feature extractor. Save one beside it: processor.save_pretrained"
    with reading(problem):
        loader: Any = transformers.AutoFeatureExtractor
        extractor = loader.from_pretrained(source.removeprefix(HUB_PREFIX), trust_remote_code=False)
    extractor.dither = 0.0  # it is noise, for training
    return extractor


def probe(count: int) -> np.ndarray:
    """A rising tone in noise, which is off centre and fades to silence and back."""
    time = np.arange(count) / count
    sound = np.sin(0.4 * count * time**2) + np.random.default_rng(0).normal(0.1, 0.3, count)
    return (0.3 * sound * np.maximum(np.cos(7 * time) + 0.6, 0)).astype(np.float32)


def extracted(extractor: Any, samples: np.ndarray, **options: Any) -> Tensor:
    found = extractor(samples, sampling_rate=extractor.sampling_rate, **options)
    return torch.as_tensor(np.asarray(found[extractor.model_input_names[0]][0])).float()


def is_close(got: Tensor, want: Tensor) -> bool:
    return got.shape == want.shape and torch.allclose(got, want, _TOLERANCE, _TOLERANCE)


class LogMel(nn.Module):
    """The features of one window, of which the first `frames` lie in the recording.

    They go 8 decades down from the whole recording's peak. It takes the peak of the other windows,
    and returns it with this one's.
    """

    def __init__(self, filters: np.ndarray, framing: Framing) -> None:
        super().__init__()
        self.framing = framing
        self.hann, self.filters = torch.hann_window(framing.points), torch.tensor(filters).float()
        self.eval()

    def forward(self, samples: Tensor, frames: Tensor, peak: Tensor) -> tuple[Tensor, Tensor]:
        points, hop = self.framing.points, self.framing.hop
        bins = torch.stft(samples, points, hop, window=self.hann, center=False, return_complex=True)
        levels = ((bins.abs() ** 2).T @ self.filters).clamp(min=1e-10).log10().T
        is_inside = torch.arange(levels.shape[1]) < frames
        peak = torch.maximum(peak, torch.where(is_inside, levels, -10).amax())
        return torch.where(is_inside, (torch.maximum(levels, peak - 8) + 4) / 4, 0), peak


def log_mel_of(extractor: Any) -> LogMel | None:
    """None unless it gives the extractor's values, for less than a window and for more."""
    names = ("n_fft", "hop_length", "nb_max_frames", "mel_filters")
    if not all(hasattr(extractor, name) for name in names):
        return None
    framing = Framing(extractor.n_fft, extractor.hop_length, extractor.nb_max_frames)
    module, window = LogMel(extractor.mel_filters, framing), framing.frames * framing.hop

    def features(*arrays: np.ndarray) -> list[np.ndarray]:
        return [each.numpy() for each in module(*map(torch.from_numpy, arrays))]

    def agreements() -> Iterator[bool]:
        for count, padding in ((window // 3, "max_length"), (window * 5 // 4 + 7, "longest")):
            want = extracted(extractor, probe(count), truncation=False, padding=padding)
            windows = Windows(probe(count), framing, features)
            got = np.hstack([windows.at(x) for x in range(0, windows.frames, framing.frames)])
            yield is_close(torch.from_numpy(got[:, : windows.frames]), want)

    return module if all(agreements()) else None


class Waveform(nn.Module):
    """The samples themselves, perhaps with a mean of 0 and a variance of 1."""

    def __init__(self, normalises: bool) -> None:
        super().__init__()
        self.normalises = normalises

    def forward(self, samples: Tensor) -> Tensor:
        if not self.normalises:
            return samples
        centred = samples - samples.mean()
        return centred / (centred.square().mean() + 1e-7).sqrt()


def whole_clip_module(extractor: Any) -> nn.Module | None:
    """One that gives the extractor's values for a clip of any length."""
    clips = [probe(extractor.sampling_rate * tenths // 10 + 7) for tenths in (3, 11)]
    pairs = [(torch.from_numpy(clip), extracted(extractor, clip)) for clip in clips]
    candidates = (Waveform(True), Waveform(False))
    return next((x for x in candidates if all(is_close(x(a), b) for a, b in pairs)), None)
