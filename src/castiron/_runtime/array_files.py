"""Inputs and outputs as `.npy` and `.npz` files."""

import os
import zipfile
from collections.abc import Mapping, Sequence
from types import SimpleNamespace

import numpy as np

from castiron._format.bundle import Method
from castiron._runtime.tensors import to_pairs
from castiron._support.atomic_file import atomic_file
from castiron._support.dtypes import DType
from castiron._support.errors import InputError

_NPY_MAGIC, _ZIP_MAGIC = b"\x93NUMPY", b"PK"


def is_array_file(path: str) -> bool:
    """By its name or its first bytes. A pipe is left unread."""
    if path.lower().endswith((".npy", ".npz")):
        return True
    if not os.path.isfile(path):
        return False
    with open(path, "rb") as file:
        return file.read(len(_NPY_MAGIC)).startswith((_NPY_MAGIC, _ZIP_MAGIC))


def read_inputs(paths: Sequence[str], method: Method) -> list[np.ndarray]:
    names = [port.name for port in method.inputs]
    arrays = []
    for path in paths:
        contents = _read(path)
        if isinstance(contents, np.ndarray):
            arrays.append(contents)
        elif len(paths) > 1:
            raise InputError(f"{path}: a .npz holds all the inputs, so it must be the only file")
        elif list(contents) == [f"arr_{place}" for place in range(len(names))]:
            arrays += contents.values()  # as numpy.savez names them
        elif set(contents) != set(names):
            raise InputError(
                f"{path}: {method.name} needs the arrays {names}, got {list(contents)}"
            )
        else:
            arrays += [contents[name] for name in names]
    for place, (port, array) in enumerate(zip(method.inputs, arrays, strict=False)):
        if port.dtype is DType.bfloat16 and array.dtype == "V2":  # as ml_dtypes' type is saved
            arrays[place] = array.view(port.dtype.numpy)
        elif array.dtype.kind == "c":
            arrays[place] = to_pairs(array, port)
    return arrays


def read_array(path: str) -> np.ndarray:
    if not isinstance(contents := _read(path), np.ndarray):
        raise InputError(f"{path}: needs to be a .npy file, with one array")
    return contents


def write_npy(path: str, array: np.ndarray) -> None:
    """Given a real file, NumPy goes around it to C's stdio, and can miss a full disk."""
    with atomic_file(path) as file:
        np.save(SimpleNamespace(write=file.write), array)


def write_npz(path: str, arrays: Mapping[str, np.ndarray]) -> None:
    """`np.savez` would take an output called `file` for its own parameter."""
    with atomic_file(path) as file, zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array)


def _read(path: str) -> np.ndarray | dict[str, np.ndarray]:
    with open(path, "rb") as file:
        if not file.peek(len(_NPY_MAGIC)).startswith((_NPY_MAGIC, _ZIP_MAGIC)):
            raise InputError(f"{path}: not a .npy or .npz file; write one with numpy.save")
        try:
            contents = np.load(file, allow_pickle=False)
            if not isinstance(contents, np.ndarray):
                return {name: np.asarray(member) for name, member in contents.items()}
        except Exception as error:  # NumPy lets its parsers' and zipfile's own errors through
            raise InputError(f"{path}: cannot read its arrays: {error}") from None
        if file.read(1):
            raise InputError(f"{path}: it holds more than one array; save each to its own file")
        return contents
