"""Large weights wait on the disk, so that a compile holds few copies of them in memory."""

import re
from pathlib import Path

import numpy as np
import pytest
from llm.small_models import save_model, save_tokenizer

import castiron
from castiron._backends.cpu import build
from castiron._support import spill


def memory(field):
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


@pytest.fixture
def spills_everything(monkeypatch, tmp_path):
    monkeypatch.setattr(spill, "_KEPT_BYTES", 0)
    monkeypatch.setattr(spill, "_FILE_BYTES", 1 << 16)
    monkeypatch.setenv("TMPDIR", str(tmp_path))


def test_arrays_outlive_their_store_and_leave_no_file(spills_everything, tmp_path):
    random = np.random.default_rng(0)
    arrays = [random.normal(size=(n, 601)).T.astype(np.float16) for n in (5, 7, 300, 9, 45, 11)]
    spilled = list(map(spill.SpillStore().put, arrays))
    spill.release()
    for got, want in zip(spilled, arrays, strict=True):
        assert got is not want and got.dtype == want.dtype and np.array_equal(got, want)
    assert not list(tmp_path.iterdir())


def test_without_a_disk_they_stay_in_memory(spills_everything, monkeypatch, tmp_path):
    monkeypatch.setenv("TMPDIR", str(tmp_path / "missing"))
    array = np.ones(10_000)
    assert spill.SpillStore().put(array) is array


@pytest.mark.slow
def test_a_model_and_its_program_are_never_in_memory_together(
    spills_everything, monkeypatch, tmp_path
):
    settings = {"num_hidden_layers": 1, "hidden_size": 1024, "intermediate_size": 8192}
    size = 4 * save_model(tmp_path, "llama", initializer_range=0.02, **settings).num_parameters()
    save_tokenizer(tmp_path)
    schedule, start = build.schedule, []

    def measure_from_here(*arguments):
        """What the stages before leave in memory, as PyTorch's caches, would drown the weights."""
        with_model = memory("VmRSS")
        spill.release()
        assert with_model - memory("VmRSS") > 0.9 * size
        Path("/proc/self/clear_refs").write_text("5")  # it resets the peak
        start.append(memory("VmRSS"))
        return schedule(*arguments)

    monkeypatch.setattr(build, "schedule", measure_from_here)
    castiron.compile(tmp_path, context=8)
    assert 0.9 * size < memory("VmHWM") - start[0] < 1.7 * size
