"""A GPU's build around the hand-written image.c and kernels.c."""

import dataclasses
import functools
from pathlib import Path

import numpy as np

from castiron._backends.cuda import emulator
from castiron._format.bundle import Blob, Build, Bundle, Dim, GpuCode, Layer, Routine
from castiron._format.step_map import Result, StepFacts, StepMap, as_attachment

from .. import sample
from ..sample import MACHINE, N, method, port

HERE = Path(__file__).parent
PTX = b"// The stand-in runs the twin of this text.\n"
WEIGHTS = np.array([2, 3, 5, 7], np.float32)
INITIAL_STATE = np.array([10, 20, 0, 0], np.float32)
X = np.arange(100, dtype=np.float32)

_FOUR = "float32", 4
_POSITIVES = method(
    "positives", [port("x", "int32", N)], [port("y", "int32", N), port("count", "int64")]
)._replace(result={"tuple": [{"tensor": 0}, {"scalar": 1}]})
_DOUBLE = method("double", [port("x", *_FOUR), port("rounds", "int64")], [port("y", *_FOUR)])
_DOUBLE = _DOUBLE._replace(
    parameters=(_DOUBLE.parameters[0], _DOUBLE.parameters[1]._replace(tree={"scalar": 1}))
)

# Each method, and the `kernel` of each step after its binding one.
_METHODS = (
    (method("branches", [port("x", "float32", N)], [port("y", "float32", N)]), ["loop"] * 3),
    (method("gather", [port("index", "int64", N)], [port("y", "float32", N)]), ["loop"] * 2),
    (_POSITIVES, ["host loop"]),
    (method("accumulate", [port("x", *_FOUR, written=True)], [port("y", *_FOUR)]), ["loop"]),
    (_DOUBLE, ["host copy", "loop", "host branch"]),
    (
        method(
            "copy",
            [port("x", "bfloat16", Dim(0, 1 << 20))],
            [port("y", "bfloat16", Dim(0, 1 << 20))],
        ),
        ["loop"],
    ),
    (method("delegate", [port("x", *_FOUR)], [port("y", *_FOUR)]), ["host delegate"]),
    (
        method("sum", [port("a", *_FOUR, written=True), port("b", *_FOUR)], [port("y", *_FOUR)]),
        ["loop"],
    ),
)
_FAULTS = ("an index is negative", "an index is too large")


@functools.cache
def _add_twin():
    emulator.add_twins([(HERE / "kernels.c").read_text()], [PTX], lambda *_: None)


def _result(space, offset):
    return StepFacts(
        results=[Result("", "mul", "", "float32", space, offset, [["size", 0]], [1], 0)]
    )


def bundle(*, with_cpu=False, delegate=None, **build_fields):
    """`with_cpu` adds a build for the CPU, which is only to be chosen and never called."""
    _add_twin()
    routines, first_step = [], 0
    for each, kernels in _METHODS:
        layers = [Layer("bind", (), "", "", 0)]
        layers += [
            Layer(kernel, ("mul",), f"{each.name}.{step}", f"model.py:{10 + step}", 256)
            for step, kernel in enumerate(kernels)
        ]
        routines.append(Routine(first_step, tuple(layers), _FAULTS, 1, 8192, 4000, 512))
        first_step += len(layers)
    weights, image = Blob(16, ((0, WEIGHTS),)), sample.image(HERE / "image.c")
    gpu = Build("cuda", MACHINE, (), image, weights, tuple(routines), gpu=GpuCode((PTX,), 3))
    builds = [dataclasses.replace(gpu, **build_fields)]
    if with_cpu:
        [cpu] = sample.bundle().builds
        builds.append(dataclasses.replace(cpu, routines=cpu.routines[:1] * len(_METHODS)))
    steps = [StepFacts(), _result("arena", 0), _result("arena", 4096), _result(1, 0)]
    maps = [StepMap([StepFacts()] * len(routine.layers), []) for routine in routines]
    return Bundle(
        tuple(each for each, _ in _METHODS),
        tuple(builds),
        Blob(16, ((0, INITIAL_STATE[:2]),)),
        "the tests",
        as_attachment("cuda", [StepMap(steps, []), *maps[1:]]),
        regions=((delegate, b""),) if delegate else (),
    )
