"""Runs a file's own code and weights one step at a time, through the interface of `call.h`.

It has an arena and a state of its own, so the program that the file came from is not disturbed.
"""

import ctypes
import mmap
import os
from collections.abc import Iterator, Sequence
from ctypes import c_int64, c_void_p
from typing import Any

import numpy as np

from castiron._format.bundle import Blob
from castiron._format.sections import allocate
from castiron._format.step_map import Result, evaluate
from castiron._runtime.delegates import Operand, run_on
from castiron._runtime.opened import OpenedMethod
from castiron._runtime.registry import loaded
from castiron._runtime.results import Results, aligned_memory
from castiron._support.dtypes import DType

_COUNT_TASKS = -1

_RunRegion = ctypes.CFUNCTYPE(c_int64, c_void_p, c_int64, ctypes.POINTER(Operand), c_int64, c_int64)


class _Context(ctypes.Structure):
    _fields_ = (
        ("size", ctypes.c_uint64),
        *((name, c_void_p) for name in "ports weights state arena scratch sizes next_step".split()),
        ("previous_task", c_int64),
        ("run_region", _RunRegion),
        ("runtime", c_void_p),
    )


_Entry = ctypes.CFUNCTYPE(c_int64, ctypes.POINTER(_Context), c_int64, c_int64)


class Stepper:
    def __init__(self, opened: OpenedMethod) -> None:
        build, routine = opened.build, opened.routine
        self._method, self._routine = opened.method, routine
        self._regions = [loaded(name, bytes(data), 1) for name, data in opened.bundle.regions]
        self._code = _executable(build.image)
        self._entry = _Entry(self._code.ctypes.data)
        [(_, weights)] = build.weights.pieces
        self._spaces = {
            "weights": weights,
            "state": _filled(opened.bundle.state),
            "arena": aligned_memory(routine.arena_bytes),
            "scratch": _filled(Blob(routine.scratch_bytes)),
        }
        self._ports: list[np.ndarray] = []
        self._sizes: Sequence[int] = ()

    def call(self, inputs: Sequence[np.ndarray]) -> Iterator[int]:
        """Yields each step's number once it has run. A step that fails ends the call."""
        routine, outputs = self._routine, self._method.outputs
        self._ports = [np.array(array, order="C") for array in inputs]
        self._ports += [Results(port.dtype.numpy).empty(port.upper_shape) for port in outputs]
        dimensions = [size for port in self._ports for size in port.shape]
        sizes = (c_int64 * (len(dimensions) + routine.size_slots))(*dimensions)
        self._sizes = sizes  # type: ignore[assignment]
        ports = (c_void_p * len(self._ports))(*(port.ctypes.data for port in self._ports))
        next_step = c_int64(0)
        context = _Context(
            size=ctypes.sizeof(_Context),
            ports=ctypes.addressof(ports),
            sizes=ctypes.addressof(sizes),
            next_step=ctypes.addressof(next_step),
            run_region=_RunRegion(self._run_region),
            **{name: memory.ctypes.data for name, memory in self._spaces.items()},
        )
        while (step := next_step.value) < len(routine.layers):
            next_step.value, number = step + 1, routine.first_step + step
            for task in range(self._entry(context, number, _COUNT_TASKS)):
                context.previous_task = task - 1
                if self._entry(context, number, task):
                    return
            yield step

    def _run_region(self, _: None, number: int, *operands: Any) -> int:
        try:
            run_on(self._regions[number], *operands)
        except Exception:
            return 1
        return 0

    def read(self, result: Result) -> np.ndarray:
        """A view, which the next step may overwrite."""
        space, dtype = result.space, DType[result.dtype].numpy
        memory = self._ports[space] if isinstance(space, int) else self._spaces[space]
        shape = [evaluate(size, self._sizes) for size in result.shape]
        if not all(shape):
            return np.empty(shape, dtype)
        strides = [evaluate(size, self._sizes) * dtype.itemsize for size in result.strides]
        return np.ndarray(shape, dtype, memory, evaluate(result.offset, self._sizes), strides)


def _filled(blob: Blob) -> np.ndarray:
    memory = np.frombuffer(allocate(blob.size), np.uint8)
    for offset, piece in blob.pieces:
        memory[offset : offset + piece.nbytes] = piece.reshape(-1).view(np.uint8)
    return memory


def _executable(image: bytes) -> np.ndarray:
    with open(os.memfd_create("castiron"), "wb") as file:
        file.write(image)
        file.flush()
        mapped = mmap.mmap(file.fileno(), 0, mmap.MAP_PRIVATE, mmap.PROT_READ | mmap.PROT_EXEC)
    return np.frombuffer(mapped, np.uint8)
