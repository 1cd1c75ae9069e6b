"""Compiles all that a run needs into one folder, on a machine that need have no GPU."""

import contextlib
import sys
import tempfile
import traceback
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

import castiron
from gpu_check import archive, emulation, models, packages, primitives, weights
from gpu_check.cases import CASES
from gpu_check.manifest import Manifest
from harness.cli import progress

MOST_BYTES = 60_000_000

_compile = partial(castiron.compile, target="cuda", verify=False)


def prepare(folder: Path, manifest: Manifest, is_emulated: bool) -> bool:
    """Returns whether everything compiled, and fits. What did compile can be run regardless."""
    folder.mkdir(parents=True, exist_ok=True)
    with emulation.recording(folder) if is_emulated else contextlib.nullcontext():
        primitives.prepare(folder)
        for name in manifest.cases:
            _prepare_case(folder, name, manifest)
        for name in manifest.models:
            _prepare_model(folder, name, manifest)
    has_libraries = set(manifest.models) & set(models.REFERENCE_MODELS)
    packages.pack(folder, sys.modules if has_libraries else ())
    manifest.save(folder)
    size = sum(path.stat().st_size for path in folder.rglob("*"))
    progress(f"{folder} holds {size / 1e6:.1f} MB; the limit is {MOST_BYTES / 1e6:.0f} MB.")
    for name, reason in manifest.failures.items():
        progress(f"{name} did not compile: {reason}")
    return size <= MOST_BYTES and not manifest.failures


def _prepare_case(folder: Path, name: str, manifest: Manifest) -> None:
    build, precision = CASES[name]
    case = build()
    state = weights.seed(case.model, case.calls[0])
    options = {"precision": precision, "dynamic_shapes": case.dynamic_shapes}
    jobs = {name: partial(_compile, case.model, tuple(case.calls[0]), **options)}
    _pack(folder, name, state, jobs, manifest.failures)


def _prepare_model(folder: Path, name: str, manifest: Manifest) -> None:
    model, state = models.seeded(name)
    options = {"precision": manifest.precision, "outputs": models.MODELS[name].outputs}
    entries = (entry for entry in manifest.entries if entry.model == name)
    jobs = {str(x): partial(_compile, model, tuple(models.inputs(x)), **options) for x in entries}
    _pack(folder, name, state, jobs, manifest.failures)


def _pack(
    folder: Path,
    name: str,
    state: bytes,
    jobs: Mapping[str, Callable[[], castiron.Program]],
    failures: dict[str, str],
) -> None:
    files = {f"{name}.npz": state}
    for label, job in jobs.items():
        try:
            with tempfile.TemporaryDirectory() as scratch:
                job().save(saved := Path(scratch, "program.iron"))
                files[f"{label}.iron"] = saved.read_bytes()
        except castiron.Error as error:
            traceback.print_exc()
            failures[label] = " ".join(str(error).split())[:200]
    archive.pack(path := folder / f"{name}.xz", files)
    unpacked = sum(map(len, files.values()))
    progress(f"{name}: {unpacked / 1e6:.1f} MB, packed in {path.stat().st_size / 1e6:.1f} MB")
