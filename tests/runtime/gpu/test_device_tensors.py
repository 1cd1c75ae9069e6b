"""Calls with tensors that are already on the GPU."""

import gc

import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal

import castiron
from castiron._backends.cuda import emulator
from castiron._runtime.program import from_bundle

from .. import sample as cpu_sample
from . import sample
from .device import Array, Device, OldArray, since, torch_on
from .sample import INITIAL_STATE, X


@pytest.fixture
def cuda(device, monkeypatch):
    return torch_on(device, monkeypatch)


def copies(counts):
    return counts.bytes_to_device, counts.bytes_to_host, counts.bytes_within_device


# ---- torch


@pytest.mark.parametrize("on_default_stream", [True, False])
def test_torch_tensors_are_not_copied_or_waited_for(program, device, cuda, on_default_stream):
    cuda.stream = 0 if on_default_stream else device.stream()
    x = cuda.of(torch.from_numpy(X))
    before = emulator.counts()
    y = program(x)
    assert isinstance(y, cuda)
    # The stand-in runs work only when something waits for it.
    assert y.as_subclass(torch.Tensor).tolist() != (X * 5).tolist()
    assert y.tolist() == (X * 5).tolist()
    assert copies(since(before)) == (0, 0, 0)


def test_only_the_kernels_that_touch_a_new_address_are_updated(program, cuda):
    x = cuda.of(torch.from_numpy(X))
    first, before = program(x), emulator.counts()
    second = program(x)
    assert since(before).node_updates == 1
    assert first.tolist() == second.tolist() == (X * 5).tolist()


def test_calls_on_other_streams_and_resets_keep_their_order(program, device, cuda):
    accumulate, results = program.method("accumulate"), []
    for _ in range(2):
        cuda.stream = device.stream()
        results.append(accumulate(cuda.of(torch.ones(4))))
        program(cuda.of(torch.ones(1)))
    accumulate.reset()
    assert_array_equal(accumulate(np.zeros(4, np.float32)), INITIAL_STATE)
    assert_array_equal([y.tolist() for y in results], [INITIAL_STATE + 1, INITIAL_STATE + 2])


def test_the_next_stream_waits_for_the_last(program, device, cuda):
    cuda.stream = device.stream()
    y = program(cuda.of(torch.from_numpy(X)))
    cuda.stream = device.stream()
    total = program.method("sum")(y[:4], y[4:8])  # in another graph, which is not ordered by itself
    assert total.tolist() == (X[:4] * 5 + X[4:8] * 5).tolist()


@pytest.mark.parametrize("part", [slice(0, 4), slice(1, 5), slice(0, 8, 2)], ids=str)
def test_writes_reach_dense_misaligned_and_strided_tensors(program, cuda, part):
    whole, wanted = cuda.of(torch.ones(8)), torch.ones(8)
    version = whole._version
    y = program.method("accumulate")(whole[part])
    wanted[part] = 2
    assert whole.tolist() == wanted.tolist()
    assert whole._version > version
    assert_array_equal(y.tolist(), INITIAL_STATE + 1)


def test_bfloat16_empty_tensors_and_scalars(program, cuda):
    y = program.method("copy")(cuda.of(torch.tensor([1.5, -3]).bfloat16()))
    assert (y.dtype, y.tolist()) == (torch.bfloat16, [1.5, -3])
    assert program(cuda.of(torch.ones(0))).shape == (0,)
    results = [program.method("double")(cuda.of(torch.ones(4)), rounds) for rounds in (3, 1)]
    assert [y.tolist() for y in results] == [[8] * 4, [2] * 4]
    kept, count = program.method("positives")(cuda.of(torch.tensor([4, -1, 9]).int()))
    assert (kept.tolist(), count) == ([4, 9], 2)


def test_host_arrays_mix_in_while_an_earlier_call_has_yet_to_read_its_own(program, cuda):
    a = cuda.of(torch.ones(4))
    results = [program.method("sum")(a, np.full(4, b, np.float32)) for b in (1, 2)]
    assert [y.tolist() for y in results] == [[2] * 4, [3] * 4]


def test_a_call_that_can_fault_waits_to_see(program, cuda):
    with pytest.raises(castiron.RunError, match="an index is negative"):
        program.method("gather")(cuda.of(torch.tensor([-1])))


def test_wrong_tensors_are_refused(program, cuda):
    accumulate = program.method("accumulate")
    for tensor, said in [
        (cuda.of(torch.ones(4).double()), "needs dtype float32, got float64"),
        (cuda.of(torch.ones(5)), r"needs shape \[4\], got \[5\]"),
        (cuda.of(torch.ones(1)).expand(4), "must not be expanded"),
        (torch.ones(4).as_subclass(cuda), "must be on GPU 0, .* not in a GPU's memory"),
    ]:
        with pytest.raises(castiron.InputError, match=said):
            accumulate(tensor)


# ---- Other libraries


@pytest.mark.parametrize("kind", [Array, OldArray])
def test_dlpack_arrays_give_finished_dlpack_arrays(program, device, kind):
    x = kind(device, X)
    before = emulator.counts()
    y = program(program(x))
    assert copies(since(before)) == (X.nbytes, 0, 0)  # the array's own filling
    assert (y.shape, y.dtype) == (X.shape, "float32")
    assert_array_equal(device.from_dlpack(y, np.float32), X * 25)


def test_a_capsule_keeps_a_result_alive_until_it_is_dropped(program, device):
    x = Array(device, X)
    gc.collect()
    before = emulator.counts()
    capsule = program(x).__dlpack__()
    assert since(before).allocations == 1
    del capsule
    assert since(before).allocations == 0


@pytest.mark.parametrize("offset", [0, 4])
def test_writes_reach_a_dlpack_array(program, device, offset):
    x = Array(device, X[:4], offset)
    program.method("accumulate")(x)
    assert_array_equal(x.numpy(), X[:4] * 2)


def test_a_dlpack_result_is_cut_to_its_real_size(program, device):
    kept, count = program.method("positives")(Array(device, np.array([4, -1, 9], np.int32)))
    assert (device.from_dlpack(kept, np.int32).tolist(), count) == ([4, 9], 2)


def test_wrong_dlpack_arrays_are_refused(program, device):
    for array, said in [
        (Array(device, np.ones(4, np.int32)), "needs dtype float32, got int32"),
        (Array(device, X[:4], strides=[2]), "must be contiguous"),
        (Array(device, X[:4], flags=1), "must be writable"),
    ]:
        with pytest.raises(castiron.InputError, match=said):
            program.method("accumulate")(array)


def test_a_written_input_may_not_overlap_another(program, device):
    x = Array(device, X[:4])
    with pytest.raises(
        castiron.InputError, match="'a', so it must not share memory with input 'b'"
    ):
        program.method("sum")(x, x)


def test_an_array_must_be_where_the_program_is():
    with emulator.running(emulator.Gpu(devices=2)) as driver, Device(driver, 1) as other:
        with pytest.raises(castiron.InputError, match=r"'x' must be on GPU 0, .* it is on GPU 1"):
            from_bundle(sample.bundle())(Array(other, X))
        with pytest.raises(castiron.InputError, match=r"'x' is on a GPU, .* runs on the CPU"):
            from_bundle(cpu_sample.bundle())(Array(other, X))
