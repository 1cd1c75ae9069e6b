import sys

import pytest
from PIL import Image


@pytest.fixture(autouse=True)
def plain_pillow(monkeypatch):
    if patches := sys.modules.get("ultralytics.utils.patches"):  # it replaces Pillow's function
        monkeypatch.setattr(Image, "open", patches._image_open)
