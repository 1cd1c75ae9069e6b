"""Opens an ONNX file, and reads its tensors, whether they lie in it or beside it."""

import math
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import TensorProto, helper, numpy_helper

from castiron._ir.graph import Value, constant
from castiron._reference.tensors import Unsupported
from castiron._support.dtypes import DType
from castiron._support.errors import CompileError

OLDEST_OPSET = 7  # before it, operands did not broadcast as NumPy's do

_DTYPES: dict[int, DType] = {
    TensorProto.FLOAT: DType.float32,
    TensorProto.DOUBLE: DType.float64,
    **{
        getattr(TensorProto, dtype.name.upper()): dtype
        for dtype in DType
        if dtype not in (DType.float32, DType.float64)
    },
}
CODES = {dtype: code for code, dtype in _DTYPES.items()}

# Integers that only quantisation uses: the dtype that holds each kind, and its range.
WIDENED: dict[int, tuple[DType, int, int]] = {
    TensorProto.INT2: (DType.int8, -2, 1),
    TensorProto.UINT2: (DType.uint8, 0, 3),
    TensorProto.INT4: (DType.int8, -8, 7),
    TensorProto.UINT4: (DType.uint8, 0, 15),
    TensorProto.UINT16: (DType.int32, 0, 65535),
}


@dataclass(frozen=True)
class Widened:
    """Integers of the ONNX type `code`, in a dtype that castiron has."""

    value: Value
    code: int


def type_name(code: int) -> str:
    return TensorProto.DataType.Name(code).lower() if code in TensorProto.DataType.values() else "?"


def dtype_of(code: int) -> DType:
    if code not in _DTYPES:
        raise Unsupported(f"{type_name(code)} tensors are not supported")
    return _DTYPES[code]


def opsets_of(owner: onnx.ModelProto | onnx.FunctionProto) -> dict[str, int]:
    return {domain_of(entry): entry.version for entry in owner.opset_import}


def domain_of(item: Any) -> str:
    return "" if item.domain == "ai.onnx" else str(item.domain)


@dataclass(frozen=True)
class File:
    proto: onnx.ModelProto
    path: Path | None
    external: dict[str, np.ndarray] = field(default_factory=dict)  # the mapped files, by location

    def array(self, tensor: TensorProto) -> np.ndarray:
        try:
            if tensor.data_location != TensorProto.EXTERNAL:
                return numpy_helper.to_array(tensor)
            data = self.external_bytes(tensor)
            if tensor.data_type in _DTYPES:
                return data.view(helper.tensor_dtype_to_np_dtype(tensor.data_type)).reshape(
                    tensor.dims
                )
            whole = TensorProto(data_type=tensor.data_type, dims=tensor.dims, raw_data=bytes(data))
            return numpy_helper.to_array(whole)
        except (ValueError, TypeError, KeyError) as error:
            raise CompileError(f"The model's tensor {tensor.name!r} is damaged: {error}") from None

    def tensor(self, tensor: TensorProto | onnx.SparseTensorProto) -> Value | Widened:
        if isinstance(tensor, TensorProto):
            code, array = tensor.data_type, self.array(tensor)
        else:
            code, values = tensor.values.data_type, self.array(tensor.values)
            places, array = self.array(tensor.indices), np.zeros(tensor.dims, values.dtype)
            (array.reshape(-1) if places.ndim == 1 else array)[tuple(np.atleast_2d(places.T))] = (
                values
            )
        if code in WIDENED:
            return Widened(constant(array.astype(WIDENED[code][0].numpy)), code)
        dtype = dtype_of(code)
        return constant(np.require(array.view(dtype.numpy), requirements="A"), dtype)

    def external_bytes(self, tensor: TensorProto) -> np.ndarray:
        entries = {entry.key: entry.value for entry in tensor.external_data}
        location = entries.get("location", "")
        if location not in self.external:
            self.external[location] = self._mapped(location)
        itemsize = _DTYPES[tensor.data_type].itemsize if tensor.data_type in _DTYPES else None
        data, start = self.external[location], int(entries.get("offset", 0))
        usual = math.prod(tensor.dims) * itemsize if itemsize else len(data) - start
        length = int(entries.get("length", usual))
        if min(start, length) < 0 or start + length > len(data):
            raise CompileError(
                f"The model's weights in {location!r} are cut short: {tensor.name!r} ends at byte "
                f"{start + length}, and the file has {len(data)}. Copy or download it again."
            )
        return data[start : start + length]

    def _mapped(self, location: str) -> np.ndarray:
        if self.path is None:
            raise CompileError(
                f"The model's weights are in {location!r}, and a ModelProto does not say where "
                "that is. Give the model's path, or load it with its external data."
            )
        path = self.path.parent / location
        # In the Hugging Face cache, the model and its weights are both links into another folder.
        folders = (self.path.parent.resolve(), self.path.resolve().parent)
        is_plain = not Path(location).is_absolute() and ".." not in Path(location).parts
        if not (is_plain and any(map(Path(os.path.realpath(path)).is_relative_to, folders))):
            raise CompileError(
                f"The model asks for weights from {location!r}, which is outside its folder. "
                "castiron reads none from there."
            )
        if not path.is_file():
            raise CompileError(
                f"The model keeps its weights in {location!r}, and there is no such file beside "
                f"{self.path.name}. Copy or download it too."
            )
        if not path.stat().st_size:
            return np.zeros(0, np.uint8)
        return np.asarray(np.memmap(path, np.uint8, "r"))


def open_file(source: str | os.PathLike[str] | onnx.ModelProto) -> File:
    if isinstance(source, onnx.ModelProto):
        file, name = File(source, None), "The ModelProto"
    else:
        name = os.fspath(source)
        try:
            file = File(onnx.load(name, "protobuf", load_external_data=False), Path(name))
        except OSError as error:
            raise CompileError(f"Cannot read {name}: {error.strerror}.") from None
        except DecodeError:
            raise CompileError(
                f"{name} is not a whole ONNX model: it is damaged or cut short. Copy or download "
                "it again."
            ) from None
    if not file.proto.graph.output:
        raise CompileError(f"{name} holds no ONNX graph with outputs. Export or download it again.")
    opset, newest = opsets_of(file.proto).get("", OLDEST_OPSET), onnx.defs.onnx_opset_version()
    if opset > newest:
        raise CompileError(
            f"{name} uses opset {opset}, and the installed onnx knows them up to {newest}. "
            "Upgrade it: pip install -U onnx onnxruntime"
        )
    return file
