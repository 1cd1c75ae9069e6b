"""Stopping a call, and using a program from a signal handler."""

import contextlib
import dataclasses
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from checking import check

import castiron
from castiron._format.bundle import Blob
from castiron._runtime.program import from_bundle

from . import sample

ENDLESS = np.array(0)  # Collatz never brings it to 1
ZEROS, ONES = np.zeros(4, np.float32), np.ones(4, np.float32)


@contextlib.contextmanager
def signalled(handler, after=0.05, every=0):
    """By CPU time, so that it strikes inside the call even on a busy machine."""
    previous = signal.signal(signal.SIGVTALRM, handler)
    signal.setitimer(signal.ITIMER_VIRTUAL, after, every)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, previous)


def interrupted(call, *args):
    start = time.thread_time()
    with signalled(signal.default_int_handler), pytest.raises(KeyboardInterrupt):
        call(*args)
    assert time.thread_time() - start < 1


def test_ctrl_c_stops_an_endless_while_loop():
    def count_down(n):
        return torch.while_loop(lambda n: n != 0, lambda n: (n - 2,), (n,))[0]

    program = check(count_down, torch.tensor(4))
    interrupted(program, np.array(3))
    assert program(np.array(6)) == 0


@pytest.mark.parametrize("threads", [1, 3])
def test_ctrl_c_stops_one_long_layer(threads, tmp_path):
    length = torch.export.Dim("length", max=1 << 19)
    attend = torch.nn.functional.scaled_dot_product_attention
    x = torch.randn(1, 1, 50, 16)
    check(lambda x: attend(x, x, x), x, dynamic_shapes=(({2: length},),)).save(tmp_path / "a.iron")
    program = castiron.load(tmp_path / "a.iron", threads)
    before = program(x)
    interrupted(program, torch.randn(1, 1, 1 << 19, 16))
    assert torch.equal(program(x), before)


def test_another_thread_cancels(program):
    collatz = program.method("collatz")
    with ThreadPoolExecutor(1) as pool:
        call = pool.submit(collatz, ENDLESS)
        while not call.done():
            program.cancel()
            time.sleep(0.01)
    assert isinstance(call.exception(), castiron.Cancelled)
    program.cancel()
    assert collatz(np.array(6)) == 8


def test_a_handler_that_returns_lets_the_call_go_on(program):
    seen = []

    def handler(*_):
        seen.append(np.float32(1e-38) / np.float32(2))  # the call flushes denormals
        if len(seen) == 3:
            program.cancel()

    with signalled(handler, every=0.01), pytest.raises(castiron.Cancelled):
        program.method("collatz")(ENDLESS)
    assert len(seen) >= 3
    assert all(seen)


def test_a_handler_resets_after_the_call_that_it_interrupts(program):
    accumulate = program.method("accumulate")
    accumulate(ONES.copy())

    def handler(*_):
        program.reset()
        raise TimeoutError

    with signalled(handler), pytest.raises(TimeoutError):
        program.method("collatz")(ENDLESS)
    assert np.array_equal(accumulate(ONES.copy()), sample.INITIAL_STATE + 1)
    assert np.array_equal(accumulate(ONES.copy()), sample.INITIAL_STATE + 2)


def test_a_handler_calls_the_program_that_it_interrupts():
    program = from_bundle(dataclasses.replace(sample.bundle(), state=Blob(0)), threads=2)
    results = []

    def handler(*_):
        results.append(program(sample.X))
        program.cancel()

    with signalled(handler), pytest.raises(castiron.Cancelled):
        program.method("collatz")(ENDLESS)
    assert np.array_equal(results, [sample.AFFINE_OF_X])


def test_a_handler_is_refused_state_that_is_half_updated(program):
    refusal = pytest.raises(castiron.RunError, match="signal handler")
    with signalled(lambda *_: program.method("accumulate")(ZEROS.copy())), refusal:
        program.method("collatz")(ENDLESS)


def test_handlers_strike_anywhere_in_short_calls(program):
    positives, results = program.method("positives"), []

    def handler(*_):
        program.reset()
        results.append(positives(np.array([7], np.int32)).tolist())

    with signalled(handler, 0.001, 0.001):
        while len(results) < 100:
            assert positives(np.array([0, 5, 0, 6], np.int32)).tolist() == [[1, 3], [5, 6]]
    assert all(result == [[0], [7]] for result in results)
