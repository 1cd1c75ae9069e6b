"""Gives the features of any window of a recording, without holding those of all of it."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np


class Framing(NamedTuple):
    points: int  # the samples in a frame
    hop: int
    frames: int  # in a window

    @property
    def samples(self) -> int:
        """Those that a window's frames cover."""
        return (self.frames - 1) * self.hop + self.points


class Windows:
    """`features` is the program's method. A recording shorter than a window ends in silence."""

    def __init__(
        self, samples: np.ndarray, framing: Framing, features: Callable[..., Sequence[np.ndarray]]
    ) -> None:
        missing = framing.frames * framing.hop - len(samples)
        self._samples = np.pad(samples, (0, missing)) if missing > 0 else samples
        self._framing, self._features = framing, features
        self.frames = len(self._samples) // framing.hop
        self._peak = np.array(-np.inf, np.float32)
        # Every window is scaled by the peak of all, which is whole when it comes to the first.
        for start in reversed(range(0, self.frames, framing.frames)):
            self._first, self._peak = self._run(start)

    def at(self, start: int) -> np.ndarray:
        """From the frame `start` on. Past the recording's end, they are zero."""
        return self._run(start)[0] if start else self._first

    def _run(self, start: int) -> Sequence[np.ndarray]:
        """Each frame is centred on its hop, so the recording is mirrored at both ends."""
        half, count = self._framing.points // 2, self._framing.samples
        first = start * self._framing.hop - half
        beyond = first + count - len(self._samples)
        piece = self._samples[max(first, 0) : first + count]
        piece = np.pad(piece, (max(-first, 0), min(max(beyond, 0), half)), "reflect")
        piece = np.pad(piece, (0, count - len(piece)))
        return self._features(piece, np.array(self.frames - start, np.int64), self._peak)
