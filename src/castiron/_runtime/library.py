"""castiron.h and python.c, as ctypes sees them. ctypes releases the GIL around each call."""

import ctypes
import functools
import os
from contextvars import ContextVar
from ctypes import (
    POINTER,
    c_bool,
    c_char,
    c_char_p,
    c_int,
    c_int64,
    c_size_t,
    c_uint32,
    c_uint64,
    c_void_p,
)

from castiron._runtime import machine
from castiron._support.errors import Cancelled, Error, InputError, LoadError, RunError

_NAMES = {"windows": "castiron.dll", "macos": "libcastiron.dylib"}
PATH = os.path.join(os.path.dirname(__file__), _NAMES.get(machine.SYSTEM, "libcastiron.so"))
MAX_THREADS = 1024
gpu_driver: ContextVar[bytes | None] = ContextVar("gpu_driver", default=None)

BAD_INPUT, FAULT, CANCELLED = 7, 8, 10  # of `castiron_status`
_ERRORS = {BAD_INPUT: InputError, FAULT: RunError, CANCELLED: Cancelled}


class Message(ctypes.Structure):
    _fields_ = (("raw", c_char * 1024),)

    def __str__(self) -> str:
        raw: bytes = self.raw
        return raw.decode(errors="replace")

    def error(self, status: int) -> Error:
        return _ERRORS.get(status, LoadError)(str(self))

    def call_error(self, status: int) -> Error:
        return _ERRORS.get(status, RunError)(str(self))


class Options(ctypes.Structure):
    _fields_ = (
        ("size", c_uint64),
        ("threads", c_uint64),
        ("parallel_for", c_void_p),
        ("pool", c_void_p),
        ("map_file", c_uint64),
        ("delegates", c_void_p),
        ("gpu_device", c_uint64),
        ("gpu_driver", c_char_p),
    )


class Info(ctypes.Structure):
    _fields_ = (
        ("target", c_char_p),
        ("arena_bytes", c_uint64),
        ("threads", c_uint32),
        ("method_count", c_uint32),
        ("gpu_device", c_int64),
        ("gpu_name", c_char_p),
        ("why_no_gpu", c_char_p),
    )


class MethodCounts(ctypes.Structure):
    _fields_ = (
        ("name", c_char_p),
        ("input_count", c_uint32),
        ("output_count", c_uint32),
        ("step_count", c_uint32),
    )


class Tensor(ctypes.Structure):
    _fields_ = (("data", c_void_p), ("bytes", c_uint64), ("shape", POINTER(c_int64)))


class Call(ctypes.Structure):
    _fields_ = (
        ("size", c_uint64),
        ("method", c_uint32),
        ("tensor_count", c_uint32),
        ("tensors", POINTER(Tensor)),
        ("step_nanoseconds", POINTER(c_uint64)),
        ("on_device", c_char_p),
        ("stream", c_void_p),
    )


class CallFlags(ctypes.Structure):
    _fields_ = (("handles_signals", c_bool), ("running", c_bool))


class Facts(ctypes.Structure):
    _NAMES = "file_data file_bytes build threads state_bytes has_released gpu_stream"
    _fields_ = tuple((name, c_uint64) for name in _NAMES.split())


_MAKES_PROGRAM = (POINTER(Options), POINTER(c_void_p), POINTER(Message))
_SIGNATURES = {
    "castiron_load_file": (c_int, (c_char_p, *_MAKES_PROGRAM)),
    "castiron_load_memory": (c_int, (c_void_p, c_size_t, *_MAKES_PROGRAM)),
    "castiron_clone": (c_int, (c_void_p, *_MAKES_PROGRAM)),
    "castiron_free": (None, (c_void_p,)),
    "castiron_get_info": (POINTER(Info), (c_void_p,)),
    "castiron_get_method": (POINTER(MethodCounts), (c_void_p, c_uint32)),
    "castiron_bind": (c_int, (c_void_p, POINTER(Call), POINTER(Message))),
    "castiron_cancel": (None, (c_void_p,)),
    "castiron_reset": (None, (c_void_p,)),
    "castiron_seed": (c_int, (c_void_p, c_uint64, POINTER(Message))),
    "castiron_python_cpu_has": (c_bool, (c_char_p,)),
    "castiron_python_facts": (None, (c_void_p, POINTER(Facts))),
    "castiron_python_check": (
        c_int,
        (c_void_p, c_size_t, POINTER(Options), POINTER(c_int64), POINTER(Message)),
    ),
    "castiron_python_load_expendable": (c_int, (c_void_p, c_size_t, *_MAKES_PROGRAM)),
    "castiron_python_find_gpu": (c_int, (POINTER(Options), POINTER(Message))),
    "castiron_python_context": (c_void_p, (c_void_p,)),
    "castiron_python_read_gpu": (c_int, (c_void_p, c_void_p, c_void_p, c_uint64, POINTER(Message))),
    "castiron_python_gpu_allocate": (
        c_int,
        (c_void_p, c_uint64, c_void_p, POINTER(c_uint64), POINTER(Message)),
    ),
    "castiron_python_gpu_free": (None, (c_void_p, c_uint64)),
    "castiron_python_poison": (None, (c_void_p,)),
}
# It releases the GIL itself, and may leave an exception set. Typed arguments would slow each call.
_PythonRun = ctypes.PYFUNCTYPE(c_int)
_PYTHON_FUNCTIONS = """PyEval_SaveThread PyEval_RestoreThread PyGILState_Ensure PyGILState_Release
    PyErr_CheckSignals PyObject_CallFunction Py_DecRef""".split()


@functools.cache
def library() -> ctypes.CDLL:
    if not machine.IS_SUPPORTED:
        raise LoadError(machine.why_unsupported())
    try:
        loaded = ctypes.CDLL(PATH)
    except OSError as error:
        raise LoadError(
            f"castiron's runtime library cannot be loaded ({error}). "
            "Install castiron-compiler again, from its wheel or with `pip install .` in its clone."
        ) from None
    for name, (result, parameters) in _SIGNATURES.items():
        function = getattr(loaded, name)
        function.restype, function.argtypes = result, parameters
    for name in ("castiron_python_run", "castiron_python_run_batch", "castiron_python_step"):
        vars(loaded)[name] = _PythonRun((name, loaded))
    functions = [ctypes.cast(ctypes.pythonapi[name], c_void_p) for name in _PYTHON_FUNCTIONS]
    loaded.castiron_python_start((c_void_p * len(functions))(*functions))
    return loaded


@functools.cache
def cpu_has(feature: str) -> bool:
    """`feature` is spelled as in /proc/cpuinfo, on every system."""
    return bool(library().castiron_python_cpu_has(feature.encode()))
