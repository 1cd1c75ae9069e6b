"""How the runtime runs a method: sizes, branches, faults, state and floating-point modes."""

import numpy as np
import pytest

import castiron
from castiron._runtime.program import describe, from_bundle, poison, run_ports, time_steps

from . import sample


def gather_inputs(*indices):
    return np.array(indices, np.int64), np.full(len(indices), 0.5, np.float32)


@pytest.mark.parametrize("count", [0, 1, 7, 1000, 3])
def test_an_output_takes_its_size_from_the_inputs(program, count):
    index, bias = gather_inputs(*np.arange(count) % 4)
    y = program.method("gather")(index, bias)
    np.testing.assert_array_equal(y, sample.SCALE[index] + bias, strict=True)


def test_a_size_beyond_its_bounds_is_an_input_error(program):
    with pytest.raises(castiron.InputError) as caught:
        program.method("gather")(*gather_inputs(*[0] * 1001))
    assert str(caught.value) == "input 'index' needs shape [n=0..1000], got [1001]"
    with pytest.raises(castiron.InputError, match=r"needs shape \[1\.\.8\], got \[0\]"):
        program.method("positives")(np.zeros(0, np.int32))
    with pytest.raises(castiron.InputError, match=r"needs shape \[1\.\.8\], got \[2, 2\]"):
        program.method("positives")(np.zeros((2, 2), np.int32))


def test_a_fault_while_binding_is_an_input_error(program):
    with pytest.raises(castiron.InputError) as caught:
        program.method("gather")(np.zeros(3, np.int64), np.zeros(2, np.float32))
    assert str(caught.value) == "index and bias must be equally long; got 'index' [3], 'bias' [2]"


def test_an_output_takes_its_size_from_the_data(program):
    positives = program.method("positives")
    for x in ([0, 5, -1, 7, 0], [-1], [1, 2, 3]):
        x = np.array(x, np.int32)
        np.testing.assert_array_equal(positives(x), [np.flatnonzero(x > 0), x[x > 0]])


@pytest.mark.parametrize(("n", "moves"), [(1, 0), (6, 8), (27, 111)])
def test_steps_branch_and_loop(program, n, moves):
    assert program.method("collatz")(np.array(n)) == moves


@pytest.mark.parametrize("threads", [1, 2, 5])
def test_the_lowest_tasks_fault_is_reported_with_its_layer(threads):
    gather = from_bundle(sample.bundle(), threads).method("gather")
    inputs = gather_inputs(*[0] * 499, 4, *[-1] * 500)
    for _ in range(200):
        with pytest.raises(castiron.RunError) as caught:
            gather(*inputs)
        assert str(caught.value) == "gather.0 (model.py:10): an index is too large"
    np.testing.assert_array_equal(gather(*gather_inputs(1, 2)), [2.5, 3.5])


@pytest.mark.parametrize(
    ("how", "reason"),
    [
        (0, "an unknown fault"),
        (1, "branched out"),
        (2, "out of bounds to 'y'"),
        (3, "cannot count"),
    ],
)
def test_code_that_breaks_the_interface_is_a_run_error(program, how, reason):
    with pytest.raises(castiron.RunError, match=reason):
        program.method("misbehave")(np.array(how))


def test_state_persists_until_reset_and_clones_have_their_own(program):
    def add_ones(accumulate):
        return accumulate(np.ones(4, np.float32)) - sample.INITIAL_STATE

    accumulate = program.method("accumulate")
    np.testing.assert_array_equal(add_ones(accumulate), 1)
    np.testing.assert_array_equal(add_ones(accumulate.clone()), 1)
    np.testing.assert_array_equal(add_ones(program.method("accumulate")), 2)
    program.reset()
    np.testing.assert_array_equal(add_ones(accumulate), 1)


@pytest.mark.parametrize("strict_math", [False, True])
def test_denormals_flush_on_every_thread_unless_strict(strict_math):
    halve = from_bundle(sample.bundle(strict_math=strict_math), threads=2).method("halve")
    smallest_normal = np.full(2, np.finfo(np.float32).tiny)
    y = halve(smallest_normal, np.zeros(2, np.int64))
    assert y.view(np.uint32).tolist() == [0x400000 * strict_math] * 2
    assert (smallest_normal / 2).view(np.uint32).tolist() == [0x400000] * 2  # the caller's mode


def test_poison_fills_arena_and_scratch_which_are_aligned(program):
    assert program.method("peek")().tolist() == [0, 0, 0]
    poison(program)
    assert program.method("peek")().tolist() == [255, 255, 0]
    np.testing.assert_array_equal(program(sample.X), sample.AFFINE_OF_X)


def test_only_the_steps_that_ran_are_given_time(program):
    seconds = time_steps(program, [np.array(1 << 40)], "collatz")
    assert len(seconds) == len(describe(program).routines[3].layers) == 5
    assert sum(seconds[:4]) > 0
    assert seconds[4] == 0  # a power of two is never tripled


def test_flat_ports_are_counted(program):
    [y] = run_ports(program, gather_inputs(3), "gather")
    assert y.tolist() == [4.5]
    with pytest.raises(castiron.InputError, match="gather takes the inputs 'index', 'bias'; got 0"):
        run_ports(program, [], "gather")
