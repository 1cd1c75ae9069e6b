"""How large a step's tasks are. That never depends on the number of threads."""

# About what a task of a large step takes. Waiting for the last one costs that much.
TASK_CYCLES = 16_000

_CORES = 16  # to plan for
_START_CYCLES = 100  # to claim a task and find its place
_BARRIER_CYCLES = 6_000  # to hand out a step's tasks, and learn that all are done
_WORTH_CUTTING = 1.04


def span(tasks: int, cycles: float) -> float:
    """The cycles that many cores need for so many tasks, of `cycles` each."""
    return -(-tasks // _CORES) * (cycles + _START_CYCLES) + _BARRIER_CYCLES * (tasks > 1)


def for_many_cores(count: int, block: int, unit: int, unit_cycles: float, others: int = 1) -> int:
    """Make a `block` of `count` items smaller, in whole units, if it would leave cores idle.

    Each block is `others` tasks, in each of which a unit takes `unit_cycles`.
    """
    units, most = -(-count // unit), -(-min(block, count) // unit)
    if most <= 1:
        return block
    fewest = -(-units // most)
    sizes = {-(-units // blocks) for blocks in range(fewest + 1, fewest + 4 * _CORES)} | {most}
    spans = {size: span(others * -(-units // size), size * unit_cycles) for size in sizes}
    enough = _WORTH_CUTTING * min(spans.values())
    chosen = max(size for size in sizes if spans[size] <= enough)
    return block if chosen == most else chosen * unit
