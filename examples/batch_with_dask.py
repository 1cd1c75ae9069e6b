"""Runs a .iron file over the rows of a large .npy file, in several processes, with Dask.

    python examples/batch_with_dask.py model.iron inputs.npy outputs.npy

The model takes one tensor and returns one, each with the batch as its first dimension. A Program
pickles, so Dask can send it to a worker like any other value. Workers need no torch.
"""

import sys

import dask.array as da
import numpy as np

import castiron

ROWS_IN_A_TASK = 256


def predict(rows: np.ndarray, program: castiron.Program) -> np.ndarray:
    return np.concatenate([program(row[None]) for row in rows])


def main(model: str, inputs: str, outputs: str) -> None:
    program = castiron.load(model, threads=1)  # Dask gives each core a worker
    rows = np.load(inputs, mmap_mode="r")
    first = program(rows[:1])
    blocks = da.from_array(rows, chunks=(ROWS_IN_A_TASK, *rows.shape[1:]))
    results = blocks.map_blocks(
        predict,
        program,
        drop_axis=range(1, rows.ndim),
        new_axis=range(1, first.ndim),
        chunks=(blocks.chunks[0], *first.shape[1:]),
        meta=first[:0],
    )
    np.save(outputs, results.compute(scheduler="processes"))


if __name__ == "__main__":
    if len(sys.argv) != 4:
        sys.exit(__doc__)
    try:
        main(*sys.argv[1:])
    except (castiron.Error, OSError, ValueError, EOFError) as error:
        sys.exit(str(error))
