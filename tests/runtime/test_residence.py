"""Memory becomes resident only as it is used."""

import gc
import mmap
from pathlib import Path

import numpy as np
import pytest
import torch
from checking import assert_same, check, net

import castiron

from .native import finished, runner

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
        old = program(np.arange(start, start + 4), rows.numpy())
        return sorted({old.min(), old.max()})  # np.unique would import megabytes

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


def pairwise(self, x):
    """Its arena grows with the square of the length."""
    return (x @ x.T).relu() @ x


def upto(high):
    return {"dynamic_shapes": ({0: torch.export.Dim("points", max=high)},)}


@pytest.fixture(scope="module")
def high_bounds(tmp_path_factory):
    """A verified file whose bounds need 4 TB."""
    path = tmp_path_factory.mktemp("bounds") / "pairwise.iron"
    castiron.compile(net(pairwise), (torch.randn(9, 4),), **upto(1_000_000)).save(path)
    return path


def test_memory_follows_the_size_in_use(high_bounds):
    before, x = resident(), torch.randn(500, 4)
    program = castiron.load(high_bounds, threads=2)
    assert_same(program.clone()(x), pairwise(None, x))
    refusal = r"needs 38\d{5} MiB .* dimension 0 of input 'x' \(points\) is 1000000"
    with pytest.raises(castiron.InputError, match=refusal):
        program(torch.zeros(1_000_000, 4))
    assert_same(program(x), pairwise(None, x))
    assert resident() - before < 64 * MB


def test_a_limit_on_addresses_names_the_dimension(high_bounds):
    command = 'ulimit -v 4000000; exec "$0" --model_path "$1"'
    complaint = finished("sh", "-c", command, runner(sanitized=False), high_bounds).stderr
    assert "dimension 0 of input 'x' (points) is up to 1000000" in complaint


def test_bounds_that_no_process_can_map_are_refused():
    with pytest.raises(castiron.CompileError, match="because points can be 100000000"):
        castiron.compile(net(pairwise), (torch.randn(9, 4),), verify=False, **upto(10**8))


def test_a_result_that_depends_on_data_takes_only_what_it_holds():
    def forward(self, x):
        chosen = x[x > 3]
        return chosen[:, None] - chosen

    check(net(forward), torch.randn(500_000))
