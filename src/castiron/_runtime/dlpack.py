"""Other libraries' arrays on a GPU, and ours for them, by DLPack."""

import ctypes
import math
import types
import weakref
from ctypes import POINTER, c_char_p, c_int32, c_int64, c_uint8, c_uint16, c_uint64, c_void_p
from typing import Any, NamedTuple

import numpy as np

from castiron._runtime.instance import Instance
from castiron._runtime.library import Message, library
from castiron._support.dtypes import DType

_CUDA, _CUDA_MANAGED = 2, 13
_DEFAULT_STREAM = 1  # DLPack does not allow 0
_READ_ONLY, _COPIED = 1, 2
_KINDS = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex", 6: "bool"}
_CODES = {kind: code for code, kind in _KINDS.items()}

_capsule_name = ctypes.PYFUNCTYPE(c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_capsule_pointer = ctypes.PYFUNCTYPE(c_void_p, ctypes.py_object, c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", c_uint64),
        ("device_type", c_int32),
        ("device_id", c_int32),
        ("ndim", c_int32),
        ("code", c_uint8),
        ("bits", c_uint8),
        ("lanes", c_uint16),
        ("shape", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),
        ("byte_offset", c_uint64),
    )


class _Versioned(ctypes.Structure):
    _fields_ = (
        ("version", ctypes.c_uint32 * 2),
        ("manager", c_void_p),
        ("deleter", c_void_p),
        ("flags", c_uint64),
        ("tensor", _Tensor),
    )


class Borrowed(NamedTuple):
    address: int
    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in elements
    is_writable: bool
    capsule: object  # it is never consumed, so it frees the loan when it is dropped


def is_on_gpu(value: Any) -> bool:
    locate = getattr(value, "__dlpack_device__", None)
    return locate is not None and locate()[0] in (_CUDA, _CUDA_MANAGED)


def borrow(value: Any, stream: int) -> Borrowed:
    """Its library has `stream` wait for the work that makes the array."""
    stream = stream or _DEFAULT_STREAM
    try:
        capsule = value.__dlpack__(stream=stream, max_version=(1, 0))
    except TypeError:  # it is older than DLPack 1
        capsule = value.__dlpack__(stream=stream)
    tensor, flags = _open(capsule)
    shape = tuple(tensor.shape[: tensor.ndim])
    strides = tuple(tensor.strides[: tensor.ndim]) if tensor.strides else dense_strides(shape)
    kind = _KINDS.get(tensor.code, f"type {tensor.code} of bits: ")
    dtype = kind if (kind, tensor.bits) == ("bool", 8) else f"{kind}{tensor.bits}"
    dtype += f"x{tensor.lanes}" * (tensor.lanes != 1)
    is_writable = not flags & (_READ_ONLY | _COPIED)
    return Borrowed(tensor.data + tensor.byte_offset, dtype, shape, strides, is_writable, capsule)


def dense_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def layout(
    address: int, itemsize: int, shape: tuple[int, ...], strides: tuple[int, ...], owner: object
) -> np.ndarray:
    """Describes a GPU's memory to NumPy. To read an element, or to print it, would crash."""
    interface = {
        "version": 3,
        "data": (address, False),
        "typestr": f"<u{itemsize}",
        "shape": shape,
        "strides": tuple(stride * itemsize for stride in strides),
    }
    return np.asarray(types.SimpleNamespace(__array_interface__=interface, owner=owner))


def _open(capsule: object) -> tuple[_Tensor, int]:
    name = _capsule_name(capsule)
    if name == b"dltensor":
        return _Tensor.from_address(_capsule_pointer(capsule, name)), 0
    if name == b"dltensor_versioned":
        managed = _Versioned.from_address(_capsule_pointer(capsule, name))
        if managed.version[0] == 1:
            return managed.tensor, managed.flags
    raise BufferError("its capsule is not of DLPack 0 or 1")


class GpuArray:
    """A finished result in a GPU's memory. It is for any `from_dlpack`, or for a program."""

    def __init__(
        self, instance: Instance, dtype: DType, shape: tuple[int, ...], source: int | None = None
    ) -> None:
        self.shape, self._dtype, self._instance = shape, dtype, instance
        address, message, size = c_uint64(), Message(), math.prod(shape) * dtype.itemsize
        allocate = library().castiron_python_gpu_allocate
        if status := allocate(instance.handle.pointer, size, source, address, message):
            raise message.call_error(status)
        self.address = address.value
        weakref.finalize(self, _free, instance, self.address).atexit = False

    @property
    def dtype(self) -> str:
        return self._dtype.name

    def copy(self) -> "GpuArray":
        return self._first(self.shape)

    def __dlpack_device__(self) -> tuple[int, int]:
        return _CUDA, self._instance.gpu or 0

    def __dlpack__(
        self,
        *,
        stream: int | None = None,  # it has nothing to wait for
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> object:
        if dl_device is not None and tuple(dl_device) != self.__dlpack_device__():
            raise BufferError(f"{self} can only be exported to its own GPU")
        array = self.copy() if copy else self
        strides = dense_strides(self.shape)
        # NumPy's capsule keeps its array alive, and so ours. Only the labels need changing.
        capsule = layout(
            array.address, self._dtype.itemsize, self.shape, strides, array
        ).__dlpack__()
        tensor, _ = _open(capsule)
        tensor.device_type, tensor.device_id = self.__dlpack_device__()
        tensor.code = _CODES[self.dtype.rstrip("0123456789")]
        return capsule

    def __repr__(self) -> str:
        return f"<castiron array {self.dtype}{list(self.shape)} on cuda:{self._instance.gpu}>"

    def _first(self, shape: tuple[int, ...]) -> "GpuArray":
        """A copy of as many of its first elements as fill that shape."""
        return GpuArray(self._instance, self._dtype, shape, self.address)


def _free(instance: Instance, address: int) -> None:
    library().castiron_python_gpu_free(instance.handle.pointer, address)
