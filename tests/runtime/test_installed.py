"""The wheel, installed outside the checkout with no torch and no compiler, and the examples."""

import importlib.metadata
import os
import shlex
import sys
import sysconfig
import zipfile
from pathlib import Path

import numpy as np
import torch
from checking import assert_same, eager
from packaging.requirements import Requirement
from torch import nn

import castiron
from castiron._cli import main

from . import sample
from .native import finished, output_of

ROOT = Path(__file__).parents[2]
EXAMPLES = ROOT / "examples"
STRICT = "-Wall -Wextra -Wpedantic -Werror"


def build_wheel(folder):
    command = [sys.executable, "-m", "hatchling", "build", "--target", "wheel", "-d", folder]
    output_of(*command, cwd=ROOT)
    (wheel,) = folder.glob("*.whl")
    return wheel


def install(wheel, prefix):
    """Its dependencies are borrowed from this environment, so that no network is needed."""
    output_of(sys.executable, "-m", "venv", "--without-pip", prefix)
    pip = [sys.executable, "-m", "pip", "--python", prefix / "bin" / "python"]
    output_of(*pip, "install", "--no-deps", "--no-index", "--no-compile", wheel)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": prefix}))
    for dependency in map(importlib.metadata.distribution, ("numpy", "xxhash")):
        for top in {file.parts[0] for file in dependency.files} - {".."}:
            (packages / top).symlink_to(dependency.locate_file(top))


def assert_examples_run(folder, model):
    x = np.arange(128, dtype=np.float32).reshape(8, 16) / 128
    largest = (x * sample.SCALE + sample.SHIFT).max()
    assert output_of(folder / "predict", model) == f"'y' is largest at 127: {largest:.6g}\n"
    assert output_of(folder / "embedded", model).endswith("us  affine.1 (mul add)\n")
    done = finished(folder / "own_runner", "--model_path", model)
    assert "on 1 thread" in done.stderr and "'y': float32 [8, 16]\n  0 1.1333" in done.stdout
    assert "gone.iron: cannot read" in finished(folder / "predict", "gone.iron").stderr


def test_the_wheel_runs_a_file_without_torch_and_serves_cmake(tmp_path, path):
    wheel, prefix = build_wheel(tmp_path), tmp_path / "a venv"
    sources = {
        str(file.relative_to(ROOT / "src"))
        for file in (ROOT / "src").rglob("*")
        if file.is_file() and "__pycache__" not in file.parts
    }
    assert sources <= set(zipfile.ZipFile(wheel).namelist())
    install(wheel, prefix)

    bare = {"cwd": tmp_path, "env": {"PATH": str(prefix / "bin")}}
    np.save(tmp_path / "x.npy", sample.X)
    output_of("castiron", "run", path, "x.npy", "-o", "y.npy", **bare)
    np.testing.assert_array_equal(np.load(tmp_path / "y.npy"), sample.AFFINE_OF_X)
    assert "affine" in output_of("castiron", "inspect", path, **bare)
    for command in (["compile", "x.npy", "-o", "out.iron"], ["runner"]):
        (line,) = finished("castiron", *command, **bare).stderr.splitlines()
        named = map(Requirement, shlex.split(line.partition("Run: pip install ")[2]))
        assert {requirement.name for requirement in named} == {
            "networkx",
            "torch",
            "tqdm",
            "ziglang",
        }

    activated = os.environ | {"PATH": f"{prefix / 'bin'}:{os.environ['PATH']}"}
    flags = [f"-DCMAKE_{language}_FLAGS={STRICT}" for language in ("C", "CXX")]
    output_of("cmake", "-S", EXAMPLES / "c", "-B", tmp_path / "build", *flags, env=activated)
    assert f"castiron_DIR:PATH={prefix}" in (tmp_path / "build" / "CMakeCache.txt").read_text()
    output_of("cmake", "--build", tmp_path / "build")
    assert_examples_run(tmp_path / "build", path)


def test_the_library_serves_pkg_config_wherever_it_is_moved(tmp_path, path):
    assert main(["runner", "--library", "-o", str(tmp_path / "made")]) == 0
    prefix = (tmp_path / "made").rename(tmp_path / "moved")
    found = os.environ | {"PKG_CONFIG_PATH": str(prefix / "lib" / "pkgconfig")}
    version = output_of("pkg-config", "--modversion", "castiron", env=found)
    assert version.strip() == importlib.metadata.version("castiron-compiler")
    flags = shlex.split(output_of("pkg-config", "--cflags", "--libs", "castiron", env=found))
    for compiler, source, *extra in (
        ("gcc", "predict.c", "-std=c99"),
        ("g++", "embedded.cpp", "-std=c++17", "-pthread"),
        ("gcc", "own_runner.c", "-lcastiron_runner"),
    ):
        built = ["-o", tmp_path / Path(source).stem, f"-Wl,-rpath,{prefix / 'lib'}"]
        output_of(compiler, EXAMPLES / "c" / source, *extra, *flags, *built)
    assert_examples_run(tmp_path, path)


def test_dask_runs_a_program_in_other_processes(tmp_path):
    model = nn.Sequential(nn.Flatten(), nn.Linear(6, 2)).eval()
    rows = torch.randn(600, 2, 3)
    castiron.compile(model, (rows[:1],)).save(tmp_path / "model.iron")
    np.save(tmp_path / "rows.npy", rows)
    script = EXAMPLES / "batch_with_dask.py"
    output_of(sys.executable, script, "model.iron", "rows.npy", "out.npy", cwd=tmp_path)
    assert_same(torch.from_numpy(np.load(tmp_path / "out.npy")), eager(model, rows))
