"""The Plan: a method as a list of steps over placed memory."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Protocol

from castiron._format.bundle import Layer
from castiron._ir.graph import Graph, Value
from castiron._ir.sizes import Size
from castiron._lower.memory import Buffer, Memory, View


class Work(Protocol):
    """A `Control`, or what a back end has made of a request."""

    @property
    def tasks(self) -> Size: ...

    @property
    def scratch_bytes(self) -> int: ...

    def memories(self) -> Iterator[Memory]: ...


@dataclass(frozen=True)
class Step:
    work: Work
    layer: Layer
    values: tuple[Value, ...] = ()  # those that it works towards
    is_concurrent: bool = False  # whether it may run beside the step before, and those beside that


@dataclass(frozen=True)
class Plan:
    graph: Graph
    steps: tuple[Step, ...]
    state: tuple[Buffer, ...]
    offsets: Mapping[Buffer, int]  # of the arena's buffers, in bytes
    arena_bytes: int
    live_bytes: int
    working_bytes: Size  # the least that a call writes, by the sizes of its inputs
    views: Mapping[Value, View]  # where each value that is not fused lies

    def __str__(self) -> str:
        lines = [f"arena {self.arena_bytes} bytes, of which at most {self.live_bytes} are alive"]
        for number, step in enumerate(self.steps, 1):
            layer, work = step.layer, step.work
            lines.append(
                f"{number}. {layer.kernel}: {' + '.join(layer.operators)}  # {layer.module}"
            )
            buffers = dict.fromkeys(memory.buffer for memory in work.memories())
            places = (f"{b.space.name}[{self.offsets.get(b, '')}:+{b.bytes}]" for b in buffers)
            lines.append(f"    {work}\n    {work.tasks} tasks over {' '.join(places)}")
        return "\n".join(lines)
