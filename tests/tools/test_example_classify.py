"""examples/classify.py, with and without a network."""

import importlib
import re
import runpy
import socket
import sys
from pathlib import Path

import pytest
import skimage
from PIL import Image

from castiron._reference.answers import TOLERANCE


@pytest.fixture
def arguments(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
    if patches := sys.modules.get("ultralytics.utils.patches"):  # it replaces Pillow's function
        monkeypatch.setattr(Image, "open", patches._image_open)
    monkeypatch.setattr(sys, "argv", ["classify.py"])
    return sys.argv


def classify():
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / "classify.py"), run_name="__main__")


def labels_of(printed):
    """The labels that a run printed, having checked the rest of its report."""
    assert Path("resnet50.iron").is_file()
    assert 0 < float(re.search(r"Error against PyTorch: (\S+)", printed)[1]) <= TOLERANCE
    assert re.search(r"castiron [\d.]+ ms, PyTorch [\d.]+ ms", printed)
    return re.findall(r"^ +[\d.]+% +(.+)$", printed, re.MULTILINE)


@pytest.mark.slow
def test_the_trained_model_knows_a_cat(arguments, capsys):
    classify()
    printed = capsys.readouterr().out
    assert "trained on ImageNet" in printed
    assert all("cat" in label for label in labels_of(printed)[:3])


@pytest.fixture
def no_network(tmp_path, monkeypatch):
    """An empty model cache, and a hub at a port of our own that refuses connections."""
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{closed.getsockname()[1]}/{{repo_id}}/{{revision}}/{{filename}}"
        monkeypatch.setattr("huggingface_hub.constants.HUGGINGFACE_CO_URL_TEMPLATE", url)
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield


@pytest.mark.slow
def test_without_a_network_it_uses_seeded_weights(
    arguments, no_network, monkeypatch, capsys, caplog
):
    example = importlib.import_module("examples.classify")
    monkeypatch.setattr(example, "MODEL", "test_resnet.r160_in1k")  # it has four small blocks
    Image.fromarray(skimage.data.camera()).save("grey.jpg")
    arguments.append("grey.jpg")
    example.main()
    printed = capsys.readouterr().out
    assert "network" in printed and "seeded" in printed and "grey.jpg" in printed
    assert len(labels_of(printed)) == 5 and "Retrying" not in caplog.text


def test_a_file_that_is_no_picture_is_one_line(arguments):
    Path("notes.txt").write_text("a cat")
    arguments.append("notes.txt")
    with pytest.raises(SystemExit, match=r"\Aclassify: .*notes\.txt.*\Z"):
        classify()
