"""Random programs against PyTorch. `CASTIRON_TEST_PROGRAMS=200` searches further."""

import copy
import os

import pytest
import torch
from checking import assert_same
from random_programs import RandomProgram
from random_steps import MIXES
from stages import TARGETS, bundled, captured, runnable
from steering import cramped

from castiron._runtime.program import from_bundle, poison


@pytest.mark.parametrize("seed", range(int(os.environ.get("CASTIRON_TEST_PROGRAMS", "6"))))
@pytest.mark.parametrize("mix", MIXES)
def test_random_program(mix, seed, monkeypatch):
    drawn = RandomProgram((mix, seed), MIXES[mix])
    model, target = drawn.model(), TARGETS[seed % len(TARGETS)]
    if seed % 2 or mix == "chains":
        (target,) = cramped(monkeypatch, [target])
    ours, theirs = copy.deepcopy(drawn.args), copy.deepcopy(drawn.args)
    try:
        program = from_bundle(bundled(captured(model, *ours), runnable(target)), 1 + seed % 3)
        poison(program)
        with torch.no_grad():
            assert_same((program(*ours), ours), (model(*theirs), theirs))
    except Exception as failure:
        failure.add_note(f"for {target.name}:\n{drawn}")
        raise
