import fcntl
import os
import runpy
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
from runtime import sample

import castiron
from castiron._cli import main
from castiron._format.bundle import Blob
from castiron._runtime import machine
from castiron._runtime.program import from_bundle

from . import models, wine

ROOT = Path(__file__).parents[2]

collect_ignore_glob = [] if machine.ARCHITECTURE == "x86_64" else ["*"]  # wine emulates no CPU


@pytest.fixture(scope="package", autouse=True)
def booted():
    with wine.booted():
        yield


@pytest.fixture(scope="session")
def once(tmp_path_factory):
    """Fills a folder one time for all of pytest's workers."""
    base = tmp_path_factory.getbasetemp()
    shared = base.parent if "PYTEST_XDIST_WORKER" in os.environ else base

    def made(name, fill):
        folder, draft = shared / f"Zoë's {name} 模型", shared / f"{name}.draft"
        with open(shared / f"{name}.lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not folder.exists():
                draft.mkdir(exist_ok=True)
                fill(draft)
                draft.rename(folder)
        return folder

    return made


@pytest.fixture
def folder(tmp_path):
    """No code page has all of its name."""
    (tmp_path / "à côté 模型").mkdir()
    return tmp_path / "à côté 模型"


@pytest.fixture(scope="session")
def site(once):
    """The wheel, and its files."""

    def fill(folder):
        build = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", folder]
        wanted = os.environ | {"CASTIRON_WHEEL_SYSTEM": "windows"}
        subprocess.run(build, cwd=ROOT, env=wanted, check=True)
        (wheel,) = folder.glob("*-py3-none-win_amd64.whl")
        zipfile.ZipFile(wheel).extractall(folder)

    return once("packages", fill)


@pytest.fixture(scope="session")
def prefix(site):
    """What the wheel puts under the environment's prefix, and `--library` into its folder."""
    (found,) = site.glob("*.data/data")
    return found


@pytest.fixture(scope="session")
def files(once):
    """What Linux compiled, and its answers."""

    def fill(folder):
        program, x = models.compile_mixed(), models.numbers(1, 3, 16, 12, 12).numpy()
        program.save(folder / "modèle.iron")
        np.save(folder / "entrée.npy", x)
        np.savez(folder / "linux.npz", first=program(x), second=program(x))
        runpy.run_path(str(ROOT / "examples/delegate/compile.py"))["main"](
            folder / "delegated.iron"
        )
        np.save(
            folder / "delegated.npy", castiron.load(folder / "delegated.iron")(sample.X[:2, :8])
        )
        from_bundle(sample.bundle()).save(folder / "sample.iron")
        weights = np.arange(4_500_001, dtype=np.float32)
        large = sample.bundle(weights=Blob(weights.nbytes, ((0, weights),)), target="large")
        from_bundle(large).save(folder / "large.iron")
        shutil.copy(ROOT / "tests/formats/version-1.iron", folder)

    return once("files", fill)


@pytest.fixture(scope="session")
def runner(once):
    def fill(folder):
        assert main(["runner", "--system", "windows", "-o", str(folder / "castiron-run.exe")]) == 0

    return once("runner", fill) / "castiron-run.exe"
