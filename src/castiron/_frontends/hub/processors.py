"""Restates a library's image processor as a Preprocessing, judging by its results alone."""

import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from PIL import Image

from castiron._support.errors import InputError
from castiron.vision._preprocessing import Preprocessing, Size

Processor = Callable[[Image.Image], np.ndarray]  # gives a batch of one

# Wide, tall, square, tiny, thin and large, with sides that round in different ways.
_PROBES = (
    *((97, 61), (375, 500), (501, 333), (300, 300), (120, 731), (427, 640), (33, 47)),
    *((611, 200), (225, 224), (258, 389), (1103, 1481)),
)
_LONGEST_EDGE = 4096
_TOLERANCE = 0.01 / 255  # a hundredth of a level


def restate(process: Processor, geometries: Iterable[Preprocessing]) -> Preprocessing | None:
    """The first of `geometries` that, in the processor's colours, gives its result on any probe."""

    @functools.cache
    def probe(size: Size) -> tuple[Image.Image, np.ndarray]:
        image = Image.fromarray(np.random.default_rng(size).integers(0, 256, (*size, 3), np.uint8))
        return image, process(image)

    def agrees(candidate: Preprocessing, size: Size) -> bool:
        image, theirs = probe(size)
        try:
            ours = candidate(image)
        except InputError:
            return False
        levels = np.abs(candidate.std)[:, None, None]
        return ours.shape == theirs.shape and (abs(ours - theirs) * levels).max() <= _TOLERANCE

    if (colours := _colours(process)) is None:
        return None
    for geometry in geometries:
        candidate = replace(geometry, **colours)
        if all(agrees(candidate, size) for size in _PROBES):
            return candidate
    return None


def resized_edges(process: Processor) -> Sequence[int]:
    """What it may resize a square to before it crops, from how far it stretches a ramp."""

    def middle(levels: np.ndarray) -> np.ndarray:
        pixels = process(Image.fromarray(np.tile(levels.astype(np.uint8), (256, 1))).convert("RGB"))
        height, width = pixels.shape[2:]
        return pixels[0, 0, height // 2, width // 4 : -width // 4].astype(np.float64)

    ramp, black, white = map(middle, (np.arange(256), np.zeros(256), np.full(256, 255)))
    if len(ramp) < 2 or (black == white).any():
        return []
    slope = np.polyfit(np.arange(len(ramp)), 255 * (ramp - black) / (white - black), 1)[0]
    edge = round(256 / slope) if slope > 256 / _LONGEST_EDGE else 0
    return [edge + step for step in (0, -1, 1, -2, 2) if edge > 2]


def _colours(process: Processor) -> dict[str, Any] | None:
    """Black and white give the mean and deviation, whichever steps the processor takes."""

    def centre(colour: str) -> np.ndarray:
        pixels = process(Image.new("RGB", (64, 64), colour))
        return pixels[0, :, pixels.shape[2] // 2, pixels.shape[3] // 2].astype(np.float64)

    def short(values: np.ndarray) -> tuple[float, ...]:
        return tuple(float(f"{value:.6g}") + 0.0 for value in values)

    black, white = centre("black"), centre("white")
    if len(black) not in (1, 3) or (black == white).any():
        return None
    channels = "L" if len(black) == 1 else "RGB" if centre("red")[0] == white[0] else "BGR"
    return {
        "channels": channels,
        "mean": short(-black / (white - black)),
        "std": short(1 / (white - black)),
    }
