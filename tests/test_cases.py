"""The small models in shared/cases.py, which sits beside the repository."""

import runpy
from pathlib import Path

import pytest
from checking import check

CASES = runpy.run_path(str(Path(__file__).parents[2] / "shared" / "cases.py"))["CASES"]


@pytest.mark.parametrize("name", CASES)
def test_case(name):
    model, inputs = CASES[name]()
    check(model, *inputs)
