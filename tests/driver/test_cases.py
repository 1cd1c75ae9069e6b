"""Tiny models that each catch one kind of compiler fault."""

import pytest
from cases import CASES
from checking import check


@pytest.mark.parametrize("name", CASES)
def test_case(name):
    model, inputs = CASES[name]()
    check(model, *inputs)
