"""What `sweep.race` needs: PyTorch's answers, each peer's conversion and castiron's compile."""

import resource
import shutil
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch

import castiron
from benchmarks.engines import Format
from harness import cache, machine
from harness.cli import progress
from harness.machine import version
from harness.process import ChildError, ChildLostError, in_child, parallel_map
from harness.timing import timed
from sweep import peer, workloads
from sweep.catalogue import Entry
from sweep.oracle import EXAMPLE_SEED, Oracle
from sweep.preload import preload
from sweep.records import IRON, folder_of
from sweep.workloads import Workload

CONVERSION_CPU_SECONDS = 150
OUT_OF_TIME = f"stopped after {CONVERSION_CPU_SECONDS} CPU seconds"
_HUNG_SECONDS = 3600


@dataclass(frozen=True)
class Job:
    """Fills a folder once. A failure is kept too, and deleting the folder tries again."""

    entry: Entry
    name: str
    write: Callable[[Workload, Path], None]
    imports: tuple[str, ...] = ()

    @property
    def folder(self) -> Path:
        return folder_of(self.entry) / self.name

    @property
    def failure(self) -> str | None:
        return cache.failure(self.folder)

    def run(self) -> None:
        seconds, _ = timed(lambda: cache.fill(self.folder, self._fill, keep_failure=True))
        progress(f"{self.entry.title}, {self.name}: {self.failure or f'{seconds:.0f} s'}")

    def _fill(self, folder: Path) -> None:
        log = folder_of(self.entry) / f"{self.name.partition('-')[0]}.log"
        log.write_text("")
        try:
            in_child(self._write, folder, timeout=_HUNG_SECONDS, fork=True, log=log)
        except ChildLostError as error:
            raise ChildError(OUT_OF_TIME if "SIGXCPU" in str(error) else str(error)) from None

    def _write(self, folder: Path) -> None:
        self.write(workloads.build(self.entry), folder)


def answers(entry: Entry) -> Job:
    return Job(entry, "answers", _write_answers)


def conversion(entry: Entry, file_format: Format) -> Job:
    name = "-".join([file_format.name, *(str(version(x)) for x in file_format.packages)])
    return Job(entry, name, partial(_convert, file_format), file_format.imports)


def compilations(entries: Sequence[Entry], target: str, reuse: bool) -> dict[Entry, Job]:
    """The files are large, so this deletes those of any other source or target."""
    name = f"iron-{cache.digest(cache.source_digest(), machine.cpu_name(), target)}"
    for entry in entries:
        for folder in folder_of(entry).glob("iron-*"):
            if not reuse or folder.name != name:
                shutil.rmtree(folder)
    return {entry: Job(entry, name, partial(_compile, target)) for entry in entries}


def make(jobs: Sequence[Job]) -> None:
    """Run those that have no folder yet, one on each CPU."""
    if not (jobs := [job for job in jobs if not job.folder.exists()]):
        return
    preload({job.entry.library for job in jobs} | {name for job in jobs for name in job.imports})
    parallel_map(Job.run, jobs)


def _write_answers(workload: Workload, folder: Path) -> None:
    oracle = Oracle(workload)
    oracle.allow_for_rounding()
    oracle.save(folder)


def _convert(file_format: Format, workload: Workload, folder: Path) -> None:
    model, example = peer.flat_call(workload)
    limit = round(time.process_time()) + CONVERSION_CPU_SECONDS
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_CPU, (limit, limit + 10))  # SIGXCPU, then SIGKILL
    with torch.no_grad():
        file_format.convert(model, example, folder)


def _compile(target: str, workload: Workload, folder: Path) -> None:
    arguments = workload.arguments(workload.draw(EXAMPLE_SEED))
    castiron.compile(workload.model, *arguments, target=target).save(folder / IRON)
