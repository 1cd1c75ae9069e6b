"""A GPU's build in a file: which build is chosen, and what is said when none can be."""

import dataclasses
import gc
import pickle
import struct

import numpy as np
import pytest

import castiron
from castiron._backends.cuda import emulator
from castiron._backends.cuda.emulator import Gpu
from castiron._format.bundle import GpuCode
from castiron._format.reader import read_bundle
from castiron._format.sections import blob_of, join_sections, split_sections
from castiron._format.writer import write_bundle
from castiron._runtime import gpu, library
from castiron._runtime.instance import check_file
from castiron._runtime.program import describe, from_bundle

from . import sample
from .device import since


@pytest.mark.parametrize("code", [GpuCode((b"one", b"", b"three"), 7), GpuCode((), 0)])
def test_ptx_travels_in_a_section_that_older_runtimes_skip(code):
    file = write_bundle(sample.bundle(with_cpu=True, gpu=code))
    check_file(file)
    assert [build.gpu for build in read_bundle(file).builds] == [code, None]
    assert [x.required for x in split_sections(file) if x.tag == b"PTX "] == [False]


@pytest.mark.parametrize(
    "change",
    [
        {"tag": b"XXXX"},
        {"contents": blob_of(b"\0" * 7)},
        {"contents": blob_of(struct.pack("<II", 1, 0) + b"unended")},
        {"contents": blob_of(struct.pack("<II", 2, 0) + b"one\0")},
        {"contents": blob_of(struct.pack("<II", 1, 0) + b"one\0two\0")},
    ],
)
def test_damaged_ptx_is_refused(change):
    sections = split_sections(write_bundle(sample.bundle()))
    sections = [dataclasses.replace(x, **change) if x.tag == b"PTX " else x for x in sections]
    with pytest.raises(castiron.LoadError, match="damaged: its PTX is not valid"):
        check_file(join_sections(sections))


def test_the_gpu_is_chosen_where_there_is_one(path_for_both):
    with emulator.running(Gpu(devices=2)):
        assert gpu.why_unusable() is None
        first, second = castiron.load(path_for_both), castiron.load(path_for_both, device=1)
        assert pickle.loads(pickle.dumps(second)).device == "cuda:1"
    assert (first.target, first.device, describe(first).threads) == ("cuda", "cuda:0", 1)
    assert second.clone().device == "cuda:1"
    np.testing.assert_array_equal(second(sample.X), sample.X * 5)


@pytest.mark.parametrize(
    ("machine", "said"),
    [
        (Gpu(version=11020), r"CUDA 11\.4 or later, and this one is for 11\.2\. Update"),
        (Gpu(devices=0), "the driver finds none. Check `nvidia-smi`"),
        (Gpu(capability=75), r"capability 8\.0 or more, and GPU 0 \(.*\) has 7\.5\. Use an Ampere"),
        ("/no/such/libcuda.so.1", r"driver, and there is none \(.*No such file.*\)\. Install"),
        (library.PATH, "the library is not a driver"),
    ],
)
def test_without_a_gpu_the_next_build_runs_or_the_error_says_why(
    machine, said, path, path_for_both
):
    with emulator.running(machine) if isinstance(machine, Gpu) else gpu.using_driver(machine):
        program = castiron.load(path_for_both)
        assert (program.target, program.device) == ("baseline", "cpu")
        with pytest.raises(castiron.LoadError, match=f"target cuda needs .*{said}") as error:
            castiron.load(path)
        assert gpu.why_unusable().removeprefix("GPU code ") in str(error.value)
        with pytest.raises(castiron.LoadError, match=f"device 0 was asked for, .*{said}"):
            castiron.load(path_for_both, device=0)


def test_a_device_that_is_asked_for_must_be_there(driver, path_for_both):
    with pytest.raises(castiron.LoadError, match="needs GPU 1, and the driver finds only 1"):
        castiron.load(path_for_both, device=1)
    with pytest.raises(castiron.InputError, match="device must be None or a GPU's number"):
        castiron.load(path_for_both, device="cuda")


def test_a_program_that_cannot_run_is_still_saved_and_described(tmp_path):
    with emulator.running(Gpu(devices=0)):
        program = from_bundle(sample.bundle())
    assert (program.target, program.device, describe(program).target) == (None, None, "cuda")
    with pytest.raises(castiron.LoadError, match="finds none"):
        program(sample.X)
    program.save(tmp_path / "saved.iron")
    with emulator.running():
        assert castiron.load(tmp_path / "saved.iron").device == "cuda:0"


@pytest.mark.parametrize(("room", "purpose"), [(8, "the weights"), (4096, "the arena")])
def test_exhausted_memory_is_an_error_even_with_code_for_the_cpu(room, purpose, path_for_both):
    gc.collect()
    before = emulator.counts()
    with (
        emulator.running(Gpu(memory_bytes=before.allocated_bytes + room)),
        pytest.raises(castiron.LoadError, match=f"out of memory: 1 MiB .* for {purpose}"),
    ):
        castiron.load(path_for_both)
    assert not any(since(before)[:5])


def test_the_drivers_compiler_is_quoted(driver):
    program = from_bundle(sample.bundle(gpu=GpuCode((sample.PTX, b"nonsense"), 0)))
    with pytest.raises(castiron.LoadError, match=r"JIT compilation failed.*says: .*no twin"):
        program(sample.X)
