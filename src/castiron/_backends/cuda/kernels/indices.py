"""Sorts on the GPU, by counting. Larger sorts, `nonzero` and NMS go to the host."""

from dataclasses import replace

from castiron._backends.cpu import work as cpu
from castiron._backends.cpu.kernels import indices
from castiron._backends.cuda.work import OnHost
from castiron._ir.sizes import Shape, Size, product, upper
from castiron._lower import loops
from castiron._lower.loops import Expr, Store, apply, load, number
from castiron._lower.memory import View, row_major, temporary
from castiron._lower.requests import Select, Sort
from castiron._lower.scheduler import Scheduler
from castiron._support.dtypes import DType

_MOST_COMPARISONS = 1 << 28  # each key is compared with every other in its row


def sort(s: Scheduler, request: Sort) -> View:
    keys = request.keys
    length = keys.shape[-1]
    if upper(product(keys.shape) * length) > _MOST_COMPARISONS:
        return on_host(s, (keys,), indices.sort(s, request))
    places = temporary(DType.int64, keys.shape)

    def ranked(index: Shape) -> list[Store]:
        *row, own = index
        key = load(keys, index)

        def comes_first(other: Size) -> Expr:
            rival, is_earlier = load(keys, (*row, other)), apply("lt", number(other), number(own))
            wins = apply("where", is_earlier, apply("le", rival, key), apply("lt", rival, key))
            return loops.cast(wins, DType.int32)

        rank = loops.as_index(loops.reduce("add", length, comes_first), length)
        return [loops.store(places, (*row, rank), number(own))]

    s.loop_over(keys.shape, row_major(len(keys.shape)), ranked)
    return places.slice(len(keys.shape) - 1, 0, request.count)


def select(s: Scheduler, request: Select) -> View:
    return on_host(s, request.operands, indices.select(s, request))


def on_host(s: Scheduler, inputs: tuple[View, ...], result: View) -> View:
    """Moves the CPU's kernel, which is the last step, there."""
    step = s.steps[-1]
    assert isinstance(step.work, cpu.Kernel)
    s.steps[-1] = replace(step, work=OnHost(step.work, inputs, (result,)))
    return result
