"""Cuts a deep product into steps that each take some of its input channels.

A panel of weights must stay in the second cache beside the input, while the next panel arrives.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

from castiron._backends.cpu.kernels.tiles import even_blocks
from castiron._ir.graph import Value
from castiron._ir.sizes import Shape, Size
from castiron._lower import loops
from castiron._lower.loops import Expr
from castiron._lower.memory import Order, View, temporary
from castiron._lower.scheduler import Finish, Scheduler
from castiron._support.dtypes import DType

_PANELS_IN_CACHE = 4
_TOLERATED = 1.5  # times that size, since each part costs a step


@dataclass(frozen=True)
class Part:
    first: int
    count: Size
    share: float = 1  # of the layer's arithmetic


def in_parts(
    s: Scheduler,
    weight: Value,
    finish: Finish,
    order: Order,
    launch: Callable[[Part, Finish], View],
) -> View:
    """Each step adds the sums of the one before it to its own. The last one finishes them."""
    *others, last = _parts(s, weight)
    earlier = None
    for part in others:
        sums = temporary(DType.float32, finish.home.shape, order)
        earlier = launch(part, _adding(earlier, Finish(lambda _, x: x, sums.dtype, sums)))
    return launch(last, _adding(earlier, finish))


def _parts(s: Scheduler, weight: Value) -> list[Part]:
    """They depend on the weight alone, so that all layers that use it can share its packings."""
    if weight.data is None or weight in s.options.tables:  # tied.py reads a single packing
        return [Part(0, weight.shape[1])]
    channels, target = weight.data.shape[1], s.target
    widest_panel = weight.data[0].nbytes * target.lanes * target.registers // 8
    wanted = widest_panel * _PANELS_IN_CACHE / target.l2_bytes
    size = even_blocks(channels, channels / wanted, 16) if wanted > _TOLERATED else channels
    counts = {first: min(size, channels - first) for first in range(0, channels, size)}
    return [Part(first, count, count / channels) for first, count in counts.items()]


def _adding(earlier: View | None, finish: Finish) -> Finish:
    if earlier is None:
        return finish

    def value(index: Shape, sums: Expr) -> Expr:
        return finish.value(index, sums + loops.load(earlier, index))

    return replace(finish, value=value)
