"""examples/classify.py, with and without a network."""

import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import skimage
from PIL import Image

from castiron._answers import TOLERANCE

EXAMPLE = Path(__file__).parents[1] / "examples" / "classify.py"


def classify(folder, *arguments, **environment):
    command = [sys.executable, EXAMPLE, *arguments]
    return subprocess.run(
        command, cwd=folder, env=os.environ | environment, capture_output=True, text=True
    )


def labels_of(done, folder):
    """The labels that a run printed, having checked the rest of its report."""
    assert done.returncode == 0, done.stderr
    assert (folder / "resnet50.iron").is_file()
    assert 0 < float(re.search(r"Error against PyTorch: (\S+)", done.stdout)[1]) <= TOLERANCE
    assert re.search(r"castiron [\d.]+ ms, PyTorch [\d.]+ ms", done.stdout)
    return re.findall(r"^ +[\d.]+% +(.+)$", done.stdout, re.MULTILINE)


def test_the_trained_model_knows_a_cat(tmp_path):
    done = classify(tmp_path)
    assert "trained on ImageNet" in done.stdout
    assert all("cat" in label for label in labels_of(done, tmp_path)[:3])


@pytest.fixture
def no_network(tmp_path):
    """An empty model cache, and a hub at a port of our own that refuses connections."""
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        hub = f"http://127.0.0.1:{closed.getsockname()[1]}"
        yield {"HF_ENDPOINT": hub, "HF_HUB_CACHE": str(tmp_path / "hub"), "no_proxy": "127.0.0.1"}


def test_without_a_network_it_says_so_and_uses_seeded_weights(tmp_path, no_network):
    Image.fromarray(skimage.data.camera()).save(tmp_path / "grey.jpg")
    done = classify(tmp_path, "grey.jpg", **no_network)
    assert "network" in done.stdout and "seeded" in done.stdout and "Retrying" not in done.stderr
    assert "grey.jpg" in done.stdout and len(labels_of(done, tmp_path)) == 5


def test_a_file_that_is_no_picture_is_one_line(tmp_path):
    (tmp_path / "notes.txt").write_text("a cat")
    done = classify(tmp_path, "notes.txt")
    assert done.returncode == 1
    (line,) = done.stderr.splitlines()
    assert "notes.txt" in line
