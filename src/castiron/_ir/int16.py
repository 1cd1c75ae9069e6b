"""Layers that multiply 16-bit integers, with about the accuracy of float16.

The channels are cut into parts. Each part of a row is scaled to a fixed Euclidean length and
rounded, on both sides. By Cauchy and Schwarz, no sum over a part can then overflow 32 bits.
"""

from castiron._ir import ops
from castiron._ir.graph import Op
from castiron._support.dtypes import DType

INT16_PART = 512  # channels; the rounding noise grows with it, and is float16's at about this many
# They leave room for rounding, which moves an input by a half at most, and a weight by one.
INT16_INPUT_LENGTH, INT16_WEIGHT_LENGTH = 32750, 65500


class Int16Layer(Op):
    """Takes x, an int16 weight, a bias, its scales [out, parts, *taps] and a gain for each channel.

    It rounds x * gain. A part with a NaN, or with more than one infinity, gives NaN.
    """

    is_quantised = True
    dtype = DType.float32

    @property
    def name(self) -> str:
        return "conv" if isinstance(self, ops.Conv) else "linear"


class Int16Conv(ops.Conv, Int16Layer):
    """It has one group. Each pixel is a row."""


class Int16Linear(ops.Linear, Int16Layer):
    pass
