"""Which NVIDIA driver programs are loaded with, and whether it has a GPU for them."""

import contextlib
import ctypes
import os
from collections.abc import Iterator

from castiron._runtime import machine
from castiron._runtime.library import Message, Options, gpu_driver, library


@contextlib.contextmanager
def using_driver(path: str | os.PathLike[str]) -> Iterator[None]:
    """Has loads inside it take this library for libcuda. A program keeps the one that it got."""
    token = gpu_driver.set(os.fsencode(path))
    try:
        yield
    finally:
        gpu_driver.reset(token)


def why_unusable(device: int = 0) -> str | None:
    """None if a CUDA build would run here. It starts the driver, but takes no device memory."""
    if not machine.IS_SUPPORTED:
        return machine.why_unsupported()
    options = Options(ctypes.sizeof(Options), gpu_device=device, gpu_driver=gpu_driver.get())
    message = Message()
    return f"GPU code {message}" if library().castiron_python_find_gpu(options, message) else None
