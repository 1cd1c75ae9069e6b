"""Time to the first result, and device memory. It runs in a new process, with no PyTorch."""

import ctypes
import time
from pathlib import Path

import numpy as np

import castiron


def first_result(path: Path) -> tuple[float, int]:
    """The clock, which all processes share, and the bytes taken beyond those of CUDA's context.

    The bytes mean something only while no other process uses the GPU.
    """
    free = _free_bytes()
    program = castiron.load(path)
    ports = program._method.inputs
    program(*(np.ones(port.upper_shape, port.dtype.numpy) for port in ports))
    return time.monotonic(), free - _free_bytes()


def _free_bytes() -> int:
    driver = ctypes.CDLL("libcuda.so.1")
    context, free, total = ctypes.c_void_p(), ctypes.c_size_t(), ctypes.c_size_t()
    if status := (
        driver.cuInit(0)
        or driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0)
        or driver.cuCtxPushCurrent_v2(context)
        or driver.cuMemGetInfo_v2(ctypes.byref(free), ctypes.byref(total))
    ):
        raise RuntimeError(f"CUDA's driver gives error {status}")
    return free.value
