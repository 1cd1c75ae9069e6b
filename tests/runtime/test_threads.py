"""The pool, and calls from several Python threads and processes."""

import gc
import multiprocessing
import os
import pickle
import resource
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import castiron
from castiron._runtime.program import describe, from_bundle

from . import sample


def trace(program, after):
    """For each task: its scratch, its `previous_task`, and who last wrote to that scratch."""
    return program.method("trace")(np.array(after), np.zeros(len(after), np.int64)).T


def assert_relay_is_right(program, tasks, rounds=50):
    x = np.arange(tasks) ** 2
    y, runs = program.method("relay")(x, np.array(rounds))
    np.testing.assert_array_equal(y, np.roll(x, -rounds) + rounds)
    np.testing.assert_array_equal(runs, rounds)


def test_a_clone_has_its_own_thread_count_in_its_methods_clones_and_pickles():
    program = from_bundle(sample.bundle(), 2)
    clone = program.method("trace").clone(threads=3)
    for each in (clone, clone.method("relay"), clone.clone(), pickle.loads(pickle.dumps(clone))):
        assert describe(each).threads == 3
        assert_relay_is_right(each, 7)
    assert describe(clone).method.name == "trace"
    assert [describe(x).threads for x in (program, program.clone(), clone.clone(1))] == [2, 2, 1]
    for wrong in (0, -1, 1.5, "2", 1 << 40):
        with pytest.raises(castiron.InputError, match="threads must be"):
            program.clone(wrong)


def thread_ids():
    return set(os.listdir("/proc/self/task"))


def wait_for(condition):
    deadline = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)


def start_handshake(executor, program):
    """Returns once the call is inside native code, where it stays until `flags[1]` is set."""
    flags = np.zeros(2, np.int64)
    call = executor.submit(program.method("handshake"), flags)
    wait_for(lambda: flags[0])
    return flags, call


@pytest.mark.parametrize("threads", [1, 2, 3, 4, 5, 32])
def test_each_task_runs_once_and_sees_the_step_before(threads):
    program = from_bundle(sample.bundle(), threads)
    assert describe(program).threads == threads
    for tasks in (1, 2, 3, 4, 5, 7, 31, 1000):
        assert_relay_is_right(program, tasks)


@pytest.mark.parametrize("threads", [1, 2, 5])
def test_previous_task_is_the_last_to_use_the_scratch(threads):
    program = from_bundle(sample.bundle(), threads)
    for _ in range(50):
        scratch, previous, last_writer = trace(program, [-1] * 1000)
        np.testing.assert_array_equal(previous[previous >= 0], last_writer[previous >= 0])
        assert (scratch % 64 == 0).all()
        assert (np.diff(np.unique(scratch)) >= 72).all()


def test_each_worker_runs_its_own_share_in_order(program):
    # Tasks 0 and 4 wait for each other, as do 3 and 7, so nobody is idle while work remains.
    scratch, previous, _ = trace(program, [4, -1, -1, 7, 0, -1, -1, 3])
    assert previous.tolist() == [-1, 0, 1, 2, -1, 4, 5, 6]
    assert scratch[0] < scratch[4]  # the caller is worker 0


def test_an_idle_worker_steals_from_the_far_end(program):
    # The caller is held in task 0 until the other worker has come all the way down to task 1.
    _, previous, _ = trace(program, [1, -1, -1, -1, 0, -1, -1, -1])
    assert previous.tolist() == [-1, 2, 3, 7, -1, 4, 5, 6]


def test_idle_workers_sleep_and_wake_again():
    before = thread_ids()
    program = from_bundle(sample.bundle(), threads=3)
    workers = [Path("/proc/self/task", each, "status") for each in thread_ids() - before]
    assert len(workers) == 2
    assert_relay_is_right(program, 100)

    def activity():
        lines = [line for each in workers for line in each.read_text().splitlines()]
        return [line for line in lines if line.startswith("State") or "ctxt_switches" in line]

    def all_stay_asleep():
        earlier = activity()
        time.sleep(0.2)
        return earlier == activity() and earlier.count("State:\tS (sleeping)") == 2

    wait_for(all_stay_asleep)
    scratch, _, _ = trace(program, [-2] * 3)  # needs all three at once
    assert len(set(scratch)) == 3


def test_threads_end_with_their_program_and_a_clone_outlives_it(path):
    before = thread_ids()
    program = castiron.load(path, threads=4)
    workers = thread_ids() - before
    clone = program.clone()
    del program
    gc.collect()
    assert len(workers) == 3
    wait_for(lambda: not workers & thread_ids())
    np.testing.assert_array_equal(clone(sample.X), sample.AFFINE_OF_X)


def test_the_default_count_follows_affinity(path):
    allowed = os.sched_getaffinity(0)
    assert 1 <= describe(castiron.load(path)).threads <= len(allowed)
    os.sched_setaffinity(0, {min(allowed)})
    try:
        assert describe(castiron.load(path)).threads == 1
    finally:
        os.sched_setaffinity(0, allowed)


@pytest.mark.parametrize("threads", [0, -1, 1025, 2.0, "2"])
def test_a_wrong_count_is_refused(path, threads):
    with pytest.raises(castiron.InputError, match="threads must be None or an integer from 1"):
        castiron.load(path, threads)


def test_a_call_releases_the_gil_and_a_clone_runs_beside_it(program):
    with ThreadPoolExecutor(1) as executor:
        flags, call = start_handshake(executor, program)
        np.testing.assert_array_equal(program.clone()(sample.X), sample.AFFINE_OF_X)
        flags[1] = 1
        assert call.result() == ()


def test_far_more_threads_than_cores_do_not_wait_for_each_other():
    """A step that needed all its workers would need a switch to each."""
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(allowed)})
    try:
        program = from_bundle(sample.bundle(), threads=16)
        before = resource.getrusage(resource.RUSAGE_THREAD)
        assert_relay_is_right(program, tasks=64, rounds=5000)
        after = resource.getrusage(resource.RUSAGE_THREAD)
    finally:
        os.sched_setaffinity(0, allowed)
    assert after.ru_nvcsw + after.ru_nivcsw - before.ru_nvcsw - before.ru_nivcsw < 5000 / 2


def test_calls_on_one_program_take_turns(program):
    together = threading.Barrier(4)

    def hammer(tasks):
        together.wait()
        for _ in range(50):
            assert_relay_is_right(program, tasks)

    with ThreadPoolExecutor(4) as executor:
        assert len(list(executor.map(hammer, [3, 50, 400, 1000]))) == 4


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_child_runs_in_parallel_even_if_forked_during_a_call(program):
    unused = [program.clone()]

    def in_child():
        unused.clear()  # must not wait for threads that the child does not have
        scratch, _, _ = trace(program, [1, 0])
        assert scratch[0] != scratch[1]
        assert_relay_is_right(program, 100)

    child = multiprocessing.get_context("fork").Process(target=in_child, daemon=True)
    with ThreadPoolExecutor(1) as executor:
        flags, _ = start_handshake(executor, program)
        child.start()
        flags[1] = 1
    child.join(60)
    assert child.exitcode == 0
    assert_relay_is_right(program, 100)
