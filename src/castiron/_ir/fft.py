"""The discrete Fourier transform. A Graph has no complex dtype, so it works on pairs of reals."""

from collections.abc import Iterable
from typing import Literal

from castiron._ir.builder import Builder
from castiron._ir.graph import Op, TensorType, Value
from castiron._ir.ops import with_axis
from castiron._ir.requirements import Requirement, fits, same
from castiron._ir.sizes import Shape, Size


class FFT(Op):
    """Transforms of `length` points along `axis`, divided by `sqrt(length) ** norm`.

    - `c2c` takes the real and the imaginary parts.
    - `r2c` takes a real signal, and perhaps a window [length] to multiply it by. It gives the first
      `length // 2 + 1` bins. It is never `inverse`.
    - `c2r` takes the two parts of that many bins, and gives a real signal. It is always `inverse`.

    A complex result has one more axis, for its two parts.
    """

    needs_floats = True

    kind: Literal["c2c", "r2c", "c2r"]
    axis: int
    length: Size
    inverse: bool
    norm: int = 0
    spectrum: Literal["complex", "magnitude", "power"] = "complex"

    @property
    def gives_pairs(self) -> bool:
        return self.kind != "c2r" and self.spectrum == "complex"

    def result_shape(self, *inputs: TensorType) -> Shape:
        count = self.length // 2 + 1 if self.kind == "r2c" else self.length
        return with_axis(inputs[0].shape, self.axis, count) + (2,) * self.gives_pairs

    def requires(self, result: Shape, *inputs: TensorType) -> Iterable[Requirement]:
        count = self.length // 2 + 1 if self.kind == "c2r" else self.length
        return [fits(1, self.length), same(inputs[0].shape[self.axis], count)]


def split_pairs(b: Builder, pairs: Value) -> tuple[Value, Value]:
    """The real and the imaginary parts."""
    last = pairs.rank - 1
    real, imag = (b.reshape(b.slice(pairs, last, part, 1), pairs.shape[:-1]) for part in (0, 1))
    return real, imag


def join_pairs(b: Builder, real: Value, imag: Value) -> Value:
    return b.concat([b.reshape(part, (*real.shape, 1)) for part in (real, imag)], real.rank)
