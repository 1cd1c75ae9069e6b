"""Clocks, and the interleaved rounds in which calls are compared."""

import resource
import statistics
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

T = TypeVar("T")

# A call longer than this does not notice cold caches or a pool that has to wake.
_LONG_CALL_SECONDS = 0.15


def cpu_seconds() -> float:
    """Of this process and of its children that have ended, such as the C compiler."""
    usages = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return sum(usage.ru_utime + usage.ru_stime for usage in usages)


def timed(call: Callable[[], T], clock: Callable[[], float] = time.perf_counter) -> tuple[float, T]:
    start = clock()
    result = call()
    return clock() - start, result


def time_calls(call: Callable[[], object], seconds: float) -> list[float]:
    """One turn: each call's time, for about `seconds`. A first call that is short only warms up."""

    def once() -> float:
        start = time.perf_counter()
        call()  # Freeing the result is part of the call.
        return time.perf_counter() - start

    times = [first if (first := once()) > _LONG_CALL_SECONDS else once()]
    while sum(times) < seconds:
        times.append(once())
    return times


def rounds(items: Iterable[T], count: int, seconds: float = 0) -> Iterator[list[T]]:
    """Yield each round's order, for at least `count` rounds and `seconds`.

    A change in the machine's speed then falls on all alike, and none always follows the same one.
    """
    order, deadline = list(items), time.monotonic() + seconds
    while count > 0 or time.monotonic() < deadline:
        yield order
        order, count = order[::-1], count - 1


def medians(
    calls: Sequence[Callable[[], object]], turn_seconds: float, count: int, seconds: float = 0
) -> list[float]:
    """Each call's median seconds, over `rounds` in this process."""
    times: list[list[float]] = [[] for _ in calls]
    for order in rounds(zip(calls, times, strict=True), count, seconds):
        for call, taken in order:
            taken += time_calls(call, turn_seconds)
    return list(map(statistics.median, times))
