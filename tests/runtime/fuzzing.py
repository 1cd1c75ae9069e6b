"""Fuzzes the loader and the .npy reader under ASan and UBSan. `scripts/fuzz` runs this."""

import argparse
import dataclasses
import io
import os
import shutil
import struct
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from castiron._format.bundle import Blob, Build, Bundle, Dim, GpuCode, Layer, Routine
from castiron._format.writer import write_bundle

from .sample import HERE, MACHINE, RUNTIME, method, port


def _iron_seeds() -> list[bytes]:
    """One small file with a little of everything, and a self-test that it passes."""
    x, y = port("x", "int8", Dim(1, 4, "n"), written=True), port("y", "float16", 2)
    layers = (Layer("bind", (), "", "", 0), Layer("loop", ("add",), "m", "m.py:1", 2))
    routine = Routine(0, layers, ("fault",), 1, 64, 8, 64)
    build = Build("plain", MACHINE, (), b"\0", Blob(4), (routine,))
    fancy = dataclasses.replace(build, target="fancy", features=("unheard_of",))
    for_gpu = dataclasses.replace(fancy, target="cuda", gpu=GpuCode((b"a", b"b"), 1))
    trial = struct.pack("<qQ2bII", 3, 2, 5, 6, 1, 1) + struct.pack("<IIIfq16x", 1, 1, 1, 0.1, 2)
    record = {"self-test": struct.pack("<IQ", 1, len(trial)) + trial}
    state = Blob(8, ((0, np.ones(4, np.uint8)),))
    bundle = Bundle((method("f", [x], [y]),), (for_gpu, fancy, build), state, "", record)
    return [bytes(write_bundle(bundle))]


def _npy_seeds() -> list[bytes]:
    arrays = [np.ones((2, 3), ">f4", order="F"), np.array(True), np.zeros((0, 1), np.int64)]
    files = [io.BytesIO() for _ in arrays]
    for version, (file, array) in enumerate(zip(files, arrays, strict=True), 1):
        np.lib.format.write_array(file, array, (version, 0))
    return [file.getvalue() for file in files]


_RUNNER = RUNTIME / "runner"
TARGETS = {
    "loader": (
        _iron_seeds,
        [
            *RUNTIME.glob("*.c"),
            *(_RUNNER / f"{name}.c" for name in ("self_test", "job", "elements", "text")),
            _RUNNER / "host_posix.c",
            "-Wl,--wrap=system_reserve",
            "-Wl,--wrap=system_map_code,--wrap=system_allocate,--wrap=system_release",
            "-Wl,--wrap=calloc,--wrap=aligned_alloc",
        ],
    ),
    "npy": (_npy_seeds, [_RUNNER / "npy.c", _RUNNER / "elements.c"]),
}


def fuzz(target: str, runs: int, folder: Path) -> subprocess.CompletedProcess:
    """Its stdout counts the inputs that got past every check. One that fails stays in `folder`."""
    make_seeds, sources = TARGETS[target]
    flags = "-std=c11 -O1 -g -fsanitize=fuzzer,address,undefined -fno-sanitize-recover=all".split()
    build = ["clang", *flags, "-I", RUNTIME, HERE / f"fuzz_{target}.c", *sources, "-o", target]
    subprocess.run(build, cwd=folder, check=True)
    (folder / "corpus").mkdir()
    seeds = make_seeds()
    for number, seed in enumerate(seeds):
        (folder / "corpus" / str(number)).write_bytes(seed)
    limits = ["-seed=1", f"-runs={runs}", f"-max_len={max(map(len, seeds)) + 256}", "-timeout=60"]
    return subprocess.run(
        [folder / target, "corpus", *limits],
        cwd=folder,
        env=os.environ | {"ASAN_OPTIONS": "quarantine_size_mb=4"},
        capture_output=True,
        text=True,
        errors="replace",
    )


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/fuzz", description=__doc__)
    parser.add_argument("runs", type=int, nargs="?", default=10_000_000, help="for each target")
    runs = parser.parse_args().runs
    for target in TARGETS:
        folder = Path(tempfile.mkdtemp(prefix="castiron-fuzz-"))
        done = fuzz(target, runs, folder)
        if done.returncode:
            sys.exit(f"{done.stderr[-6000:]}\nThe input is in {folder}.")
        print(f"{target}: {done.stderr.splitlines()[-1]}; {done.stdout.strip()}", flush=True)
        shutil.rmtree(folder)


if __name__ == "__main__":
    main()
