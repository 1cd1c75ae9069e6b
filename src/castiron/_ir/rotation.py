"""A rotation of each row, which spreads an outlier over many channels before they are rounded.

A linear layer gives the same result when its input and its weights are rotated alike.
"""

import math

import numpy as np

from castiron._ir.graph import Op

_MOST_PARTS = 128
_SHORTEST_PART = 8  # so that a part fills a vector


class Rotate(Op):
    """Cuts the last axis into equal parts, and multiplies the column of them by `matrix`."""

    core_axes = 1

    parts: int  # a power of two

    @property
    def signs(self) -> list[int]:
        """Rudin and Shapiro's. Without them, a row's mean would all go to the first part."""
        return [(-1) ** (i & i >> 1).bit_count() for i in range(self.parts)]

    @property
    def matrix(self) -> np.ndarray:
        """Hadamard's, with `signs` on its columns. It lengthens a row by the root of `parts`."""
        places = range(self.parts)
        plain = [[(-1) ** (i & j).bit_count() for j in places] for i in places]
        return np.array(plain, np.float32) * np.array(self.signs, np.float32)


def rotation_for(channels: int) -> Rotate:
    parts = math.gcd(channels, _MOST_PARTS)
    while parts > 1 and channels < parts * _SHORTEST_PART:
        parts //= 2
    return Rotate(parts)
