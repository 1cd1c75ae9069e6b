"""Memory becomes resident only as it is used."""

import gc
import mmap
from pathlib import Path

import numpy as np
import torch
from checking import net

import castiron

MB = 1 << 20


def resident():
    gc.collect()
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE


def test_a_cache_takes_memory_as_it_fills_and_gives_it_back(tmp_path):
    def forward(self, places, rows):
        old = self.cache[:, places] + self.calls
        self.cache.index_copy_(1, places, rows)
        self.calls.add_(1)
        return old

    # Each head's rows start in a huge page of their own. The counter is stored, and comes second.
    model = net(forward, cache=torch.zeros(32, 2048, 256), calls=torch.ones(()))
    rows = torch.ones(32, 4, 256)
    castiron.compile(model, (torch.arange(4), rows), verify=False).save(tmp_path / "cache.iron")
    assert (tmp_path / "cache.iron").stat().st_size < MB

    def fill(program, start):
        return np.unique(program(np.arange(start, start + 4), rows.numpy())).tolist()

    before = resident()
    program = castiron.load(tmp_path / "cache.iron", threads=1)
    clone = program.clone()
    program.reset()
    assert [fill(program, 0), fill(program, 0), fill(clone, 0)] == [[1], [3], [1]]
    assert resident() - before < 8 * MB
    for start in range(4, 2048, 4):
        fill(program, start)
    assert resident() - before > 56 * MB
    program.reset()
    assert resident() - before < 8 * MB
    assert [fill(program, 0), fill(program, 1000), fill(program, 2044)] == [[1], [2], [3]]
