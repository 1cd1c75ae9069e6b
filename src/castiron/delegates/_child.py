"""Compiles and first runs regions in a child process, where a vendor's crash is only a message."""

import pickle
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from castiron._runtime.registry import describe_failure, loaded
from castiron._support.child_process import ending, run_main, start_stage
from castiron._support.errors import Error
from castiron._support.temporary import temporary_folder
from castiron.delegates._interface import Delegate
from castiron.delegates._region import Region

_LONGEST_FAILURE = 600


@dataclass(frozen=True)
class Trial:
    payload: bytes = b""
    results: Sequence[Sequence[np.ndarray]] = ()  # for each of the region's examples
    failure: str = ""


def try_all(delegate: Delegate, regions: Sequence[Region]) -> list[Trial]:
    """One that no child could make is tried in this process."""
    if not _travels(delegate):
        return [_try(delegate, region) for region in regions]
    trials: list[Trial] = []
    while len(trials) < len(regions):
        trials += _try_until_a_crash(delegate, regions[len(trials) :])
    return trials


def _travels(delegate: Delegate) -> bool:
    try:
        return b"__main__" not in pickle.dumps(delegate)
    except (pickle.PicklingError, AttributeError, TypeError):
        return False


def _try(delegate: Delegate, region: Region) -> Trial:
    try:
        payload = bytes(memoryview(delegate.compile(region)))
        run = loaded(delegate.name, payload, 1)
        return Trial(payload, [list(map(np.array, run(inputs))) for inputs in region.examples])
    except Exception as problem:
        text = str(problem) if isinstance(problem, Error) else describe_failure(problem)
        return Trial(failure=" ".join(text.split())[:_LONGEST_FAILURE])


def _try_until_a_crash(delegate: Delegate, regions: Sequence[Region]) -> list[Trial]:
    with temporary_folder() as folder:
        with (job := Path(folder, "job")).open("wb") as file:
            pickle.dump((delegate, regions), file, pickle.HIGHEST_PROTOCOL)
        status, log = run_main(__name__, job)
        trials = [pickle.loads(x.read_bytes()) for x in sorted(Path(folder).glob("*.trial"))]
    if len(trials) == len(regions):
        return trials
    (verb, cause), last = ending(status), log.strip().rpartition("\n")[2][:_LONGEST_FAILURE]
    return [*trials, Trial(failure=f"{delegate.name} {verb} ({cause}). {last}".strip())]


def main(path: str) -> None:
    job = Path(path)
    with job.open("rb") as file:
        delegate, regions = pickle.load(file)
    for number, region in enumerate(regions):
        start_stage()
        job.write_bytes(pickle.dumps(_try(delegate, region), pickle.HIGHEST_PROTOCOL))
        job.rename(job.with_name(f"{number:09}.trial"))
