"""Runs a GPU's build on the CPU: the same kernel C, behind a stand-in for NVIDIA's driver.

The stand-in cannot run PTX. It runs a module's twin, which is the module's C compiled for the CPU.
"""

import contextlib
import ctypes
import functools
import multiprocessing.util
import os
import shutil
import tempfile
import threading
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import xxhash

from castiron._backends.cpu import targets
from castiron._backends.cpu.toolchain.commands import writing_temporary_files
from castiron._backends.cuda.emulator import building
from castiron._runtime import machine
from castiron._runtime.gpu import using_driver
from castiron._support.errors import CompileError


class Gpu(NamedTuple):
    """What the stand-in says that the machine has."""

    devices: int = 1
    capability: int = 80  # as in sm_80
    memory_bytes: int = 64 << 30
    version: int = 12040  # of the driver, as `cuDriverGetVersion` gives it


class Counts(NamedTuple):
    """The first five are of what is live now. The rest add up over the life of the process."""

    allocations: int
    allocated_bytes: int
    pinned_allocations: int
    handles: int  # of modules, functions, streams, events, graphs and nodes
    context_references: int
    kernel_launches: int  # outside graphs
    graph_instantiations: int
    graph_launches: int
    node_updates: int
    bytes_to_device: int
    bytes_to_host: int
    bytes_within_device: int


_STAND_IN = "stand-in.so"
_USUAL = Gpu()
_lock = threading.RLock()
_running: list[Gpu] = []


@contextlib.contextmanager
def running(gpu: Gpu | None = None) -> Iterator[Path]:
    """Makes the stand-in the driver of what is loaded inside, and yields its path. With no `gpu`,
    a nested use keeps the outer one. On leaving, a kernel's fault is forgotten."""
    with _lock:
        library = _library()
        _running.append(gpu := gpu or _current())
        _apply_settings()
    try:
        with using_driver(_folder() / _STAND_IN):
            yield _folder() / _STAND_IN
    finally:
        with _lock:
            library.emulator_reset()
            del _running[max(i for i, each in enumerate(_running) if each is gpu)]
            _apply_settings()


def is_running() -> bool:
    return bool(_running)


def add_twins(
    sources: Sequence[str], modules: Sequence[bytes], advance: Callable[[int, int], None]
) -> None:
    """Lets the stand-in load these PTX modules, for the rest of the process."""
    twins = building.build_twins(sources, targets.native(), advance)
    for ptx, twin in zip(modules, twins, strict=True):
        _install(f"{xxhash.xxh64_hexdigest(ptx)}.so", twin)


def environment(gpu: Gpu | None = None) -> dict[str, str]:
    """The variables that make the stand-in a child process's libcuda, with this one's twins."""
    with _lock:
        _library()
    searched = [str(_folder()), *filter(None, [os.environ.get("LD_LIBRARY_PATH")])]
    return {
        "LD_LIBRARY_PATH": os.pathsep.join(searched),
        "CASTIRON_EMULATED_GPU": " ".join(map(str, gpu or _current())),
    }


def counts() -> Counts:
    with _lock:
        return Counts(*_numbers("emulator_counts", len(Counts._fields)))


def _current() -> Gpu:
    return _running[-1] if _running else _USUAL


def _apply_settings() -> None:
    _numbers("emulator_settings", len(Gpu._fields))[:] = list(_current())


def _numbers(symbol: str, count: int) -> "ctypes.Array[ctypes.c_int64]":
    return (ctypes.c_int64 * count).in_dll(_library(), symbol)


@functools.cache
def _library() -> ctypes.CDLL:
    if machine.SYSTEM != "linux":
        raise CompileError(
            "This machine has no usable GPU to check the cuda kernels on, and their emulator runs "
            "only on Linux. Compile on Linux or beside a GPU. Or pass verify=False (--no-verify), "
            "and run `castiron verify` on the GPU's machine."
        )
    path = _install(_STAND_IN, building.build_driver(targets.native()))
    try:
        library = ctypes.CDLL(str(path), ctypes.RTLD_LOCAL)
    except OSError as error:
        raise CompileError(
            f"Cannot load the GPU emulator: {error}. Set TMPDIR to a folder that is not mounted "
            "noexec."
        ) from None
    # Only a child has this folder on its search path, so only a child can find it by this name.
    with writing_temporary_files():
        path.with_name("libcuda.so.1").symlink_to(_STAND_IN)
    return library


def _install(name: str, contents: bytes) -> Path:
    with _lock, writing_temporary_files():
        path = _folder() / name
        if not path.exists():
            aside = path.with_suffix(f".{os.getpid()}")
            aside.write_bytes(contents)
            aside.replace(path)
        return path


@functools.cache
def _folder() -> Path:
    """The stand-in looks for twins beside itself."""
    folder = Path(tempfile.mkdtemp(prefix="castiron-emulator-")).absolute()
    # Unlike `atexit`, this also runs in a worker of `multiprocessing`, and never in a fork of us.
    multiprocessing.util.Finalize(None, shutil.rmtree, (folder, True), exitpriority=0)
    return folder
