"""examples/pose.py, given what it cannot take."""

import runpy
import sys
from pathlib import Path
from unittest import mock

import pytest
from PIL import Image

POSE = Path(__file__).parents[2] / "examples" / "pose.py"


@pytest.mark.parametrize(
    ("name", "message"), [("notes.txt", "cannot identify image"), ("icon.png", "32 to 4096 pixels")]
)
def test_an_unsuitable_file_is_one_line(name, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["pose.py", name])
    if patches := sys.modules.get("ultralytics.utils.patches"):  # it replaces Pillow's function
        monkeypatch.setattr(Image, "open", patches._image_open)
    Path("notes.txt").write_text("a person")
    Image.new("RGB", (16, 16)).save("icon.png")
    with mock.patch.dict("os.environ"), pytest.raises(SystemExit, match=message):
        runpy.run_path(str(POSE), run_name="__main__")
