"""Runs a program one step at a time, and reads what each step has left in memory.

It works on a clone, so the program itself is not disturbed.
"""

import ctypes
from collections.abc import Iterator, Sequence
from ctypes import POINTER, c_int64, c_void_p

import numpy as np

from castiron._format.step_map import Result, evaluate
from castiron._runtime.library import BAD_INPUT, FAULT, Call, Message, Tensor, library
from castiron._runtime.opened import OpenedMethod
from castiron._runtime.results import Results
from castiron._support.dtypes import DType


class _Context(ctypes.Structure):
    """The start of `castiron_context`."""

    _fields_ = (
        ("size", ctypes.c_uint64),
        ("ports", POINTER(c_void_p)),
        *((name, c_void_p) for name in ("weights", "state", "arena", "scratch")),
        ("sizes", POINTER(c_int64)),
        ("next_step", POINTER(c_int64)),
    )


class Stepper:
    def __init__(self, opened: OpenedMethod) -> None:
        assert opened.program, "only a program can run"
        self._opened = opened
        self._instance = opened.program.clone()._instance()
        self._pointer = self._instance.handle.pointer
        self._context = _Context.from_address(library().castiron_python_context(self._pointer))
        self._ports: list[np.ndarray] = []

    def call(self, inputs: Sequence[np.ndarray]) -> Iterator[int]:
        """Yields each step's number once it has run. A step that fails ends the call."""
        opened = self._opened
        self._ports = [np.array(array, order="C") for array in inputs]
        self._ports += [Results(x.dtype.numpy).empty(x.upper_shape) for x in opened.method.outputs]
        tensors = (Tensor * len(self._ports))(*map(_tensor, self._ports))
        call = Call(ctypes.sizeof(Call), opened.index, len(tensors), tensors)
        step, message = 0, Message()
        while step < len(opened.routine.layers):
            arguments = self._pointer, ctypes.byref(call), step, ctypes.byref(message)
            if status := library().castiron_python_step(*arguments):
                if status in (BAD_INPUT, FAULT):
                    return
                raise message.call_error(status)
            yield step
            step = self._context.next_step[0]

    def read(self, result: Result) -> np.ndarray:
        """On the CPU it is a view, which the next step may overwrite."""
        space, dtype, sizes = result.space, DType[result.dtype].numpy, self._context.sizes
        shape = [evaluate(size, sizes) for size in result.shape]
        if not all(shape):
            return np.empty(shape, dtype)
        strides = [evaluate(size, sizes) * dtype.itemsize for size in result.strides]
        reaches = [(size - 1) * stride for size, stride in zip(shape, strides, strict=True)]
        before = -sum(reach for reach in reaches if reach < 0)
        base = (
            self._context.ports[space] if isinstance(space, int) else getattr(self._context, space)
        )
        start = base + evaluate(result.offset, sizes) - before
        memory = self._memory(start, sum(map(abs, reaches)) + dtype.itemsize)
        return np.ndarray(shape, dtype, memory, before, strides)

    def _memory(self, start: int, size: int) -> np.ndarray:
        if self._instance.gpu is None:
            view = (ctypes.c_uint8 * size).from_address(start)
            vars(view)["owners"] = self._instance, self._ports
            return np.ctypeslib.as_array(view)
        copy, message = np.empty(size, np.uint8), Message()
        read = library().castiron_python_read_gpu
        if status := read(self._pointer, copy.ctypes.data, start, size, message):
            raise message.call_error(status)
        return copy


def _tensor(array: np.ndarray) -> Tensor:
    return Tensor(array.ctypes.data, array.nbytes, (c_int64 * array.ndim)(*array.shape))
