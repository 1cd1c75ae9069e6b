"""The wheel, in Windows Python. The checks share one process, since starting it is slow."""

import json
import re
from pathlib import Path

import pytest

from . import wine

SCRIPT = Path(__file__).with_name("on_windows.py")


@pytest.fixture(scope="module")
def endings(once, site, files, runner):
    def fill(folder):
        python = (wine.PYTHON, "-P", SCRIPT, files, runner)
        said = wine.output_of(*python, cwd=folder, PYTHONPATH=wine.path(site))
        (folder / "endings").write_text(said)

    return json.loads((once("checks", fill) / "endings").read_text())


@pytest.mark.parametrize("check", re.findall(r"def (check_\w+)", SCRIPT.read_text()))
def test_on_windows(endings, check):
    assert endings[check] == "passed", endings[check]
