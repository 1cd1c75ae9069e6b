"""The whole compiler in Windows Python. It is too slow for CI, so scripts/test-windows runs it."""

from pathlib import Path

import numpy as np
import pytest
from runtime import native

import castiron
from castiron._backends.cpu.toolchain import maths
from castiron._cli.options import read_file
from castiron._runtime.program import describe

from . import models, wine

SCRIPT = """
import os
os.environ.update(TMPDIR=os.getcwd(), LOCALAPPDATA=os.getcwd())

import castiron, models, pathlib, torch
from castiron._backends.cpu.toolchain import maths
from castiron._cli import main

maths._from_zig = lambda _, source: pathlib.Path(f"{source.stem}.o").read_bytes()
models.compile_mixed().save("natif é.iron")
castiron.compile(models.exported(), target=["cuda", "aarch64"], verify=False).save("ailleurs.iron")
with open("linéaire.pt2", "wb") as file:  # given the name, PyTorch would garble it
    torch.export.save(models.exported(), file)
assert main(["compile", "linéaire.pt2", "-o", "linéaire.iron"]) == 0
assert main(["export", "linéaire.pt2", "--to", "c", "--name", "linear", "-o", "en C"]) == 0
assert main(["export", "linéaire.pt2", "--to", "web", "-o", "en ligne"]) == 0
assert main(["runner"]) == 0
assert main(["compile", "linéaire.pt2", "--target", "cuda", "-o", "cuda.iron"]) == 1
"""


@pytest.fixture(scope="module")
def made(once, site):
    def fill(folder):
        (work := folder / "à côté").mkdir()
        # `zig build-obj` locks files in a way that wine 8 lacks, so Linux makes its two objects.
        for source in maths._ZIG_FILES:
            (work / f"{source.stem}.o").write_bytes(maths._from_zig("x86_64", source))
        places = ";".join(map(wine.path, (site, wine.COMPILER, Path(__file__).parent)))
        done = wine.finished(wine.PYTHON, "-c", SCRIPT, cwd=work, PYTHONPATH=places)
        assert done.returncode == 0, done.stderr
        (work / "said").write_text(done.stderr)

    return once("compiled", fill) / "à côté"


def builds(path):
    return [(x.target, x.image, x.routines, x.gpu) for x in read_file(path).bundle.builds]


def test_the_code_and_the_answers_are_those_of_linux(made, files):
    assert builds(made / "natif é.iron") == builds(files / "modèle.iron")
    got = castiron.load(made / "natif é.iron")(np.load(files / "entrée.npy"))
    assert got.tobytes() == np.load(files / "linux.npz")["first"].tobytes()


def test_code_for_other_machines_is_the_same_too(made, tmp_path):
    here = castiron.compile(models.exported(), target=["cuda", "aarch64"], verify=False)
    here.save(tmp_path / "here.iron")
    assert builds(made / "ailleurs.iron") == builds(tmp_path / "here.iron")


def test_a_program_exported_there_keeps_only_its_files_name(made):
    (routine,) = describe(castiron.compile(made / "linéaire.pt2")).routines
    assert routine == describe(castiron.load(made / "linéaire.iron")).routines[0]
    assert routine.layers[-1].source.startswith("models.py:")


def test_the_runner_built_there_checks_the_file(made):
    flags = ("--model_path", made / "natif é.iron", "--self-test")
    assert " passed: " in wine.output_of(made / "castiron-run.exe", *flags)


@pytest.mark.parametrize("export", ["en C", "en ligne"])
def test_an_export_has_the_checksums_that_it_records(made, export):
    native.output_of("sha256sum", "--check", ".castiron-export", cwd=made / export)


def test_the_emulator_is_refused_with_the_remedy(made):
    assert "emulator runs only on Linux" in (made / "said").read_text()
