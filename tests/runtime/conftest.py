from pathlib import Path

import numpy as np
import pytest

import castiron
from castiron._format.bundle import Blob
from castiron._runtime.program import from_bundle

from . import sample


@pytest.fixture
def program() -> castiron.Program:
    return from_bundle(sample.bundle(), threads=2)


@pytest.fixture
def path(tmp_path: Path, program: castiron.Program) -> Path:
    program.save(tmp_path / "sample.iron")
    return tmp_path / "sample.iron"


@pytest.fixture
def large_path(tmp_path: Path) -> Path:
    """A file that three threads will read."""
    weights = np.arange(4_500_001, dtype=np.float32)
    bundle = sample.bundle(weights=Blob(weights.nbytes, ((0, weights),)))
    from_bundle(bundle).save(tmp_path / "large.iron")
    return tmp_path / "large.iron"
