"""A file's builds share their weights, and one for older CPUs costs the best one nothing."""

import numpy as np
import pytest
import torch
from torch import nn

import castiron
from castiron._backends.cpu import targets
from castiron._driver import pipeline

X = torch.randn(1, 3, 32, 32, generator=torch.Generator().manual_seed(0))


def built(monkeypatch, names, **options):
    """Each target's code. The compile checks them all."""
    torch.manual_seed(0)
    convolutions = nn.Conv2d(3, 128, 3, 2, 1), nn.Conv2d(128, 256, 3, padding=1)
    model = nn.Sequential(*convolutions, nn.Flatten(2), nn.Linear(256, 128)).eval()
    found, run = [], pipeline.run
    with monkeypatch.context() as patched:
        patched.setattr(pipeline, "run", lambda job, chosen: run(job, chosen, found.append))
        castiron.compile(model, (X,), target=names, **options)
    return found


@pytest.mark.parametrize(
    "options",
    [
        {"quantize": "int8", "calibration": [(X,)]},
        {"quantize": "int8-dynamic", "precision": "float16"},
    ],
    ids=["int8", "int8-dynamic and float16"],
)
def test_adding_avx2_leaves_the_vnni_build_as_it_was(monkeypatch, options):
    (alone,) = built(monkeypatch, ["x86_64-v4+vnni"], verify=False, **options)
    first, _ = built(monkeypatch, ["x86_64-v3", "x86_64-v4+vnni"], **options)
    assert first.sources == alone.sources
    for (_, got), (_, want) in zip(first.weights.pieces, alone.weights.pieces, strict=True):
        np.testing.assert_array_equal(got, want)


def test_each_architecture_has_a_leading_target():
    chosen = targets.resolve(["aarch64", "x86_64-v3", "aarch64+dotprod", "x86_64-v3+vnni"])
    assert [x.name for x in targets.leading(chosen)] == ["x86_64-v3+vnni", "aarch64+dotprod"]
