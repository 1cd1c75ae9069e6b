"""`castiron-run --self-test`: it passes a sound file, and fails one whose answers are wrong."""

import dataclasses
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from checking import Function
from torch import nn

import castiron
from castiron._format.bundle import Blob
from castiron._runtime.program import describe, from_bundle

from .native import complaint_of, finished, output_of, runner


@pytest.fixture(autouse=True)
def in_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def passing(source, *args, **options):
    """Compiles to model.iron, checks that it passes, and returns its bundle."""
    program = castiron.compile(source, args or None, **options)
    program.save("model.iron")
    bundle = describe(program).bundle
    assert output_of(runner(), "--self-test").count(" passed: ") == len(bundle.methods)
    return bundle


def save_with_weight(bundle, old, new):
    """Changes the one weight that is `old`, and keeps the checksums right."""
    (build,) = bundle.builds
    weights = build.weights.pieces[0][1].view(old.dtype).copy()
    (place,) = np.flatnonzero(weights == old)
    weights[place] = new
    build = dataclasses.replace(build, weights=Blob(weights.nbytes, ((0, weights),)))
    from_bundle(dataclasses.replace(bundle, builds=(build,))).save("model.iron")


def test_one_wrong_value_among_many_is_found_by_a_small_record():
    offsets = torch.randn(1, 4, 200, 200)
    offsets[0, 2, 100, 100] = 0.125
    scales = torch.tensor([1000.0, 1, 1, 1]).view(4, 1, 1)
    bundle = passing(Function(lambda x: x * scales + offsets), torch.randn(offsets.shape))
    assert len(bundle.attachments["self-test"]) < 4000
    for wrong in (0.25, np.nan):
        save_with_weight(bundle, np.float32(0.125), wrong)
        found = re.search(r"FAILED in call 1: .* (\d+) to (\d+): ", complaint_of("--self-test"))
        assert int(found[1]) <= 100_100 <= int(found[2])


def test_token_ids_a_dynamic_length_and_integer_results():
    table = nn.Embedding(50, 8)
    names = torch.arange(50) + 7000
    model = Function(lambda ids: (table(ids).mean(1), names[ids], (table(ids) > 0).nonzero()))
    length = {"args": ({1: torch.export.Dim("length", min=2, max=4096)},)}
    bundle = passing(model, torch.randint(50, (1, 3000)), dynamic_shapes=length)
    assert len(bundle.attachments["self-test"]) < 8000
    save_with_weight(bundle, np.int64(7010), 7011)
    assert "integers, NaNs or infinities differ" in complaint_of("--self-test")


def test_types_that_numpy_or_c_lacks_and_values_that_are_not_finite():
    def model(half, brain, flag):
        return half * 2, brain.float().log().bfloat16(), ~flag, half[:0], half.double().sum()

    half = torch.tensor([1, -3e-7, 60000]).half()
    passing(Function(model), half, torch.tensor([-1, 0, 2]).bfloat16(), torch.rand(2000) > 0.5)


def test_an_input_that_cannot_be_drawn_at_random_is_kept_whole_if_it_is_small():
    def model(x):
        torch._assert_async((x[1:] > x[:-1]).all(), "x must ascend")
        return x * 2

    passing(Function(model), torch.arange(2000.0))
    castiron.compile(Function(model), (torch.arange(100_000.0),)).save("model.iron")
    assert "forward has no self-test" in complaint_of("--self-test")


def test_a_result_that_ties_decide_is_said_to_be_unchecked():
    passing(Function(lambda x: tuple(x.round().topk(40))), torch.randn(500))
    assert "Ties leave 1 of its 2 results open" in output_of(runner(), "--self-test")


def test_a_loop_is_never_given_inputs_that_could_keep_it_going():
    def steps_to_the_end(links):
        def follow(at):
            return (links.index_select(0, at),)

        return torch.while_loop(lambda at: (at < len(links)).all(), follow, (links[:1] * 0,))[0]

    castiron.compile(Function(steps_to_the_end), (torch.arange(100, 1200),)).save("model.iron")
    assert "forward has no self-test" in complaint_of("--self-test")


def test_a_loop_that_ends_on_seeded_inputs_has_a_self_test():
    def halved(x):
        return torch.while_loop(lambda x: x.abs().max() > 0.1, lambda x: (x / 2,), (x,))[0]

    passing(Function(halved), torch.randn(9))


class Tally(nn.Module):
    def __init__(self, total, step):
        super().__init__()
        self.register_buffer("total", total)
        self.register_buffer("step", torch.tensor([step, 1, 2]))
        self.eval()

    def forward(self, x):
        before = self.total + x
        self.total.add_(self.step)
        x.mul_(2)
        return before


def test_each_method_starts_from_the_initial_state_and_a_second_call_checks_it():
    total = torch.ones(3)
    up = torch.export.export(Tally(total, 0.375), (torch.randn(3),))
    twice = torch.export.export(Function(lambda x: x * 2), (torch.randn(5),))
    bundle = passing({"twice": twice, "up": up, "again": up})
    save_with_weight(bundle, np.float32(0.375), 0.376)
    done = finished(runner(), "--self-test")
    assert (done.returncode, done.stdout.split()[:2]) == (1, ["twice", "passed:"])
    assert "up FAILED in call 2" in done.stderr and "again FAILED in call 2" in done.stderr
    assert output_of(runner(), "--self-test", "--method_name=twice").count("\n") == 1


def test_a_file_that_was_not_verified_says_that_it_has_none():
    castiron.compile(Function(torch.relu), (torch.randn(3),), verify=False).save("model.iron")
    assert "no self-test, as it was compiled with verify=False" in complaint_of("--self-test")


@pytest.mark.parametrize("exported", [False, True])
@pytest.mark.parametrize("count", [12, 3000])
def test_no_value_of_the_example_is_in_the_file(exported, count):
    table = nn.Embedding(60_000, 1)
    model = Function(lambda ids, x, times: table(ids).sum() + x * times)
    args = torch.randint(9000, 60_000, (count,)), torch.rand(count), torch.rand(count).cumsum(0)
    passing(torch.export.export(model, args)) if exported else passing(model, *args)
    first = Path("model.iron").read_bytes()
    others = args[0].flip(0) - 1, args[1] * 2, args[2] + 1
    passing(torch.export.export(model, others)) if exported else passing(model, *others)
    assert Path("model.iron").read_bytes() == first


def test_a_model_that_draws_passes_and_takes_a_seed():
    passing(Function(lambda x: x + torch.randn_like(x)), torch.zeros(50))
    output_of(runner(), "--seed", "9", "--output_file", "drawn.npy")
    (program := castiron.load("model.iron")).seed(9)
    assert np.array_equal(np.load("drawn-0.npy"), program(np.ones(50, np.float32)))
