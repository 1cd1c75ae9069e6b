"""A compiled model, ready to call and to save.

Loading and calling are often all that a process does, so the rest imports what it needs late.
"""

import functools
import numbers
import os
import pickle
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, SupportsIndex

import numpy as np

from castiron._format.methods import Method
from castiron._format.tables import read_methods
from castiron._runtime import machine
from castiron._runtime.argument_changes import assign, out_of_reach, with_copies
from castiron._runtime.arguments import Signature, unflatten
from castiron._runtime.instance import Instance, check_file
from castiron._runtime.library import MAX_THREADS
from castiron._runtime.tensors import Inputs, from_pairs, is_torch, to_pairs, to_torch
from castiron._support.errors import InputError, LoadError

if TYPE_CHECKING:
    from castiron._format.bundle import Bundle, Routine
    from castiron._runtime.gpu_tensors import GpuMethod


class _Unrunnable(NamedTuple):
    """Stands for an Instance where the file is sound but this machine cannot run it."""

    file: memoryview
    methods: tuple[Method, ...]
    reason: str

    def whole_file(self) -> memoryview:
        return self.file


class Program:
    """A compiled model, from `castiron.compile` or `castiron.load`.

    Call it with the model's own arguments. It returns the model's own nesting, with torch tensors
    if it was given any and NumPy arrays otherwise. Calls from several threads take turns. On a GPU,
    tensors that are already there are used in place, and the results stay there.
    """

    __module__ = "castiron"

    def __init__(self, loaded: Instance | _Unrunnable, threads: int | None, index: int = 0) -> None:
        self._loaded = loaded
        self._threads = threads  # as asked for, since the default depends on the machine
        self._index = index
        self._method = loaded.methods[index]
        self._signature = Signature(self._method)
        self._inputs = Inputs(self._method.inputs)
        self._has_complex_ports = bool(self._method.complex_ports)
        self._is_on_gpu = isinstance(loaded, Instance) and loaded.gpu is not None

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        values = self._signature.flatten(args, kwargs)
        if assignments := self._method.assignments:
            values = with_copies(values, [each["input"] for each in assignments if "input" in each])
        if self._has_complex_ports:
            outputs = self._run(list(map(to_pairs, values, self._method.inputs)))
            outputs = list(map(from_pairs, outputs, self._method.outputs))
        else:
            outputs = self._run(values)
        if any(map(is_torch, values)):
            outputs = [
                to_torch(each, port.dtype) if isinstance(each, np.ndarray) else each
                for each, port in zip(outputs, self._method.outputs, strict=True)
            ]
        if assignments:
            given = self._signature.by_name(args, kwargs)
            assign(self._method, given, {"input": values, "output": outputs})
        return unflatten(self._method.result, outputs)

    @property
    def target(self) -> str | None:
        """The target whose code runs here, as "cuda" or "x86_64-v3". None if none can."""
        return self._loaded.target if isinstance(self._loaded, Instance) else None

    @property
    def device(self) -> str | None:
        """Where that code runs: "cpu", or a GPU, as "cuda:0". None if it cannot run here."""
        if not isinstance(self._loaded, Instance):
            return None
        return "cpu" if self._loaded.gpu is None else f"cuda:{self._loaded.gpu}"

    def method(self, name: str) -> "Program":
        """This program, calling the method `name`. The two share their state and take turns."""
        names = [method.name for method in self._loaded.methods]
        if name not in names:
            raise InputError(f"there is no method {name!r}; the program has {', '.join(names)}")
        return Program(self._loaded, self._threads, names.index(name))

    def clone(self, threads: int | None = None) -> "Program":
        """A program that shares code and weights, starts from the initial state, and can run at
        the same time as this one. `threads` is as for `load`; by default it has this one's."""
        threads, loaded = _checked_threads(threads), self._loaded
        if isinstance(loaded, Instance):
            loaded = loaded.clone(threads)
        return Program(loaded, threads or self._threads, self._index)

    def reset(self) -> None:
        """Restores the state to what it was at compile time."""
        if isinstance(self._loaded, Instance):
            self._loaded.reset()

    def seed(self, seed: int) -> None:
        """Starts the model's random draws afresh from `seed`, and leaves other state alone.

        The initial state has the seed 0. The numbers are not those that PyTorch gives for a seed.
        """
        if not (isinstance(seed, numbers.Integral) and 0 <= int(seed) < 2**64):
            raise InputError(f"seed must be an integer from 0 to 2**64 - 1, got {seed!r}")
        self._instance().seed(int(seed))

    def cancel(self) -> None:
        """Has the call that is running, if any, raise `Cancelled`. It is for another thread or a
        signal handler, and does not wait. The call may have changed part of the state."""
        if isinstance(self._loaded, Instance):
            self._loaded.cancel()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the `.iron` file, with the initial state, whole or not at all."""
        from castiron._support.atomic_file import atomic_file

        with atomic_file(path) as file:
            file.write(self._loaded.whole_file())

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        """A pickle holds the file, so a copy starts from the initial state."""
        file = self._loaded.whole_file()
        contents = pickle.PickleBuffer(file) if int(protocol) >= 5 else bytes(file)
        device = self._loaded.gpu if isinstance(self._loaded, Instance) else None
        return _unpickle, (contents, self._threads, self._index, device)

    def __repr__(self) -> str:
        inputs, outputs = (
            ", ".join(f"{port.name}: {port.dtype}{port.shape_text}" for port in ports)
            for ports in (self._method.inputs, self._method.outputs)
        )
        return f"<castiron.Program {self._method.name}({inputs}) -> ({outputs})>"

    def _instance(self) -> Instance:
        if isinstance(self._loaded, _Unrunnable):
            raise LoadError(self._loaded.reason)
        return self._loaded

    @functools.cached_property
    def _gpu_method(self) -> "GpuMethod":
        from castiron._runtime.gpu_tensors import GpuMethod

        return GpuMethod(self._instance(), self._index)

    def _run(self, values: Sequence[object]) -> list[Any]:
        instance = self._instance()
        if self._method.reaches:
            values = with_copies(values, out_of_reach(self._method, values))
        if self._is_on_gpu and any(type(value) is not np.ndarray for value in values):
            outputs = self._gpu_method.run(values)
            if outputs is not None:
                return outputs
        views = self._inputs.views(values)
        dense = self._inputs.dense(views)
        outputs = instance.run(self._index, dense)
        self._inputs.write_back(values, views, dense)
        return outputs


def load(
    path: str | os.PathLike[str],
    threads: int | None = None,
    *,
    mmap: bool = False,
    device: int | None = None,
) -> Program:
    """Reads and checks a `.iron` file. The file is a program: running it means trusting it.

    `threads` counts the caller's. The default is the big cores that the process may use.
    `mmap` maps the file instead of reading it, so that processes share its pages. The file may
    then be replaced, as `save` does, but writing into it can crash the process.

    A file with code for a GPU uses the first one, or else falls back on its code for the CPU.
    `device` is CUDA's number for a GPU that it must use.
    """
    threads, device = _checked_threads(threads), _checked_device(device)
    encoded = os.fsencode(path)
    if b"\0" in encoded:
        raise LoadError(f"{path!r}: cannot read the file: its name holds a null character")
    instance = Instance.from_path(encoded, threads, bool(mmap), device)
    if device is not None and instance.gpu is None:
        why = instance.why_no_gpu or 'the file has no GPU code to run. Compile with target="cuda"'
        raise LoadError(f"{os.fsdecode(path)}: device {device} was asked for, and {why}")
    return Program(instance, threads)


def from_bundle(bundle: "Bundle", threads: int | None = None) -> Program:
    """If this machine cannot run it, the program can be saved, and a call raises LoadError."""
    from castiron._format.writer import write_bundle

    threads = _checked_threads(threads)
    return Program(_borrow(write_bundle(bundle), threads), threads)


def only_to_run(bundle: "Bundle") -> Program:
    """It cannot be saved. As after `load`, a weight that it packs is in memory only once."""
    from castiron._format.writer import write_bundle

    return Program(Instance.from_expendable(write_bundle(bundle)), None)


def run_ports(
    program: Program, arrays: Sequence[object], method: str | None = None
) -> list[np.ndarray]:
    """One call, from the flat inputs to the flat outputs."""
    return _with_ports(program, arrays, method)._run(arrays)


def time_steps(
    program: Program, arrays: Sequence[object], method: str | None = None
) -> list[float]:
    """The seconds that one call spends in each step, the binding step first."""
    program = _with_ports(program, arrays, method)
    dense = program._inputs.dense(program._inputs.views(arrays))
    return program._instance().time_steps(program._index, dense)


def poison(program: Program) -> None:
    """Fills the arena and scratch with NaN, to expose code that reads what it has not written."""
    program._instance().poison()


class Description(NamedTuple):
    methods: tuple[Method, ...]
    method: Method  # the one that a call runs
    target: str  # of the build that runs here or, if none does, of the first
    routines: tuple["Routine", ...]  # that build's, one for each method
    threads: int  # 0 if it cannot run here
    file_bytes: int
    bundle: "Bundle"  # with the weights of `Instance.file`
    gpu_name: str = ""  # of the GPU that runs it


def describe(program: Program) -> Description:
    from castiron._format.reader import read_bundle

    loaded = program._loaded
    index, threads = (loaded.build, loaded.threads) if isinstance(loaded, Instance) else (0, 0)
    bundle, size = read_bundle(loaded.file), len(loaded.file)
    build = bundle.builds[index]
    gpu_name = loaded.gpu_name if isinstance(loaded, Instance) else ""
    return Description(
        loaded.methods,
        program._method,
        build.target,
        build.routines,
        threads,
        size,
        bundle,
        gpu_name,
    )


def _with_ports(program: Program, arrays: Sequence[object], method: str | None) -> Program:
    program = program if method is None else program.method(method)
    ports = program._method.inputs
    if len(arrays) != len(ports):
        names = ", ".join(f"'{port.name}'" for port in ports) or "none"
        raise InputError(f"{program._method.name} takes the inputs {names}; got {len(arrays)}")
    return program


def _checked_threads(threads: object) -> int | None:
    if threads is None:
        return None
    if isinstance(threads, numbers.Integral) and 1 <= int(threads) <= MAX_THREADS:
        return int(threads)
    raise InputError(f"threads must be None or an integer from 1 to {MAX_THREADS}, got {threads!r}")


def _checked_device(device: object) -> int | None:
    if device is None:
        return None
    if isinstance(device, numbers.Integral) and 0 <= int(device) < 2**31:
        return int(device)
    raise InputError(f"device must be None or a GPU's number, as 0; got {device!r}")


def _unpickle(contents: Any, threads: int | None, index: int, device: int | None = None) -> Program:
    from castiron._format.sections import allocate

    source = memoryview(contents).cast("B")
    file = allocate(len(source))
    file[:] = source
    return Program(_borrow(file, threads, device), threads, index)


def _borrow(
    file: memoryview, threads: int | None, device: int | None = None
) -> Instance | _Unrunnable:
    """A machine that cannot run a sound file can still save it, or pass it on."""
    try:
        return Instance.from_memory(file, threads, device)
    except LoadError as error:
        if machine.IS_SUPPORTED:
            check_file(file)
        return _Unrunnable(file.toreadonly(), read_methods(file), str(error))
