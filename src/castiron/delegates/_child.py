"""Compiles and first runs regions in a child process, where a vendor's crash is only a message."""

import os
import pickle
import signal
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from castiron._errors import Error
from castiron.delegates._interface import Delegate, describe_failure
from castiron.delegates._region import Region

_LONGEST_FAILURE = 600


@dataclass(frozen=True)
class Trial:
    payload: bytes = b""
    results: Sequence[Sequence[np.ndarray]] = ()  # for each of the region's examples
    failure: str = ""


def try_all(delegate: Delegate, regions: Sequence[Region]) -> list[Trial]:
    """A class that no child could import is tried in this process."""
    kind = type(delegate)
    if kind.__module__ == "__main__" or "<locals>" in kind.__qualname__:
        return [_try(delegate, region) for region in regions]
    trials: list[Trial] = []
    while len(trials) < len(regions):
        trials += _try_until_a_crash(delegate, regions[len(trials) :])
    return trials


def _try(delegate: Delegate, region: Region) -> Trial:
    try:
        payload = bytes(delegate.compile(region))
        run = delegate.load(payload, 1)
        return Trial(payload, [list(map(np.array, run(inputs))) for inputs in region.examples])
    except Exception as problem:
        text = str(problem) if isinstance(problem, Error) else describe_failure(problem)
        return Trial(failure=" ".join(text.split())[:_LONGEST_FAILURE])


def _try_until_a_crash(delegate: Delegate, regions: Sequence[Region]) -> list[Trial]:
    with tempfile.TemporaryDirectory(prefix="castiron-") as folder:
        with Path(folder, "job").open("wb") as file:
            pickle.dump((delegate, regions), file, pickle.HIGHEST_PROTOCOL)
        done = subprocess.run(
            [sys.executable, "-P", "-c", f"import {__name__} as child; child.main()", folder],
            env={**os.environ, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
            stdin=subprocess.DEVNULL,
            capture_output=True,
        )
        trials = [pickle.loads(x.read_bytes()) for x in sorted(Path(folder).glob("*.trial"))]
    if len(trials) == len(regions):
        return trials
    status = done.returncode
    cause = (signal.strsignal(-status) if status < 0 else None) or f"exit status {status}"
    last = done.stderr.decode(errors="replace").strip().rpartition("\n")[2][:_LONGEST_FAILURE]
    return [*trials, Trial(failure=f"{delegate.name} crashed ({cause}). {last}".strip())]


def main() -> None:
    job = Path(sys.argv[1], "job")
    with job.open("rb") as file:
        delegate, regions = pickle.load(file)
    for number, region in enumerate(regions):
        job.write_bytes(pickle.dumps(_try(delegate, region), pickle.HIGHEST_PROTOCOL))
        job.rename(job.with_name(f"{number:09}.trial"))
