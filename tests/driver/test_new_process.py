"""What shows only in a process that has imported nothing yet, or whose output is redirected."""

import subprocess
import sys

import numpy as np
import pytest
import torch

import castiron


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, x = tmp_path_factory.mktemp("process"), torch.randn(2, 4)
    exported = torch.export.export(torch.nn.ReLU().eval(), (x,))
    torch.export.save(exported, folder / "model.pt2")
    castiron.compile(exported, verify=False).save(folder / "model.iron")
    np.save(folder / "x.npy", x.numpy())
    return folder


def shell(command, folder):
    script = f'"$0" -m castiron {command}'
    return subprocess.check_output(["sh", "-c", script, sys.executable], cwd=folder, text=True)


@pytest.mark.slow
def test_verify_takes_input_files(folder):
    assert "the same as PyTorch's" in shell("verify model.iron model.pt2 x.npy", folder)


def test_a_file_sent_to_a_log_is_added_to_it(folder):
    (folder / "log").write_text("earlier\n")
    shell("profile model.iron --seconds 0 --trace /dev/stdout >> log", folder)
    assert (folder / "log").read_text().startswith('earlier\n{"traceEvents"')
