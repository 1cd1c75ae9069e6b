"""`castiron compile` on real files."""

import contextlib
import fcntl
import os
import pty
import re
import struct
import subprocess
import sys
import termios
from pathlib import Path

import numpy as np
import pytest
import torch
from checking import assert_same, eager, layers
from torch import nn

import castiron
from castiron._cli import main
from castiron._runtime.program import describe

COMMAND = str(Path(sys.executable).with_name("castiron"))


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(16, 16, 3, padding=1)

    def forward(self, x):
        y = self.conv(x)
        return {"map": y.relu(), "score": y.mean((2, 3))}


@pytest.fixture
def model(tmp_path, monkeypatch):
    """It is in `model.pt2`, in the current folder, with an input that it never saw in `x.npy`."""
    monkeypatch.chdir(tmp_path)
    model, (example, unseen) = TwoHeads().eval(), torch.randn(2, 1, 16, 24, 24)
    torch.export.save(torch.export.export(model, (example,)), "model.pt2")
    np.save("x.npy", unseen)
    return model


def on_a_terminal(*command):
    """Return the exit status, and what the terminal was sent."""
    ours, theirs = pty.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 24, 100, 0, 0))
    with subprocess.Popen(command, stdout=theirs, stderr=theirs) as process:
        os.close(theirs)
        shown = b""
        with contextlib.suppress(OSError):  # how a terminal says that the other end has closed
            while piece := os.read(ours, 4096):
                shown += piece
    os.close(ours)
    return process.returncode, shown.decode()


@pytest.mark.slow
def test_compile_shows_progress_on_a_terminal_and_the_file_runs(model):
    status, shown = on_a_terminal(COMMAND, "compile", "model.pt2", "-o", "model.iron")
    assert status == 0, shown
    assert shown.index("scheduling") < shown.index("compiling") < shown.index("checking")
    assert shown.count("\n") == 1 and shown.rstrip().rpartition("\r")[2].startswith("model.iron: ")

    subprocess.run([COMMAND, "run", "model.iron", "x.npy", "-o", "y.npz"], check=True)
    got = {name: torch.from_numpy(array) for name, array in np.load("y.npz").items()}
    assert_same(got, eager(model, torch.from_numpy(np.load("x.npy"))))


def test_flags_take_effect_and_only_the_summary_is_printed_to_a_pipe(model, capfd):
    flags = "--target generic --outputs score --strict-math"
    assert main(f"compile model.pt2 -o model.iron {flags}".split()) == 0
    out, err = capfd.readouterr()
    assert not out and re.fullmatch(r"model.iron: .* \(generic\) .* against PyTorch\n", err)
    program, x = castiron.load("model.iron"), torch.from_numpy(np.load("x.npy"))
    assert describe(program).target == "generic"
    assert not any("winograd" in layer.kernel for layer in layers(program))
    assert_same(program(x), eager(model, x)["score"])


def with_damaged_weights(data, model):
    at = data.index(model.conv.weight.detach().numpy().tobytes())
    return data[:at] + bytes(64) + data[at + 64 :]


def saved(value, **options):
    torch.save(value, "checkpoint", **options)
    return Path("checkpoint").read_bytes()


BAD_FILES = {
    "missing": (lambda data, model: None, "No such file"),
    "empty": (lambda data, model: b"", "is empty"),
    "truncated": (lambda data, model: data[: len(data) // 2], "truncated"),
    "text": (lambda data, model: b"not a model\n", "not a model that"),
    "damaged graph": (lambda data, model: data.replace(b'"nodes"', b'"n\0des"'), "damaged"),
    "damaged weights": (with_damaged_weights, "damaged"),
    "state_dict": (lambda data, model: saved(model.state_dict()), "checkpoint"),
    "whole module": (lambda data, model: saved(model), "a pickled module"),
}


@pytest.mark.parametrize("kind", BAD_FILES)
def test_a_bad_file_is_one_line_that_says_why(kind, model, capfd):
    spoil, reason = BAD_FILES[kind]
    if (data := spoil(Path("model.pt2").read_bytes(), model)) is not None:
        Path("bad.pt2").write_bytes(data)
    Path("model.iron").write_text("the old file")
    assert main(["compile", "bad.pt2", "-o", "model.iron"]) == 1
    (line,) = capfd.readouterr().err.splitlines()
    assert "bad.pt2" in line and reason in line
    assert Path("model.iron").read_text() == "the old file"
    with pytest.raises(castiron.CompileError, match=reason):
        castiron.compile("bad.pt2")
