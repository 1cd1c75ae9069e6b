"""A file that is not a model which castiron takes is named for what it is."""

import io
import os
import pickle
import tarfile
import zipfile

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

import castiron
from castiron._frontends.kinds import Kind, kind_of

MODEL = nn.Linear(3, 2).eval()


def written(write):
    write(file := io.BytesIO())
    return file.getvalue()


def zipped(file, *names):
    with zipfile.ZipFile(file, "w") as archive:
        for name in names:
            archive.writestr(name, "{}")


def tarred(file):
    with tarfile.open(fileobj=file, mode="w") as archive:
        archive.addfile(tarfile.TarInfo("model.onnx"))


FILES = {
    "a state dict": written(lambda f: torch.save({"epoch": 3, "net": MODEL.state_dict()}, f)),
    "a pickled module": written(lambda f: torch.save(MODEL, f)),
    "before PyTorch 1.6": written(
        lambda f: torch.save(MODEL, f, _use_new_zipfile_serialization=False)
    ),
    "a pickle": pickle.dumps([1]),
    "a safetensors file.*hf:OWNER/NAME": safetensors.torch.save(MODEL.state_dict()),
    "a GGUF file.*hf:OWNER/NAME": b"GGUF\3\0\0\0" + bytes(16),
    "a TFLite model.*ONNX": b"\x1c\0\0\0TFL3" + bytes(16),
    "an ExecuTorch program": b"\x1c\0\0\0ET12" + bytes(16),
    "a Keras model": written(lambda f: zipped(f, "config.json", "model.weights.h5")),
    "a zip archive. Unpack": written(lambda f: zipped(f, "models/model.onnx")),
    "an archive. Unpack": written(tarred),
    "NumPy arrays": written(lambda f: np.savez(f, x=np.ones(2))),
    "a NumPy array": written(lambda f: np.save(f, np.ones(2))),
    "an OpenVINO model": b'<?xml version="1.0"?>\n<net name="m" version="11">',
    "git lfs pull": b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n",
    "a web page": b"\n<!DOCTYPE html>\n<html>",
}


@pytest.mark.parametrize("message", FILES)
def test_contents_decide_and_not_the_name(message, tmp_path):
    (path := tmp_path / "model.pt2").write_bytes(FILES[message])
    with pytest.raises(castiron.CompileError, match=message):
        castiron.compile(path)


def test_safetensors_beside_a_config_point_to_their_folder(tmp_path):
    safetensors.torch.save_file(MODEL.state_dict(), path := tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text("{}")
    with pytest.raises(castiron.CompileError, match=f"Compile its folder, {tmp_path},"):
        castiron.compile(path)


def test_a_compiled_file_and_a_loaded_state_dict_are_named(tmp_path):
    castiron.compile(MODEL, (torch.ones(1, 3),)).save(path := tmp_path / "model.iron")
    with pytest.raises(castiron.CompileError, match="already compiled"):
        castiron.compile(path)
    for weights in (MODEL.state_dict(), {"epoch": 3, "net": MODEL.state_dict()}):
        with pytest.raises(castiron.CompileError, match="a state dict"):
            castiron.compile(weights, (torch.ones(1, 3),))


def test_a_pipe_is_refused_without_waiting_for_it(tmp_path):
    os.mkfifo(path := tmp_path / "model.onnx")
    with pytest.raises(castiron.CompileError, match="not a regular file"):
        castiron.compile(path)


def test_onnx_is_known_under_any_name(tmp_path):
    torch.onnx.export(MODEL, (torch.ones(1, 3),), path := tmp_path / "model.bin", dynamo=False)
    assert kind_of(path) is Kind.ONNX
