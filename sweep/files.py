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
from sweep.records import IRON, Peer, folder_of

CONVERSION_CPU_SECONDS = 150
OUT_OF_TIME = f"stopped after {CONVERSION_CPU_SECONDS} CPU seconds"
_HUNG_SECONDS = 3600


@dataclass(frozen=True)
class Job:
    """Fills a folder once. A failure is kept too, and deleting the folder tries again."""

    entry: Entry
    name: str
    write: Callable[[Entry, Path], None]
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
            in_child(self.write, self.entry, folder, timeout=_HUNG_SECONDS, fork=True, log=log)
        except ChildLostError as error:
            raise ChildError(OUT_OF_TIME if "SIGXCPU" in str(error) else str(error)) from None


def answers(entry: Entry) -> Job:
    return Job(entry, "answers", _write_answers)


def onnx_export(entry: Entry) -> Job:
    """The file lies beside the sweep's records, and the sweep may have made it already."""
    return Job(entry, "exported", _export)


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


def _write_answers(entry: Entry, folder: Path) -> None:
    oracle = Oracle(workloads.build(entry))
    oracle.allow_for_rounding()
    oracle.save(folder)


def _export(entry: Entry, _: Path) -> None:
    if Peer.load(entry) is None:
        workload = workloads.build(entry)
        peer.convert(workload, Oracle(workload), folder_of(entry)).save(entry)


def _convert(file_format: Format, entry: Entry, folder: Path) -> None:
    source = file_format.source
    given = [folder_of(entry) / source.file] if source else peer.flat_call(workloads.build(entry))
    limit = round(time.process_time()) + CONVERSION_CPU_SECONDS
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_CPU, (limit, limit + 10))  # SIGXCPU, then SIGKILL
    with torch.no_grad():
        file_format.convert(*given, folder)


def _compile(target: str, entry: Entry, folder: Path) -> None:
    workload = workloads.build(entry)
    arguments = workload.arguments(workload.draw(EXAMPLE_SEED))
    castiron.compile(workload.model, *arguments, target=target).save(folder / IRON)
