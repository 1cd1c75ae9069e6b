"""The element types of tensors."""

import enum

import numpy as np


class DType(enum.Enum):
    """Named as in PyTorch. The value is the type's number in a file, and is never reused."""

    float32 = 1
    float64 = 2
    float16 = 3
    bfloat16 = 4
    int64 = 5
    int32 = 6
    int16 = 7
    int8 = 8
    uint8 = 9
    bool = 10

    @property
    def numpy(self) -> np.dtype:
        """The NumPy type that stores it. NumPy has no bfloat16, so that travels as its bits."""
        return np.dtype("uint16" if self is DType.bfloat16 else self.name)

    @property
    def itemsize(self) -> int:
        return self.numpy.itemsize

    def __str__(self) -> str:
        return self.name


HALVES = frozenset({DType.float16, DType.bfloat16})
FLOATS = HALVES | {DType.float32, DType.float64}
