from pathlib import Path

import pytest

import castiron
from castiron._program import from_bundle

from . import sample


@pytest.fixture
def program() -> castiron.Program:
    return from_bundle(sample.bundle(), threads=2)


@pytest.fixture
def path(tmp_path: Path, program: castiron.Program) -> Path:
    program.save(tmp_path / "sample.iron")
    return tmp_path / "sample.iron"
