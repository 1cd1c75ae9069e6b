"""Estimate how busy a model could keep many cores, from the time of each task on one core."""

import ctypes
import heapq
import tempfile
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

import castiron
from benchmarks.candidates import compile_model
from benchmarks.engines import OURS
from benchmarks.models import MODELS
from benchmarks.options import add_reuse_option, common_parser
from castiron import _runtime
from castiron._runtime.program import describe
from harness import machine
from harness.cli import progress, publish
from harness.markdown import table

_CALLS = 9
_RUNTIME = Path(_runtime.__file__).parent
_METHOD = (
    "An estimate for {cores} cores, not a measurement. *Busy* is the time on one core, over "
    "{cores} times the estimated time. The other shares are lost: to steps of one task, to cores "
    "that wait for a step's last tasks, to work that several cores repeat, and to a barrier of "
    "{barrier:g} µs after each step that is shared. Memory bandwidth and moves between the cores' "
    "caches are left out."
)


@dataclass(frozen=True)
class Step:
    name: str
    in_order: Sequence[float]
    """Each task's seconds, if its worker has just run the task before it."""
    afresh: Sequence[float]
    """The same if it has not, and so finds nothing of use in its scratch."""


@dataclass(frozen=True)
class Estimate:
    """Where the seconds of all cores go."""

    name: str
    tasks: int
    busy: float
    serial: float = 0
    waiting: float = 0
    repeated: float = 0
    barriers: float = 0

    @property
    def parts(self) -> tuple[float, ...]:
        return self.busy, self.serial, self.waiting, self.repeated, self.barriers


def main() -> None:
    parser = common_parser("benchmarks.cores", __doc__)
    parser.add_argument("--cores", type=int, default=16, help="default: 16")
    parser.add_argument("--barrier", type=float, default=2, help="in microseconds (default: 2)")
    parser.add_argument("--steps", action="store_true", help="also list each model's steps")
    add_reuse_option(parser)
    options = parser.parse_args()
    if options.cores < 2 or options.barrier < 0:
        parser.error("--cores must be at least 2, and --barrier at least 0")

    models = {}
    for model in options.models:
        progress(f"{model}: compiling, and timing its tasks")
        with tempfile.TemporaryDirectory() as folder:
            path = compile_model(model, options.target, options.reuse, Path(folder, "model.iron"))
            inputs = [x.numpy() for x in MODELS[model].inputs()]
            steps = time_tasks(castiron.load(path, threads=1), inputs)
        models[model] = [estimate(step, options.cores, options.barrier * 1e-6) for step in steps]

    setup = machine.describe(options.target, [OURS])
    parts = [setup, _METHOD.format_map(vars(options)), models_table(models)]
    for model, steps in models.items() if options.steps else ():
        parts += [f"### {model}", steps_table(steps)]
    assumed = {"cores": options.cores, "barrier_microseconds": options.barrier}
    publish(options, parts, vars(setup) | assumed | {"models": models})


def time_tasks(program: castiron.Program, inputs: list[np.ndarray]) -> list[Step]:
    """Medians over whole calls, so that each step meets the caches as it does in a real one."""
    timer = machine.c_library(Path(__file__).with_name("task_times.c"), _RUNTIME / "cpu.c")
    timer.count_tasks.restype = timer.time_tasks.restype = ctypes.c_int64
    instance, layers = program._instance(), describe(program).routines[0].layers
    outputs, pointer = instance.run(0, inputs), instance.handle.pointer
    expected = [output.tobytes() for output in outputs]
    counts = [timer.count_tasks(pointer, ctypes.c_int64(step)) for step in range(len(layers))]

    seconds = np.empty((_CALLS, 2, sum(counts)))
    for call, afresh in np.ndindex(_CALLS, 2):
        for output in outputs:
            output.fill(0)
        fault = timer.time_tasks(pointer, afresh, seconds[call, afresh].ctypes)
        if fault or [output.tobytes() for output in outputs] != expected:
            raise RuntimeError("the timed tasks do not give the program's own results")
    by_step = np.split(np.median(seconds, axis=0), np.cumsum(counts)[:-1], axis=1)
    return [
        Step(f"{layer.module} {layer.kernel}".strip(), *times.tolist())
        for layer, times in zip(layers, by_step, strict=True)
    ]


def estimate(step: Step, cores: int, barrier: float) -> Estimate:
    """Deal the tasks as the runtime's pool.c does: each core takes its own share from the front,
    and then the next cores' shares from the back."""
    count, alone = len(step.in_order), sum(step.in_order)
    if count <= 1:
        return Estimate(step.name, count, alone, serial=(cores - 1) * alone)
    ends = [-(-count * core // cores) for core in range(cores + 1)]
    shares = [deque(range(ends[core], ends[core + 1])) for core in range(cores)]
    # At the start, a core takes its own first task before another can steal it.
    free = sorted((0.0, not shares[core], core, None) for core in range(cores))
    worked = 0.0
    for _ in range(count):
        clock, _, core, previous = free[0]
        owner = next(x % cores for x in range(core, core + cores) if shares[x % cores])
        task = shares[owner].popleft() if owner == core else shares[owner].pop()
        seconds = step.in_order[task]
        if previous != task - 1:
            seconds = max(seconds, step.afresh[task])
        worked += seconds
        heapq.heapreplace(free, (clock + seconds, False, core, task))
    waiting = cores * max(free)[0] - worked
    return Estimate(step.name, count, alone, 0, waiting, worked - alone, cores * barrier)


def models_table(models: dict[str, list[Estimate]]) -> str:
    header = ["model", "steps", "tasks", "ms on one core"]
    header += ["busy", "serial", "waiting", "repeated", "barriers"]
    rows = []
    for model, steps in models.items():
        parts = np.sum([step.parts for step in steps], axis=0)
        counts = len(steps), sum(step.tasks for step in steps), f"{parts[0] * 1e3:.1f}"
        rows.append([model, *counts, *(f"{part / parts.sum():.0%}" for part in parts)])
    return table(header, rows)


def steps_table(steps: list[Estimate]) -> str:
    alone, together = sum(x.busy for x in steps), sum(sum(x.parts) for x in steps)
    header = ["step", "tasks", "share on one core", "share on all", "busy"]
    rows = [
        [
            f"{number} {step.name}",
            step.tasks,
            f"{step.busy / alone:.1%}",
            f"{sum(step.parts) / together:.1%}",
            f"{step.busy / sum(step.parts):.0%}",
        ]
        for number, step in enumerate(steps)
        if step.busy
    ]
    return table(header, rows)


if __name__ == "__main__":
    main()
