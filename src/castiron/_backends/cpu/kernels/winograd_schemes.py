"""Winograd's schemes, and their transforms of the weights."""

import functools
import itertools
import math
from dataclasses import dataclass

import numpy as np

from castiron._backends.cpu.kernels.common import Axis, Geometry
from castiron._ir.sizes import Size, ceil_div, product


@dataclass(frozen=True)
class Scheme:
    """Products at `places` and at infinity, along height and width alike.

    With a stride of 2, the middle of three taps adds a product for each output, and these share
    their weights. An axis with one tap needs no transform.
    """

    places: tuple[float, ...]
    stride: int = 1

    @property
    def points(self) -> int:
        return len(self.places) * self.stride + 1

    def fits(self, g: Geometry) -> bool:
        axes = [axis for axis in (g.y, g.x) if axis.kernel > 1]
        if self.stride == 2:
            return bool(axes) and all((a.kernel, a.stride, a.dilation) == (3, 2, 1) for a in axes)
        # Eight points lose too much precision to be used along two axes.
        most = 1 if self.points == 8 else 2
        return 0 < len(axes) <= most and all(a.stride == 1 and a.kernel < self.points for a in axes)

    def side(self, axis: Axis) -> int:
        """A patch's outputs along the axis."""
        return 1 if axis.kernel == 1 else (self.points - axis.kernel) // self.stride + 1

    def points_in_patch(self, g: Geometry) -> int:
        return math.prod(self.points for axis in (g.y, g.x) if axis.kernel > 1)

    def stored_points(self, g: Geometry) -> int:
        """Those that have weights of their own."""
        return math.prod(len(self.weight_transform(axis.kernel)) for axis in (g.y, g.x))

    def patches(self, g: Geometry) -> Size:
        along = (ceil_div(a.output, self.side(a) * a.dilation) * a.dilation for a in (g.y, g.x))
        return g.batch * product(along)

    def weight_transform(self, taps: int) -> np.ndarray:
        """[point, tap]: the taps' polynomial at each place, over its Lagrange denominator."""
        if taps == 1:
            return np.ones((1, 1))
        terms = range(0, taps, self.stride)
        matrix = np.zeros((len(self.places) + self.stride, taps))
        for row, place in enumerate(self.places):
            denominator = math.prod(place - other for other in self.places if other != place)
            matrix[row, terms] = [place**power / denominator for power in range(len(terms))]
        matrix[len(self.places), -1] = 1
        matrix[len(self.places) + 1 :, 1] = 1
        return matrix

    def plane_transform(self, g: Geometry) -> np.ndarray:
        """[point, tap], over height and width."""
        return np.kron(*(self.weight_transform(axis.kernel) for axis in (g.y, g.x)))

    def volume_transform(self, g: Geometry) -> np.ndarray:
        """[point * depth point, depth tap * tap], for winograd_depth.h."""
        plane, depth = self.plane_transform(g), _DEPTH.weight_transform(3)
        matrix: np.ndarray = np.einsum("pt,qz->pqzt", plane, depth)
        return matrix.reshape(-1, g.taps)

    def recovery(self, g: Geometry, pairs_slices: bool) -> np.ndarray:
        """[tap, term, 2]: factors and rows of a panel, whose weights add up to the tap."""
        plane = np.kron(*(_inverse_transform(self, axis.kernel) for axis in (g.y, g.x)))
        depth = _inverse_transform(_DEPTH, 3) if pairs_slices else np.eye(g.z.kernel)
        matrix = np.einsum("tp,zq->ztpq", plane, depth).reshape(g.taps, -1)
        points = np.argsort(matrix == 0, kind="stable")[:, : np.count_nonzero(matrix, 1).max()]
        return np.stack([np.take_along_axis(matrix, points, 1), points], -1).astype(np.float32)

    def name(self, g: Geometry) -> str:
        """As F(4x4,3x3): a patch's outputs, and the kernel's taps."""
        name = f"F({self.side(g.y)}x{self.side(g.x)},{g.y.kernel}x{g.x.kernel})"
        return name if self.stride == 1 else f"{name} stride {self.stride}"


@functools.cache
def _inverse_transform(scheme: Scheme, taps: int) -> np.ndarray:
    """[tap, point]: each tap from the fewest points, and of those the ones that round least."""
    forward = scheme.weight_transform(taps)
    ways: list[list[np.ndarray]] = [[] for _ in range(taps)]
    for count in range(1, taps + 1):
        for points in map(list, itertools.combinations(range(len(forward)), count)):
            inverse = np.zeros(forward.T.shape)
            inverse[:, points] = np.linalg.pinv(forward[points]).round(10)
            for tap in np.flatnonzero(abs(inverse @ forward - np.eye(taps)).max(1) < 1e-8):
                ways[tap].append(inverse[tap])

    def cost(row: np.ndarray) -> tuple[int, float]:
        return int(np.count_nonzero(row)), round(abs(row) @ abs(forward).sum(1), 6)

    return np.stack([min(rows, key=cost) for rows in ways])


# The places and their order are those of winograd_transforms.h.
SCHEMES = (
    Scheme((0, 1, -1)),
    Scheme((0, 2**0.5, -(2**0.5), 0.5**0.5, -(0.5**0.5))),
    Scheme((0, 1, -1, 2), stride=2),
    Scheme((0, 1, -1, 2, -2, 0.5, -0.5)),
)
_DEPTH = SCHEMES[0]
