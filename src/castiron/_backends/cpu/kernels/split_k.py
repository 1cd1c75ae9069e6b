"""Split-K: cuts a deep GEMM into steps that each take some of its input channels.

A panel of weights must stay in L2 beside the input, while the next panel arrives.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from castiron._backends.cpu.kernels.common import CpuScheduler
from castiron._backends.cpu.kernels.tiles import even_blocks, widest_panel
from castiron._ir.graph import Value
from castiron._ir.sizes import Size
from castiron._lower import loops
from castiron._lower.memory import Order, View, temporary
from castiron._lower.requests import Epilogue
from castiron._support.dtypes import DType

_PANELS_IN_CACHE = 4
_TOLERATED = 1.5  # times that size, since each slice costs a step

_Part = TypeVar("_Part")


@dataclass(frozen=True)
class KSlice:
    first: int
    count: Size
    share: float = 1  # of the layer's arithmetic

    @staticmethod
    def whole(weight: Value) -> "KSlice":
        return KSlice(0, weight.shape[1])


def split_k(
    s: CpuScheduler,
    weight: Value,
    epilogue: Epilogue,
    order: Order,
    launch: Callable[[KSlice, Epilogue], View],
    unit: int = 16,
) -> View:
    """A slice starts at a multiple of `unit` channels."""
    return accumulate(_slices(s, weight, unit), epilogue, order, launch)


def accumulate(
    parts: Sequence[_Part],
    epilogue: Epilogue,
    order: Order,
    launch: Callable[[_Part, Epilogue], View],
) -> View:
    """Each step adds the sums of the one before it to its own. The last one runs the epilogue."""
    *others, last = parts
    earlier = None
    for part in others:
        sums = temporary(DType.float32, epilogue.destination.shape, order)
        earlier = launch(part, _adding(earlier, Epilogue(lambda _, x: x, sums)))
    return launch(last, _adding(earlier, epilogue))


def _slices(s: CpuScheduler, weight: Value, unit: int) -> list[KSlice]:
    """They depend on the weight alone, so that all layers that use it can share its packings."""
    if weight.data is None or weight in s.packings.tables:  # tied.py reads a single packing
        return [KSlice.whole(weight)]
    channels, target = weight.data.shape[1], s.target
    wanted = weight.data[0].nbytes * widest_panel(target) * _PANELS_IN_CACHE / target.l2_bytes
    size = even_blocks(channels, channels / wanted, unit) if wanted > _TOLERATED else channels
    counts = {first: min(size, channels - first) for first in range(0, channels, size)}
    return [KSlice(first, count, count / channels) for first, count in counts.items()]


def _adding(earlier: View | None, epilogue: Epilogue) -> Epilogue:
    return epilogue.after(lambda index, x: x + loops.load(earlier, index)) if earlier else epilogue
