"""Builds a plan's C with the system's gcc under ASan and UBSan, and runs it."""

import os
import subprocess
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

import castiron
from castiron._backends.cpu.codegen import Image
from castiron._backends.cpu.codegen.weights import WeightStore
from castiron._format.bundle import Packer
from castiron._lower.arena import ALIGNMENT

_PACKAGE = Path(castiron.__file__).parent
_DRIVER = Path(__file__).with_name("sanitized_driver.c")
# With nothing optimised or inlined it compiles fastest, and makes every access in the source.
_FLAGS = """-O0 -Dalways_inline=unused -std=gnu11 -w -Wno-psabi -fsanitize=address,undefined
    -fno-sanitize-recover=all"""
_GAP = 4096


def run_sanitized(plan, lanes, args, folder):
    """Return the outputs, or fail with the sanitizer's report."""
    plan = _spread_out(plan)
    code = Image([plan], lanes, WeightStore()).write()
    (folder / "model.c").write_text("".join(code.sources.values()))
    includes = [f"-I{_PACKAGE / name}" for name in ("_backends/cpu/kernels", "_runtime")]
    command = ["gcc", *_FLAGS.split(), *includes, _DRIVER, "model.c", "-lm", "-o", "driver"]
    subprocess.run(command, cwd=folder, check=True)

    outputs = [np.empty(value.shape, value.dtype.numpy) for value in plan.graph.outputs]
    environment = {**os.environ, "ASAN_OPTIONS": "detect_leaks=0"}
    given = _driver_input(plan, code, args, outputs)
    done = subprocess.run(folder / "driver", input=given, capture_output=True, env=environment)
    assert done.returncode == 0, done.stderr.decode()[:4000]
    rest = memoryview(done.stdout)
    for output in outputs:
        output[...] = np.frombuffer(rest, output.dtype, output.size).reshape(output.shape)
        rest = rest[output.nbytes :]
    return [torch.from_numpy(output) for output in outputs]


def _spread_out(plan):
    """No two tensors share memory or touch, so that a stray access lands in a gap."""
    offsets, size = {}, _GAP
    for buffer in plan.offsets:
        offsets[buffer] = size
        size += -(-buffer.bytes // ALIGNMENT) * ALIGNMENT + _GAP
    return replace(plan, offsets=offsets, arena_bytes=size)


def _driver_input(plan, code, args, outputs):
    def numbers(*values):
        return np.array(values, np.int64).tobytes()

    def blob(data):
        return numbers(len(data)) + data

    routine, weights = code.routines[0], bytearray(code.weights.size)
    for offset, piece in code.weights.pieces:
        weights[offset : offset + piece.nbytes] = piece.tobytes()
    packer = code.packer or Packer(0, 0, 0)
    sizes = [size for port in (*args, *outputs) for size in port.shape]
    return b"".join(
        [
            numbers(len(routine.layers), len(args), len(outputs)),
            *(blob(arg.numpy().tobytes()) for arg in args),
            numbers(*(output.nbytes for output in outputs)),
            blob(numbers(*sizes, *[0] * routine.size_slots)),
            blob(bytes(weights)),
            numbers(routine.scratch_bytes, plan.arena_bytes, plan.arena_bytes, len(plan.offsets)),
            *(numbers(offset, buffer.bytes) for buffer, offset in plan.offsets.items()),
            numbers(packer.bytes, packer.first_step, packer.step_count),
        ]
    )
