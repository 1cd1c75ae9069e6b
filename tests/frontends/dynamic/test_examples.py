"""The examples with dynamic sizes, made small. Compiling checks them against PyTorch."""

import os
import re
import runpy
import sys
from pathlib import Path
from unittest import mock

import pytest

from castiron._reference.answers import TOLERANCE

EXAMPLES = Path(__file__).parents[3] / "examples"


@pytest.fixture
def run(monkeypatch, tmp_path, capsys):
    def printed(name, *arguments):
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr(sys, "argv", [name, *arguments])
        with mock.patch.dict(os.environ):
            runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        return capsys.readouterr().out

    return printed


@pytest.mark.slow
def test_pose_finds_some_and_none(run):
    printed = run("pose.py", "--side", "96")
    assert re.search(r"Score above 0.25: [1-9]\d* found", printed)
    assert "Score above 1.0: 0 found" in printed


@pytest.mark.slow
def test_sliding_windows_with_a_smaller_last_batch(run):
    printed = run("segment_volume.py", "--window", "16")
    assert float(re.search(r"Error against PyTorch: (\S+)", printed)[1]) <= TOLERANCE
