"""What another library does with a GPU: memory, streams, and arrays that export DLPack."""

import contextlib
import ctypes
import types
from ctypes import byref, c_int64, c_size_t, c_uint8, c_uint16, c_uint32, c_void_p

import numpy as np
import torch

from castiron._backends.cuda import emulator

_CODES = {"i": 0, "u": 1, "f": 2}
_python = ctypes.PyDLL(None)
_python.PyCapsule_New.restype = ctypes.py_object
_python.PyCapsule_GetPointer.restype = c_void_p


def since(before):
    """What the stand-in has counted since then."""
    return emulator.Counts(*np.subtract(emulator.counts(), before))


class Device(contextlib.ExitStack):
    """Its context is current only during its own calls, so that the runtime cannot lean on it."""

    def __init__(self, driver, ordinal=0):
        super().__init__()
        self.cuda, self.ordinal, self._context = ctypes.CDLL(driver), ordinal, c_void_p()
        assert self.cuda.cuInit(0) == 0
        assert self.cuda.cuDevicePrimaryCtxRetain(byref(self._context), ordinal) == 0
        self.callback(self.cuda.cuDevicePrimaryCtxRelease_v2, ordinal)

    def call(self, name, *arguments):
        assert self.cuda.cuCtxPushCurrent_v2(self._context) == 0
        result = self.cuda[name](*arguments)
        assert self.cuda.cuCtxPopCurrent_v2(byref(c_void_p())) == 0
        assert result == 0, name

    def has_context(self):
        return self.cuda.cuMemGetInfo_v2(byref(c_size_t()), byref(c_size_t())) == 0

    def new(self, make, free, argument):
        handle = c_void_p()
        self.call(make, byref(handle), argument)
        self.callback(self.call, free, handle)
        return handle.value

    def stream(self):
        return self.new("cuStreamCreate", "cuStreamDestroy_v2", 1)

    def read(self, address, shape, dtype):
        """On the default stream, which waits for no stream of the runtime's."""
        array = np.empty(shape, dtype)
        to, size = c_void_p(array.ctypes.data), c_size_t(array.nbytes)
        self.call("cuMemcpyDtoHAsync_v2", to, c_void_p(address), size, None)
        self.call("cuStreamSynchronize", None)
        return array

    def from_dlpack(self, array, dtype):
        capsule = array.__dlpack__(stream=1)
        pointer = _python.PyCapsule_GetPointer(ctypes.py_object(capsule), b"dltensor")
        tensor = _Tensor.from_address(pointer)
        assert (tensor.device_type, tensor.device_id) == (2, self.ordinal)
        assert (tensor.code, tensor.bits) == (
            _CODES[np.dtype(dtype).kind],
            np.dtype(dtype).itemsize * 8,
        )
        return self.read(tensor.data + tensor.byte_offset, tensor.shape[: tensor.ndim], dtype)


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_uint64),
        ("device_type", c_uint32),
        ("device_id", c_uint32),
        ("ndim", c_uint32),
        ("code", c_uint8),
        ("bits", c_uint8),
        ("lanes", c_uint16),
        ("shape", ctypes.POINTER(c_int64)),
        ("strides", ctypes.POINTER(c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class _Versioned(ctypes.Structure):
    _fields_ = (
        ("major", c_uint32),
        ("rest", c_uint32 * 5),
        ("flags", c_int64),
        ("tensor", _Tensor),
    )


class Array:
    """It is filled on the stream that its consumer names, and so only in that stream's order."""

    def __init__(self, device, values, offset=0, strides=None, flags=0):
        self._device, self._values, self._is_filled = device, values, False
        start = device.new("cuMemAlloc_v2", "cuMemFree_v2", c_size_t(values.nbytes + offset + 1))
        self.address = start + offset
        sizes = c_int64 * values.ndim
        kind = _CODES[values.dtype.kind], values.itemsize * 8, 1
        layout = sizes(*values.shape), strides and sizes(*strides), offset
        tensor = _Tensor(start, 2, device.ordinal, values.ndim, *kind, *layout)
        self.managed = _Versioned(major=1, flags=flags, tensor=tensor)

    def __dlpack_device__(self):
        return 2, self._device.ordinal

    def __dlpack__(self, *, stream, max_version):
        self.fill(stream)
        return _python.PyCapsule_New(byref(self.managed), b"dltensor_versioned", None)

    def fill(self, stream):
        assert stream != 0
        if not self._is_filled:
            addresses = map(c_void_p, (self.address, self._values.ctypes.data))
            size = c_size_t(self._values.nbytes)
            self._device.call("cuMemcpyHtoDAsync_v2", *addresses, size, c_void_p(stream))
        self._is_filled = True

    def numpy(self):
        return self._device.read(self.address, self._values.shape, self._values.dtype)


class OldArray(Array):
    def __dlpack__(self, stream=None):
        self.fill(stream)
        return _python.PyCapsule_New(byref(self.managed.tensor), b"dltensor", None)


def torch_on(device, monkeypatch):
    """Gives a class that passes for torch's CUDA tensors. Its memory is pinned, so both the
    stand-in and torch's CPU operators can reach it. Those first wait for its current `stream`."""

    class CudaTensor(torch.Tensor):
        is_cuda, is_cpu, stream = True, False, 0

        @classmethod
        def of(cls, tensor):
            size = tensor.nbytes + 16
            start = device.new("cuMemAllocHost_v2", "cuMemFreeHost", c_size_t(size))
            memory = torch.frombuffer((c_uint8 * size).from_address(start), dtype=tensor.dtype)
            return memory[: tensor.numel()].view(tensor.shape).copy_(tensor).as_subclass(cls)

        @classmethod
        def __torch_function__(cls, function, kinds, args=(), kwargs=None):
            name = function.__name__
            if name in ("contiguous", "clone", "copy_", "tolist"):
                device.call("cuStreamSynchronize", c_void_p(cls.stream))
            result = super().__torch_function__(function, kinds, args, kwargs)
            if name in ("contiguous", "clone", "new_empty"):
                return cls.of(result.as_subclass(torch.Tensor))
            return result

    current = lambda _: types.SimpleNamespace(cuda_stream=CudaTensor.stream)  # noqa: E731
    monkeypatch.setattr(torch.cuda, "current_stream", current)
    return CudaTensor
