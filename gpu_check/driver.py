"""Launches kernels through any library that has libcuda's functions. It needs only NumPy."""

import contextlib
import ctypes
import os
from collections.abc import Iterator

import numpy as np

_MAX_DYNAMIC_SHARED_BYTES = 8


class DriverError(Exception):
    def __init__(self, function: str, result: int, text: str) -> None:
        super().__init__(f"{function}: {text} ({result})")
        self.result = result


class Driver:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.library = ctypes.CDLL(os.fspath(path))

    def call(self, function: str, *arguments: object) -> None:
        """An int goes in a whole register, which suits a parameter of any integer type."""
        passed = [ctypes.c_uint64(x) if isinstance(x, int) else x for x in arguments]
        if result := getattr(self.library, function)(*passed):
            text = ctypes.c_char_p(b"unknown error")
            self.library.cuGetErrorString(result, ctypes.byref(text))
            raise DriverError(function, result, (text.value or b"").decode())

    def make(self, function: str, *arguments: object) -> int:
        """What a function gives through its first parameter."""
        made = ctypes.c_uint64()
        self.call(function, ctypes.byref(made), *arguments)
        return made.value

    @contextlib.contextmanager
    def context(self) -> Iterator[None]:
        self.call("cuInit", 0)
        device = self.make("cuDeviceGet", 0)
        self.call("cuCtxPushCurrent_v2", self.make("cuDevicePrimaryCtxRetain", device))
        try:
            yield
        finally:
            self.make("cuCtxPopCurrent_v2")
            self.call("cuDevicePrimaryCtxRelease_v2", device)

    @contextlib.contextmanager
    def module(self, ptx: bytes) -> Iterator[int]:
        module = self.make("cuModuleLoadDataEx", ptx, 0, None, None)
        try:
            yield module
        finally:
            self.library.cuModuleUnload(ctypes.c_void_p(module))  # after a fault, it fails too

    @contextlib.contextmanager
    def on_device(self, array: np.ndarray) -> Iterator[int]:
        """The address of a copy."""
        address = self.make("cuMemAlloc_v2", array.nbytes)
        try:
            self.call("cuMemcpyHtoDAsync_v2", address, array.tobytes(), array.nbytes, None)
            yield address
        finally:
            self.library.cuMemFree_v2(ctypes.c_uint64(address))

    def read(self, address: int, like: np.ndarray) -> np.ndarray:
        copy = np.empty(like.shape, like.dtype)
        self.call("cuMemcpyDtoHAsync_v2", copy.ctypes.data, address, copy.nbytes, None)
        self.call("cuStreamSynchronize", None)
        return copy

    def run(
        self,
        module: int,
        kernel: str,
        *arguments: np.ndarray | int,
        blocks: int = 1,
        threads: int = 32,
        shared_bytes: int = 0,
    ) -> list[np.ndarray]:
        """Launches a kernel on copies of the arrays, and returns what they then hold."""
        function = self.make("cuModuleGetFunction", module, kernel.encode())
        self.call("cuFuncSetAttribute", function, _MAX_DYNAMIC_SHARED_BYTES, shared_bytes)
        with contextlib.ExitStack() as stack:
            values = [
                x if isinstance(x, int) else stack.enter_context(self.on_device(x))
                for x in arguments
            ]
            grid = (blocks, 1, 1, threads, 1, 1, shared_bytes)
            self.call("cuLaunchKernel", function, *grid, None, pointers_to(values), None)
            pairs = zip(values, arguments, strict=True)
            return [self.read(address, x) for address, x in pairs if not isinstance(x, int)]


def pointers_to(values: list[int]) -> ctypes.Array:
    """A launch's arguments, as the driver takes them."""
    pointers = [ctypes.pointer(ctypes.c_int64(value)) for value in values]
    return (ctypes.POINTER(ctypes.c_int64) * len(values))(*pointers)
