"""One `castiron_program`, with its lifetime and its lock. It takes and returns flat ports."""

import contextlib
import ctypes
import math
import os
import sys
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from castiron._format.methods import Method
from castiron._format.records import HEADER
from castiron._format.tables import read_methods
from castiron._runtime.delegates import delegate_list, failure
from castiron._runtime.library import (
    Call,
    CallFlags,
    Facts,
    Message,
    Options,
    Tensor,
    gpu_driver,
    library,
)
from castiron._runtime.results import Results
from castiron._support.errors import LoadError, RunError


def check_file(file: memoryview) -> tuple[int | None, str]:
    """Checks a file and maps none of its code. Returns the build that would run, if any.

    The text says why there is none, or why code for a GPU was passed over.
    """
    build, message = ctypes.c_int64(), Message()
    options = Options(ctypes.sizeof(Options), gpu_driver=gpu_driver.get())
    status = library().castiron_python_check(
        _file_address(file), len(file), options, build, message
    )
    if status:
        raise message.error(status)
    return None if build.value < 0 else build.value, str(message)


class _Handle:
    """Frees a program when nothing refers to it, or to its file's bytes, any more."""

    def __init__(
        self,
        make: Callable[..., int],
        *source: object,
        threads: int | None,
        borrowed: memoryview | None,
        mmap: bool = False,
        device: int | None = None,
    ) -> None:
        self.pointer = ctypes.c_void_p()
        self.borrowed, self.threads = borrowed, threads
        message = Message()
        options = Options(ctypes.sizeof(Options), threads or 0, map_file=mmap)
        options.gpu_device, options.gpu_driver = device or 0, gpu_driver.get()
        options.delegates = ctypes.addressof(delegate_list())
        status = make(*source, options, self.pointer, message)
        if status:
            raise failure(message, status)
        finalizer = weakref.finalize(self, library().castiron_free, self.pointer)
        finalizer.atexit = False  # a daemon thread may still be in a call


class MethodCall:
    """The C structs for calls to one method, built once so that a call only sets pointers."""

    def __init__(self, handle: _Handle, index: int, method: Method, flags: CallFlags) -> None:
        ports = method.inputs + method.outputs
        tensors = (Tensor * len(ports))()
        self.struct = Call(ctypes.sizeof(Call), index, len(ports), tensors)
        self._tensors: list[Tensor] = list(tensors)
        self._message = Message()
        self._arguments = (
            handle.pointer,
            ctypes.byref(self.struct),
            ctypes.byref(self._message),
        )
        self._bind, self._run = library().castiron_bind, library().castiron_python_run
        self._flags = ctypes.byref(flags)
        self._results = [Results(port.dtype.numpy) for port in method.outputs]
        self._static_output_shapes = [port.upper_shape for port in method.outputs]

        self._is_dynamic = not all(port.is_static for port in ports)
        shapes = [(ctypes.c_int64 * len(port.shape))() for port in ports]
        self._input_shapes = shapes[: len(method.inputs)]
        self._output_shapes = shapes[len(method.inputs) :]
        if self._is_dynamic:
            for tensor, shape in zip(self._tensors, shapes, strict=True):
                tensor.shape = shape

    def run(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        outputs = self.prepare(inputs)
        if status := self._run(*self._arguments, self._flags):
            raise self._message.call_error(status)
        return self.results(outputs)

    def prepare(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Points `struct` at the inputs, and at the new outputs that it returns."""
        shapes = self._bind_sizes(inputs) if self._is_dynamic else self._static_output_shapes
        outputs = list(map(Results.empty, self._results, shapes))
        for tensor, array in zip(self._tensors, (*inputs, *outputs)):  # noqa: B905 (it is slow)
            tensor.data = _data_address(array)
            tensor.bytes = array.nbytes
        return outputs

    def results(self, outputs: list[np.ndarray]) -> list[np.ndarray]:
        return list(map(trimmed, outputs, self._output_shapes)) if self._is_dynamic else outputs

    def bind(self, inputs: Sequence[Any]) -> list[tuple[int, ...]]:
        """The most that each output needs, for inputs with these `shape`s."""
        return self._bind_sizes(inputs) if self._is_dynamic else self._static_output_shapes

    def run_on_stream(
        self, buffers: Sequence[tuple[int, int, bool]], stream: int, wait: bool
    ) -> list[tuple[int, ...]]:
        """After `bind`. Each port has an address, its bytes, and whether that is on the GPU.

        Returns the outputs' real shapes.
        """
        for tensor, buffer in zip(self._tensors, buffers, strict=True):
            tensor.data, tensor.bytes, _ = buffer
        try:
            self.struct.on_device = bytes(on_gpu for _, _, on_gpu in buffers)
            self.struct.stream = stream
            status = self._run(*self._arguments, self._flags)
        finally:
            self.struct.on_device = None
        if wait and not status:
            read = library().castiron_python_read_gpu
            status = read(self._arguments[0], None, None, 0, self._message)
        if status:
            raise self._message.call_error(status)
        if self._is_dynamic:
            return [tuple(shape[:]) for shape in self._output_shapes]
        return self._static_output_shapes

    def _bind_sizes(self, inputs: Sequence[Any]) -> list[tuple[int, ...]]:
        for shape, array in zip(self._input_shapes, inputs, strict=True):
            shape[:] = list(array.shape)
        if status := self._bind(*self._arguments):
            raise self._message.error(status)
        return [tuple(shape[:]) for shape in self._output_shapes]


def trimmed(
    output: np.ndarray, real_shape: "ctypes.Array[ctypes.c_int64] | Sequence[int]"
) -> np.ndarray:
    """A copy where data made it smaller, so that kept results do not each hold an upper bound."""
    shape = tuple(real_shape[:])
    if shape == output.shape:
        return output
    return output.reshape(-1)[: math.prod(shape)].reshape(shape).copy()


class _Origin:
    """Keeps a file open, so that it can be read again even after it is replaced or deleted."""

    def __init__(self, path: bytes) -> None:
        self._path, self._descriptor = os.fsdecode(path), -1
        if sys.platform != "win32":  # where nothing is released
            with contextlib.suppress(OSError):  # the load says why
                self._descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
                weakref.finalize(self, os.close, self._descriptor)

    def read_again(self, loaded: memoryview) -> memoryview:
        from castiron._format.sections import allocate

        file, done = allocate(len(loaded)), 0
        with contextlib.suppress(OSError, LoadError):
            while done < len(file) and (count := os.preadv(self._descriptor, [file[done:]], done)):
                done += count
            if file[: HEADER.size] == loaded[: HEADER.size]:  # its checksums lead to all others
                check_file(file)
                return file
        raise LoadError(
            f"{self._path}: the file was written into after this program was loaded from it, so "
            "the program cannot be saved or pickled. Load it again. To replace a file that is in "
            "use, rename another over it, as `save` does."
        )


class Instance:
    def __init__(
        self,
        handle: _Handle,
        methods: tuple[Method, ...] | None = None,
        origin: _Origin | None = None,
    ) -> None:
        facts = Facts()
        library().castiron_python_facts(handle.pointer, facts)
        memory = (ctypes.c_uint8 * facts.file_bytes).from_address(facts.file_data)
        vars(memory)["owner"] = handle
        self.file = memoryview(memory).cast("B").toreadonly()  # see `whole_file`
        self.methods = methods or read_methods(self.file)
        self._is_whole = not facts.has_released
        self._origin = None if self._is_whole else origin
        self.build: int = facts.build
        self.threads: int = facts.threads
        info = library().castiron_get_info(handle.pointer).contents
        self.target: str = info.target.decode(errors="replace")
        self.gpu: int | None = None if info.gpu_device < 0 else info.gpu_device
        self.gpu_name: str = info.gpu_name.decode(errors="replace")
        self.why_no_gpu: str = info.why_no_gpu.decode(errors="replace")
        self.gpu_stream: int = facts.gpu_stream
        self.handle = handle
        self._has_state = facts.state_bytes > 0
        self._flags = CallFlags()
        self._calls = {method: self._new_call(method) for method in range(len(self.methods))}
        self._lock = threading.RLock()  # signal handlers and finalizers run on its holder's thread
        self._owes_reset = False
        _instances.add(self)

    def whole_file(self) -> memoryview:
        """`file` may lack weights that were packed anew at load."""
        if self._is_whole:
            return self.file
        assert self._origin, "a program from expendable memory is only for running"
        return self._origin.read_again(self.file)

    @classmethod
    def from_path(
        cls, path: bytes, threads: int | None, mmap: bool, device: int | None
    ) -> "Instance":
        load, origin = library().castiron_load_file, _Origin(path)
        handle = _Handle(load, path, threads=threads, borrowed=None, mmap=mmap, device=device)
        try:
            return cls(handle, origin=origin)
        except LoadError as error:
            raise LoadError(f"{os.fsdecode(path)}: {error}") from None

    @classmethod
    def from_memory(cls, file: memoryview, threads: int | None, device: int | None) -> "Instance":
        load = library().castiron_load_memory
        return cls(
            _Handle(
                load, _file_address(file), len(file), threads=threads, borrowed=file, device=device
            )
        )

    @classmethod
    def from_expendable(cls, file: memoryview) -> "Instance":
        """`file` is from `allocate`, and loses the weights that are packed anew."""
        load = library().castiron_python_load_expendable
        return cls(_Handle(load, _file_address(file), len(file), threads=None, borrowed=file))

    def clone(self, threads: int | None = None) -> "Instance":
        clone, ours = library().castiron_clone, self.handle
        threads = threads or (self.threads if self.gpu is None else ours.threads)  # for delegates
        handle = _Handle(clone, ours.pointer, threads=threads, borrowed=ours.borrowed)
        return Instance(handle, self.methods, self._origin)

    def run(
        self,
        method: int,
        inputs: Sequence[Any],
        nanoseconds: object = None,
        runner: Callable[[MethodCall, Sequence[Any]], list[Any]] = MethodCall.run,
    ) -> list[Any]:
        """`inputs` are dense and aligned, with their ports' dtypes, ranks and static shapes.

        They are NumPy arrays, unless `runner` makes the call in its own way.
        """
        with self._lock:
            if self._flags.running:
                return self._stand_in().run(method, inputs, nanoseconds, runner)
            if self._owes_reset:
                self.reset()
            # Taken out while in use, since a signal handler may make a call between any two lines.
            call = self._calls.pop(method, None) or self._new_call(method)
            self._flags.handles_signals = threading.get_ident() == _main_thread
            if nanoseconds is not None:
                call.struct.step_nanoseconds = nanoseconds
            try:
                return runner(call, inputs)
            finally:
                if nanoseconds is not None:
                    call.struct.step_nanoseconds = None
                self._calls[method] = call

    def run_batch(
        self, method: int, clones: Sequence["Instance"], inputs: Sequence[Sequence[np.ndarray]]
    ) -> list[list[np.ndarray]]:
        """A call on each of `clones`, on this one's threads. Nothing else may be using any."""
        calls = [clone._calls.get(method) or clone._new_call(method) for clone in clones]
        outputs = list(map(MethodCall.prepare, calls, inputs))
        pointers, message = ctypes.c_void_p * len(clones), Message()
        self._flags.handles_signals = threading.get_ident() == _main_thread
        if status := library().castiron_python_run_batch(
            self.handle.pointer,
            pointers(*(clone.handle.pointer for clone in clones)),
            pointers(*(ctypes.addressof(call.struct) for call in calls)),
            len(calls),
            ctypes.byref(message),
            ctypes.byref(self._flags),
        ):
            raise message.call_error(status)
        return list(map(MethodCall.results, calls, outputs))

    def time_steps(self, method: int, inputs: Sequence[np.ndarray]) -> list[float]:
        steps = library().castiron_get_method(self.handle.pointer, method).contents.step_count
        nanoseconds = (ctypes.c_uint64 * steps)()
        self.run(method, inputs, nanoseconds)
        return [each * 1e-9 for each in nanoseconds]

    def cancel(self) -> None:
        library().castiron_cancel(self.handle.pointer)

    def reset(self) -> None:
        """From a signal handler that has interrupted a call, it takes effect after that call."""
        with self._lock:
            self._owes_reset = True
            if not self._flags.running:
                library().castiron_reset(self.handle.pointer)
                self._owes_reset = False

    def seed(self, seed: int) -> None:
        with self._lock:
            if self._flags.running:
                raise RunError("the seed cannot be set from inside one of the program's own calls")
            if self._owes_reset:
                self.reset()
            message = Message()
            if status := library().castiron_seed(self.handle.pointer, seed, message):
                raise message.error(status)

    def poison(self) -> None:
        with self._lock:
            library().castiron_python_poison(self.handle.pointer)

    def _new_call(self, method: int) -> MethodCall:
        return MethodCall(self.handle, method, self.methods[method], self._flags)

    def _stand_in(self) -> "Instance":
        """What serves a signal handler's call, while the arena is the interrupted call's."""
        if self._has_state:
            raise RunError(
                "the program was called from inside one of its own calls, as by a signal handler, "
                "while its state is half updated. Call a clone, or call after this call has ended."
            )
        return self.clone()


def _data_address(array: np.ndarray) -> int:
    try:  # four times as fast as the plain way
        return ctypes.addressof(ctypes.c_char.from_buffer(array))  # type: ignore[arg-type]
    except (TypeError, ValueError):  # read-only, or empty
        return array.ctypes.data


def _file_address(file: memoryview) -> int:
    return np.frombuffer(file, np.uint8).ctypes.data


_instances: weakref.WeakSet[Instance] = weakref.WeakSet()
_main_thread = threading.main_thread().ident


def _unlock_in_child() -> None:
    """The thread that held a lock during the fork does not exist in the child."""
    global _main_thread
    _main_thread = threading.get_ident()
    for instance in _instances:
        instance._lock = threading.RLock()
        instance._flags.running = False


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_unlock_in_child)
