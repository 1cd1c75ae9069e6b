"""One model at one batch, in a child process: our program's check, and the racers' turns."""

import contextlib
import fcntl
import io
import os
import signal
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import castiron
from benchmarks.results import flatten
from castiron._cli import main as castiron_command
from castiron._runtime.program import poison
from gpu_check import device, models
from gpu_check.emulation import is_emulated
from gpu_check.manifest import Entry
from gpu_check.results import COMPILED, EAGER, OURS
from harness.timing import time_calls

# In float16 we may have twice the error of eager PyTorch, and never less signal than the floor.
_MARGIN_DECIBELS, _FLOOR_DECIBELS = 6, 20
_FLOAT32_DECIBELS = 80
_PEER_DECIBELS = 10  # a peer counts unless it is plainly broken
_MOST_SECONDS_WITH_GPU = 60  # then the process dies, so that a hang keeps no other waiting


@dataclass(frozen=True)
class _Loaded:
    entry: Entry
    folder: Path
    model: nn.Module
    inputs: list[Tensor]
    answers: list[Tensor]
    racers: dict[str, Callable[[], object]] = field(default_factory=dict)


_loaded: _Loaded


def load(entry: Entry, folder: Path) -> None:
    """Build the model, and find its answers in float32."""
    global _loaded
    # cuDNN would use TF32, and would remember algorithms that it chose on a busy GPU.
    torch.backends.cudnn.enabled = False
    model = models.restored(entry.model, folder).to(device.name())
    inputs = models.inputs(entry, device=device.name())
    _loaded = _Loaded(entry, folder, model, inputs, models.results(entry.model, model, inputs))


def check(precision: str) -> tuple[float, float, list[str]]:
    """Our decibels, the least that would do, and what is wrong."""
    entry, inputs, answers = _loaded.entry, _loaded.inputs, _loaded.answers
    needed = [_FLOAT32_DECIBELS] * len(answers)
    if precision == "float16":
        eager = models.results(entry.model, *models.in_float16(_loaded.model, inputs))
        needed = [
            max(x - _MARGIN_DECIBELS, _FLOOR_DECIBELS) for x in models.decibels(eager, answers)
        ]
    program = castiron.load(_loaded.folder / f"{entry}.iron")
    _loaded.racers[OURS] = lambda: program(*inputs)
    poison(program)
    got = flatten(program(*inputs))
    pairs = list(zip(models.decibels(got, answers), needed, strict=True))
    problems = [f"result {i} has {x:.0f} dB" for i, (x, least) in enumerate(pairs) if x < least]
    # A race between blocks, or a stale address in the graph, shows as other bits.
    if not is_emulated():
        program(*models.inputs(entry, seed=1, device=device.name()))
        if not all(all(map(torch.equal, flatten(program(*inputs)), got)) for _ in range(10)):
            problems.append("the same call gives other bits")
        arrays = flatten(program(*(x.cpu().numpy() for x in inputs)))
        if not all(
            torch.equal(torch.from_numpy(x), y.cpu()) for x, y in zip(arrays, got, strict=True)
        ):
            problems.append("NumPy arrays give other bits than tensors")
    return *min(pairs, key=lambda pair: pair[0] - pair[1]), problems


def profile() -> str:
    """Each layer's time, and how long a call keeps the host before the GPU has to finish."""
    command = ["profile", str(_loaded.folder / f"{_loaded.entry}.iron"), "--seconds", "0.2"]
    with _gpu_to_itself(), contextlib.redirect_stdout(io.StringIO()) as text:
        if castiron_command(command):
            raise RuntimeError("`castiron profile` fails")
        seconds = min(_launch_seconds() for _ in range(5))
    return f"{text.getvalue()}A call with device tensors returns after {seconds * 1e3:.3f} ms.\n"


def enter_eager(layout: str) -> None:
    _enter(layout, *models.in_float16(_loaded.model, _loaded.inputs, layout == EAGER[1]))


def enter_compiled(niceness: int) -> None:
    """It compiles beside other processes, and has the GPU to itself while its kernels are tuned."""

    def inductor(graph: torch.fx.GraphModule, example: list[Tensor]) -> Callable[..., Any]:
        compiled = torch._dynamo.lookup_backend("eager" if is_emulated() else "inductor")
        run, is_tuned = compiled(graph, example), False

        def call(*arguments: Tensor) -> Any:
            nonlocal is_tuned
            if is_tuned:
                return run(*arguments)
            is_tuned = True
            with _gpu_to_itself():
                return run(*arguments)

        return call

    os.nice(niceness)
    _use_cudnn()
    model, inputs = models.in_float16(_loaded.model, _loaded.inputs, channels_last=True)
    compiled = torch.compile(model, backend=inductor, dynamic=False)
    for _ in range(2):  # a model that caches something in its first call is compiled again
        models.results(_loaded.entry.model, compiled, inputs)
    _enter(COMPILED, compiled, inputs)


def turn(racer: str, seconds: float) -> list[float]:
    """The time of each call, until the GPU has finished it."""
    call = _loaded.racers[racer]
    return time_calls(lambda: (call(), device.synchronize()), seconds)


def _enter(racer: str, model: nn.Module, inputs: list[Tensor]) -> None:
    _use_cudnn()
    with _gpu_to_itself():
        call = device.as_graph(lambda: models.results(_loaded.entry.model, model, inputs))
        found = min(models.decibels(call(), _loaded.answers))
    if found < _PEER_DECIBELS:
        raise ValueError(f"its answer is wrong, at {found:.0f} dB")
    _loaded.racers[racer] = call


def _use_cudnn() -> None:
    torch.backends.cudnn.enabled = torch.backends.cudnn.benchmark = True


def _launch_seconds() -> float:
    device.synchronize()
    start = time.perf_counter()
    _loaded.racers[OURS]()
    return time.perf_counter() - start


@contextlib.contextmanager
def _gpu_to_itself() -> Iterator[None]:
    """Timings that choose algorithms would be noise if another process used the GPU meanwhile."""
    if signal.getitimer(signal.ITIMER_REAL)[0]:  # it has it already
        yield
        return
    with (_loaded.folder / "gpu.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        signal.setitimer(signal.ITIMER_REAL, _MOST_SECONDS_WITH_GPU * (100 if is_emulated() else 1))
        try:
            yield
            device.synchronize()
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)
