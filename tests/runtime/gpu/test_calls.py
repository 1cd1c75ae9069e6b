"""Calls to a GPU's build with the host's arrays."""

import gc
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal

import castiron
from castiron._backends.cuda import emulator
from castiron._runtime import registry
from castiron._runtime.opened import open_method
from castiron._runtime.program import from_bundle, poison, time_steps
from castiron._verify.stepping import Stepper

from . import sample
from .device import since
from .sample import INITIAL_STATE, X


def test_a_call_is_one_graph_which_later_calls_replay(program):
    before = emulator.counts()
    for _ in range(4):
        poison(program)
        assert_array_equal(program(X), X * 5)
    done = since(before)
    assert (done.graph_instantiations, done.graph_launches) == (1, 4)
    assert (done.node_updates, done.kernel_launches) == (0, 0)
    assert (done.bytes_to_device, done.bytes_to_host) == (4 * X.nbytes, 4 * X.nbytes)


def test_other_sizes_update_the_same_graph(program):
    before = emulator.counts()
    for size in (3, 0, 1000, 33, 1):
        x = np.arange(size, dtype=np.float32)
        assert_array_equal(program(x), x * 5)
    assert since(before).graph_instantiations == 1


def test_cpu_tensors_give_cpu_tensors(program):
    x = torch.linspace(-1, 1, 600_000).bfloat16()  # uploaded in two pieces
    assert torch.equal(program.method("copy")(x), x)


def test_a_result_whose_size_depends_on_data_copies_only_what_is_used(program):
    x = np.array([4, -1, 0, 9, *[-2] * 96], np.int32)
    before = emulator.counts()
    kept, count = program.method("positives")(x)
    assert (kept.tolist(), count) == ([4, 9], 2)
    assert since(before).bytes_to_host == x.nbytes + 8 + 8


def test_a_loop_replays_its_bodys_graph(program):
    before = emulator.counts()
    assert_array_equal(program.method("double")(X[:4], 10), X[:4] * 1024)
    assert (since(before).graph_instantiations, since(before).graph_launches) == (2, 11)


def test_each_clone_has_its_own_state_and_written_inputs_come_back(program):
    accumulate, x = program.method("accumulate"), np.ones(4, np.float32)
    assert_array_equal(accumulate(x), INITIAL_STATE + 1)
    assert_array_equal(accumulate(x), INITIAL_STATE + 3)
    assert_array_equal(x, 4)
    assert_array_equal(accumulate.clone()(x.copy()), INITIAL_STATE + 4)
    accumulate.reset()
    assert_array_equal(accumulate(x), INITIAL_STATE + 4)


def test_clones_share_weights_run_at_once_and_leave_nothing_behind(driver):
    gc.collect()
    before = emulator.counts()
    program = from_bundle(sample.bundle())
    loaded = emulator.counts()
    clones = [program.clone() for _ in range(3)]
    assert since(loaded).bytes_to_device == 3 * 8  # the state's stored part
    del program
    with ThreadPoolExecutor(3) as pool:
        for result in pool.map(lambda clone: clone(X), clones):
            assert_array_equal(result, X * 5)
    del clones
    assert not any(since(before)[:5])


@pytest.mark.parametrize(
    ("index", "error", "said"),
    [(-1, castiron.RunError, "negative"), (4, castiron.InputError, "too large")],
)
def test_a_kernels_fault_names_its_layer_and_is_cleared(program, index, error, said):
    gather = program.method("gather")
    with pytest.raises(error, match=rf"^gather\.1 \(model\.py:11\): an index is {said}$"):
        gather(np.array([0, index]))
    assert gather(np.array([3, 0])).tolist() == [7, 2]


def test_memory_that_runs_out_in_a_call_is_an_error_that_passes(program):
    copy, x = program.method("copy"), torch.ones(1000).bfloat16()
    gc.collect()
    with emulator.running(emulator.Gpu(memory_bytes=emulator.counts().allocated_bytes + 3000)):
        with pytest.raises(castiron.RunError, match=r"out of memory: .* for an input or output"):
            copy(x)
        assert torch.equal(copy(x[:400]), x[:400])


def test_a_call_that_no_gpu_of_this_size_could_hold_is_refused():
    with emulator.running(emulator.Gpu(memory_bytes=1 << 30)):
        copy = from_bundle(sample.bundle()).method("copy")
        with pytest.raises(castiron.InputError, match=r"needs 4096 MiB .* the GPU has 1024"):
            copy(torch.ones(1 << 20).bfloat16())


def test_a_call_can_be_cancelled(program):
    double, done = program.method("double"), threading.Event()

    def keep_cancelling():
        while not done.wait(0.01):
            double.cancel()

    canceller = threading.Thread(target=keep_cancelling)
    canceller.start()
    try:
        with pytest.raises(castiron.Cancelled):
            double(X[:4], 1 << 40)
    finally:
        done.set()
        canceller.join()
    assert_array_equal(double(X[:4], 1), X[:4] * 2)


def test_a_delegate_runs_between_kernels_outside_our_context(device, monkeypatch):
    def add_one(arrays):
        assert not device.has_context()
        return [arrays[0] + 1]

    monkeypatch.setattr(registry, "loaded", lambda *_: add_one)
    program = from_bundle(sample.bundle(delegate="ours"))
    assert_array_equal(program.method("delegate")(X[:4]), (X[:4] * 2 + 1) * 2)
    assert not device.has_context()


def test_timing_launches_each_kernel_alone(program):
    before = emulator.counts()
    times = time_steps(program, [X])
    assert len(times) == 4
    assert min(times) > 0
    assert (since(before).kernel_launches, since(before).graph_launches) == (3, 0)


def test_stepping_reads_each_steps_result_back(program):
    opened = open_method(program)
    stepper, steps = Stepper(opened), opened.step_map().steps
    seen = [stepper.read(result) for step in stepper.call([X]) for result in steps[step].results]
    assert_array_equal(seen, [X * 2, X * 3, X * 5])
    failing = Stepper(open_method(program.method("gather")))
    assert list(failing.call([np.array([9])])) == [0, 1]
