"""examples/pose.py: its letterbox, and what it cannot take."""

import runpy
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from PIL import Image

from benchmarks.yolo import photograph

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


@pytest.mark.parametrize("size", [(120, 200), (333, 91), (40, 33), (96, 96), (32, 4096)])
def test_it_letterboxes_as_ultralytics_does(size):
    with mock.patch.dict("os.environ"):
        letterbox = runpy.run_path(str(POSE))["letterbox"]
    from ultralytics.data.augment import LetterBox

    photo, theirs = photograph(*size), LetterBox((96, 96))
    square, scale, corner = letterbox(torch.from_numpy(photo), 96)
    assert np.abs(255 * square[0].permute(1, 2, 0).numpy() - theirs(image=photo)).max() < 1
    wanted = theirs.get_params({"img": photo})
    assert scale.item() == pytest.approx(wanted["ratio"][0])
    assert corner.tolist() == [wanted["left"], wanted["top"]]
