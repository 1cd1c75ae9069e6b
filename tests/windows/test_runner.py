import json
import os
import pty
import shutil
import subprocess

import numpy as np
import pytest

from castiron._cli import main

from . import wine


@pytest.mark.parametrize(
    ("flags", "call"),
    [
        (["--cpu_threads=1"], "first"),
        (["--cpu_threads=3", "--mmap", "--num_executions=2"], "second"),
    ],
)
def test_it_gives_the_bits_that_linux_gives(runner, files, folder, flags, call):
    (folder / "résultat-0.npy").write_text("an earlier run's")
    paths = ["--model_path", files / "modèle.iron", "--inputs", files / "entrée.npy"]
    paths += ["--output_file", "résultat.npy", "--profile", folder / "durées.json"]
    wine.output_of(runner, *paths, *flags, cwd=folder)
    want = np.load(files / "linux.npz")[call]
    assert np.load(folder / "résultat-0.npy").tobytes() == want.tobytes()
    assert sum(json.loads((folder / "durées.json").read_text())["runs"][0]) > 0
    assert sorted(os.listdir(folder)) == ["durées.json", "résultat-0.npy"]


def test_the_self_test_passes_at_a_path_past_windows_usual_limit(runner, files, folder):
    (deep := folder.joinpath(*["très long " * 6 + "nom"] * 5)).mkdir(parents=True)
    model = shutil.copyfile(files / "modèle.iron", deep / "modèle.iron")
    assert " passed: " in wine.output_of(runner, "--model_path", model, "--self-test")


def test_a_device_is_written_to_and_not_replaced(runner, files, folder):
    said = wine.output_of(
        runner, "--model_path", files / "sample.iron", "--profile=NUL", cwd=folder
    )
    assert "'y': float32 [8, 16]\n  0 1.1333" in said
    assert not os.listdir(folder)


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        ("--model_path version-1.iron", "runs only on Linux; compile the model again"),
        ("--model_path 没有é.iron", "没有é.iron: cannot read the file: File not found"),
        ("--model_path .", "it is a directory"),
        ("--model_path NUL", "it is not a regular file"),
        ("--model_path modèle.iron --inputs .", "cannot read the file: Is a directory"),
        ("--model_path modèle.iron --profile .\\MODÈLE.iron", "would overwrite the input"),
        ("--model_path modèle.iron --profile où\\p.json", "où\\p.json: cannot write the file"),
    ],
)
def test_a_refusal_is_one_line(runner, files, flags, complaint):
    done = wine.finished(runner, *flags.split(), cwd=files)
    (line,) = done.stderr.splitlines()
    assert done.returncode == 1 and complaint in line


def test_a_console_shows_accents(runner):
    """wine makes a console of a terminal. Bytes would reach it in the wrong code page."""
    ours, theirs = pty.openpty()
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
    with open(ours, "rb", 0) as terminal, open(theirs, "wb", 0):
        subprocess.run(wine.command(runner, "--écoute"), env=wine.environment(), **streams)
        shown = b""
        while b"--help" not in shown:
            shown += terminal.read(4096)
    assert "--écoute;" in shown.decode()


def test_there_is_none_for_arm(capsys):
    assert main(["runner", "--system", "windows", "--target", "aarch64"]) == 1
    assert "only on x86_64, not on aarch64" in capsys.readouterr().err
