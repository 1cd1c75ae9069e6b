"""One C delegate that stands for all of Python's."""

import ctypes
import functools
import math
import threading
from collections.abc import Callable
from ctypes import CFUNCTYPE, POINTER, c_char_p, c_int, c_int64, c_uint32, c_uint64, c_void_p
from typing import TYPE_CHECKING, Any

import numpy as np

from castiron._runtime.library import FAULT, Message, library
from castiron._support.dtypes import DType
from castiron._support.errors import Error, RunError

if TYPE_CHECKING:  # it is slow to import, and most files have no regions
    from castiron._runtime.registry import Runner


class Operand(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p),
        ("shape", POINTER(c_int64)),
        ("rank", c_uint32),
        ("dtype", c_uint32),
    )

    def array(self) -> np.ndarray:
        shape, dtype = self.shape[: self.rank], DType(self.dtype).numpy
        size = math.prod(shape) * dtype.itemsize
        memory: Any = (ctypes.c_char * size).from_address(self.data) if size else bytearray()
        return np.frombuffer(memory, dtype).reshape(shape)


class _Region(ctypes.Structure):
    _fields_ = (
        ("delegate", c_char_p),
        ("payload", c_void_p),
        ("bytes", c_uint64),
        ("threads", c_uint64),
    )


_Open = CFUNCTYPE(c_int, c_void_p, POINTER(_Region), POINTER(c_void_p), POINTER(Message))
_Close = CFUNCTYPE(None, c_void_p)


class _Delegate(ctypes.Structure):
    _fields_ = (
        ("size", c_uint64),
        ("name", c_char_p),
        ("user", c_void_p),
        ("open", _Open),
        ("run", c_void_p),
        ("close", _Close),
    )


_regions: dict[int, object] = {}  # what each handle points to, kept alive
_thread = threading.local()


def run_on(runner: "Runner", operands: Any, input_count: int, output_count: int) -> None:
    arrays = [operand.array() for operand in operands[: input_count + output_count]]
    outputs, results = arrays[input_count:], runner(arrays[:input_count])
    wanted, got = ([f"{x.dtype}{list(x.shape)}" for x in side] for side in (outputs, results))
    if got != wanted:
        raise RunError(f"the delegate gave {', '.join(got)}, and should give {', '.join(wanted)}")
    for output, result in zip(outputs, results, strict=True):
        output[...] = result


def failure(message: Message, status: int) -> BaseException:
    """What to raise for a status. An interrupt that a delegate met goes on from here."""
    interrupt: BaseException | None = vars(_thread).pop("interrupt", None)
    return interrupt or message.error(status)


def _report(problem: BaseException, message: Message) -> None:
    from castiron._runtime.registry import describe_failure

    text = str(problem) if isinstance(problem, Error) else describe_failure(problem)
    text = text.lstrip("\0") or type(problem).__name__  # an empty message means success
    message.raw = text.encode(errors="replace")[: Message.raw.size - 1]


def _run(
    runner: "Runner", operands: int, input_count: int, output_count: int, message: int
) -> None:
    try:
        run_on(runner, ctypes.cast(operands, POINTER(Operand)), input_count, output_count)
    except Exception as problem:
        _report(problem, Message.from_address(message))


def _with_status(function: Callable[..., None]) -> Callable[..., int]:
    """No exception can pass through C. The last argument is the message to fill."""

    def guarded(*arguments: Any) -> int:
        try:
            function(*arguments[:-1])
        except BaseException as problem:
            if not isinstance(problem, Exception):
                _thread.interrupt = problem
            _report(problem, arguments[-1].contents)
            return FAULT
        return 0

    return guarded


def _open(_: None, pointer: Any, handle: Any) -> None:
    from castiron._runtime.registry import loaded

    region = pointer.contents
    payload = bytes((ctypes.c_char * region.bytes).from_address(region.payload))
    run = functools.partial(_run, loaded(region.delegate.decode(), payload, region.threads))
    _regions[id(run)] = run
    handle[0] = id(run)


@functools.cache
def delegate_list() -> "ctypes.Array[Any]":
    """For `castiron_options`."""
    for_any_name = _Delegate(
        size=ctypes.sizeof(_Delegate),
        open=_OPEN,
        run=ctypes.cast(library().castiron_python_run_region, c_void_p),
        close=_CLOSE,
    )
    return (POINTER(_Delegate) * 2)(ctypes.pointer(for_any_name))


_OPEN, _CLOSE = _Open(_with_status(_open)), _Close(_regions.pop)
