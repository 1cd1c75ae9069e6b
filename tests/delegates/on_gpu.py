"""TensorRT runs a BiFPN. That needs a GPU and `tensorrt`, so pytest must be given this file."""

import pytest
from checking import assert_same, eager

import castiron
from castiron._reference.answers import decibels
from castiron.delegates import TensorRT
from delegates.models import BiFPN, level_sizes, levels


@pytest.mark.parametrize("is_dynamic", [False, True])
@pytest.mark.parametrize("precision", ["float32", "float16"])
def test_bifpn(precision, is_dynamic, tmp_path):
    model, path = BiFPN(), tmp_path / "model.iron"
    delegates = [TensorRT(precision=precision, require_full=True)]
    sizes = level_sizes() if is_dynamic else None
    castiron.compile(model, levels(), dynamic_shapes=sizes, delegates=delegates).save(path)
    program = castiron.load(path)
    for inputs in map(levels, (2, 9, 5) if is_dynamic else (4,)):
        got, want = program(*inputs), eager(model, *inputs)
        if precision == "float32":
            assert_same(got, want)
        else:
            assert all(decibels(a.numpy(), b.numpy()) > 40 for a, b in zip(got, want, strict=True))
