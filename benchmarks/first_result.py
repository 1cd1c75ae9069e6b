"""A whole process that loads one model and calls it once. It imports NumPy and one engine.

Arguments: the engine, its file, threads, a folder of `input-N.npy`, and perhaps a cache folder.
"""

import sys
import time
from pathlib import Path

import numpy as np

from benchmarks.engines import ENGINES
from benchmarks.results import flatten


def main(engine: str, path: str, threads: str, scratch: str, cache: str = "") -> None:
    inputs = [np.load(file) for file in sorted(Path(scratch).glob("input-*.npy"))]
    options = {"cache": Path(cache)} if cache else {}
    run = ENGINES[engine].load(Path(path), int(threads), **options)
    result = run(*inputs)
    # The monotonic clock is the same in every process.
    measured = np.array([time.monotonic(), peak_resident_bytes()])
    np.savez(Path(scratch, "result.npz"), measured, *flatten(result))


def peak_resident_bytes() -> int:
    # Not getrusage, whose peak starts from that of the parent process.
    return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024


if __name__ == "__main__":
    main(*sys.argv[1:])
