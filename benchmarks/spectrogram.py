"""Time a log-mel front end against PyTorch's, and check that the two agree."""

import argparse
import statistics
import sys
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn

import castiron
from benchmarks.options import add_timing_options
from harness.cli import add_output_options, progress, publish
from harness.machine import describe, pick_cpus
from harness.markdown import table
from harness.process import Worker
from harness.timing import rounds, time_calls

_TURN_SECONDS = 0.04


@dataclass(frozen=True)
class Case:
    points: int
    hop: int
    mels: int
    rate: int
    seconds: int

    def __str__(self) -> str:
        return f"{self.points}/{self.hop}, {self.mels} mels, {self.seconds} s at {self.rate} Hz"


CASES = (
    Case(400, 160, 80, 16000, 30),  # Whisper's
    Case(400, 160, 80, 16000, 1),
    Case(512, 160, 80, 16000, 10),
    Case(1024, 256, 80, 22050, 10),
    Case(2048, 512, 128, 44100, 10),
)


@dataclass(frozen=True)
class Row:
    case: Case
    threads: int
    pytorch_ms: float
    castiron_ms: float

    def cells(self) -> list[object]:
        figures = (self.pytorch_ms, self.castiron_ms)
        speed_up = f"{self.pytorch_ms / self.castiron_ms:.2f}"
        return [self.case, self.threads, *(f"{x:.3f}" for x in figures), speed_up]


class LogMel(nn.Module):
    def __init__(self, case: Case) -> None:
        super().__init__()
        self.case = case
        self.window = nn.Buffer(torch.hann_window(case.points))
        mels = torch.linspace(0, case.rate / 2, case.points // 2 + 1).div(700).log1p()
        places = mels * (case.mels + 1) / mels[-1] - torch.arange(1, case.mels + 1)[:, None]
        self.filters = nn.Buffer((1 - places.abs()).relu())

    def forward(self, wave: Tensor) -> Tensor:
        case = self.case
        spectrum = torch.stft(wave, case.points, case.hop, window=self.window, return_complex=True)
        levels = (self.filters @ spectrum[..., :-1].abs() ** 2).clamp(min=1e-10).log10()
        return (torch.maximum(levels, levels.max() - 8) + 4) / 4


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.spectrogram", description=__doc__)
    add_timing_options(parser, seconds=2)
    add_output_options(parser)
    options = parser.parse_args()
    torch.set_num_threads(1)  # a pool of threads would not survive the workers' fork
    rows = list(_measure(options))
    setup = describe("native", ["castiron", "torch"])
    header = ["front end", "threads", "PyTorch", "castiron", "speed-up"]
    parts = [setup, "Median milliseconds.", table(header, [row.cells() for row in rows])]
    publish(options, parts, vars(setup) | {"rows": rows})
    return 0


def _wave(case: Case) -> Tensor:
    return torch.randn(1, case.rate * case.seconds, generator=torch.Generator().manual_seed(0))


def _measure(options: argparse.Namespace) -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "model.iron"
        for case in CASES:
            progress(f"{case}: compiling")
            castiron.compile(LogMel(case).eval(), (_wave(case),)).save(path)  # which checks it
            for threads in options.threads:
                yield Row(case, threads, *_race(case, path, threads, options.seconds))


def _race(case: Case, path: Path, threads: int, seconds: float) -> list[float]:
    start = partial(Worker, fork=True, cpus=pick_cpus(threads))
    with start() as theirs, start() as ours:
        theirs.call(_load, case, None, threads)
        ours.call(_load, case, path, threads)
        times: dict[Worker, list[float]] = {theirs: [], ours: []}
        for order in rounds(times, 3, seconds):
            for worker in order:
                times[worker] += worker.call(_take_turn)
    return [statistics.median(taken) * 1e3 for taken in times.values()]


_loaded: list[Callable[[], object]] = []  # in a worker


def _load(case: Case, path: Path | None, threads: int) -> None:
    torch.set_grad_enabled(False)
    torch.set_num_threads(1 if path else threads)
    _loaded.append(partial(castiron.load(path, threads) if path else LogMel(case), _wave(case)))


def _take_turn() -> list[float]:
    return time_calls(_loaded[0], _TURN_SECONDS)


if __name__ == "__main__":
    sys.exit(main())
