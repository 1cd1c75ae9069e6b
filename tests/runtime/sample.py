"""Bundles around the hand-written code in image.c."""

import dataclasses
import functools
import platform
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np

import castiron
from castiron._format.bundle import (
    Blob,
    Build,
    Bundle,
    Dim,
    Layer,
    Method,
    Parameter,
    Port,
    Routine,
    Tree,
)
from castiron._support.dtypes import DType

HERE = Path(__file__).parent
RUNTIME = Path(castiron.__file__).parent / "_runtime"
MACHINE = platform.machine()

SCALE = np.arange(1, 17, dtype=np.float32)
SHIFT = np.linspace(-1, 1, 16, dtype=np.float32)
X = np.arange(128, dtype=np.float32).reshape(8, 16)
AFFINE_OF_X = X * SCALE + SHIFT
INITIAL_STATE = np.array([10, 20, 0, 0], np.float32)


@functools.cache
def image(source: Path = HERE / "image.c") -> bytes:
    zig = [sys.executable, "-m", "ziglang"]
    flags = (
        f"-target {MACHINE}-linux-none -O1 -g0 -fPIC -ffreestanding -fvisibility=hidden "
        "-ffp-contract=off -fno-stack-protector -fno-sanitize=all -fno-asynchronous-unwind-tables"
    )
    with tempfile.TemporaryDirectory() as folder:
        code, linked = Path(folder, "image.o"), Path(folder, "image")
        compile_ = [*zig, "cc", *flags.split(), "-I", RUNTIME, "-c", source, "-o", code]
        subprocess.run(compile_, check=True)
        link = [*zig, "ld.lld", "-pie", "--no-dynamic-linker", "--oformat=binary"]
        subprocess.run([*link, "-T", HERE / "image.ld", code, "-o", linked], check=True)
        return linked.read_bytes()


def port(name: str, dtype: str, *shape: int | Dim, written: bool = False) -> Port:
    dims = tuple(Dim(size, size) if isinstance(size, int) else size for size in shape)
    return Port(name, DType[dtype], dims, written)


def method(name: str, inputs: Sequence[Port], outputs: Sequence[Port]) -> Method:
    parameters = tuple(Parameter(each.name, {"tensor": i}, True) for i, each in enumerate(inputs))
    results: list[Tree] = [{"tensor": i} for i in range(len(outputs))]
    result = results[0] if len(results) == 1 else {"tuple": results}
    return Method(name, tuple(inputs), tuple(outputs), parameters, result)


N = Dim(0, 1000, "n")
_GAVE_UP = ("gave up waiting",)

# Each method, the number of its steps after the binding one, and its faults.
_METHODS = (
    (method("affine", [port("x", "float32", 8, 16)], [port("y", "float32", 8, 16)]), 2, ()),
    (
        method(
            "gather",
            [port("index", "int64", N), port("bias", "float32", N)],
            [port("y", "float32", N)],
        ),
        1,
        ("index and bias must be equally long", "an index is negative", "an index is too large"),
    ),
    (
        method("positives", [port("x", "int32", Dim(1, 8))], [port("y", "int32", 2, Dim(0, 8))]),
        1,
        (),
    ),
    (method("collatz", [port("n", "int64")], [port("moves", "int64")]), 4, ()),
    (
        method("accumulate", [port("x", "float32", 4, written=True)], [port("y", "float32", 4)]),
        1,
        (),
    ),
    (
        method(
            "trace",
            [port("after", "int64", N), port("started", "int64", N, written=True)],
            [port("notes", "int64", N, 3)],
        ),
        1,
        _GAVE_UP,
    ),
    (
        method(
            "halve",
            [port("x", "float32", 2), port("started", "int64", 2, written=True)],
            [port("y", "float32", 2)],
        ),
        1,
        _GAVE_UP,
    ),
    (method("handshake", [port("flags", "int64", 2, written=True)], []), 1, _GAVE_UP),
    (
        method(
            "relay",
            [port("x", "int64", N), port("rounds", "int64")],
            [port("y", "int64", N), port("runs", "int64", N)],
        ),
        3,
        (),
    ),
    (method("misbehave", [port("how", "int64")], [port("y", "uint8", Dim(0, 4))]), 2, ()),
    (method("peek", [], [port("seen", "uint8", 3)]), 1, ()),
)
_COPY_STEP = sum(steps + 1 for _, steps, _ in _METHODS)


def _routine(name: str, first_step: int, steps: int, faults: tuple[str, ...] = ()) -> Routine:
    layers = [Layer("bind", (), "", "", 0)]
    layers += [
        Layer("loop", ("mul", "add"), f"{name}.{step}", f"model.py:{10 + step}", 256)
        for step in range(steps)
    ]
    return Routine(first_step, tuple(layers), faults, 1, 16000, 72, 512)


def _build(weights: Blob, routines: Sequence[Routine]) -> Build:
    return Build("baseline", MACHINE, (), image(), weights, tuple(routines))


def bundle(**build_fields: object) -> Bundle:
    """Every method of image.c but `copy`."""
    routines, first_step = [], 0
    for each, steps, faults in _METHODS:
        routines.append(_routine(each.name, first_step, steps, faults))
        first_step += steps + 1
    build = _build(Blob(128, ((0, SCALE), (64, SHIFT))), routines)
    state = Blob(4096, ((0, INITIAL_STATE[:2]), (8, np.zeros(100, np.float32))))
    methods = tuple(each for each, _, _ in _METHODS)
    builds = (dataclasses.replace(build, **build_fields),)
    return Bundle(methods, builds, state, "the tests", {"note": b"a\0b"})


def copying(
    inputs: Sequence[Port],
    parameters: Sequence[Parameter] | None = None,
    result: Tree | None = None,
) -> Bundle:
    """One method, whose outputs are copies of its inputs."""
    outputs = [each._replace(name=str(i), written=False) for i, each in enumerate(inputs)]
    plain = method("forward", inputs, outputs)
    parameters = plain.parameters if parameters is None else tuple(parameters)
    forward = plain._replace(parameters=parameters, result=result or plain.result)
    sizes = [each.dtype.itemsize * np.prod(each.upper_shape) for each in inputs]
    table = np.array([len(inputs), *sizes], np.int64)
    build = _build(Blob(table.nbytes, ((0, table),)), [_routine("copy", _COPY_STEP, 1)])
    return Bundle((forward,), (build,), Blob(0), "the tests")
