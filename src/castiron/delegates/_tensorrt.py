"""NVIDIA's TensorRT, from a region's ONNX. The engine travels in the file."""

import contextlib
import ctypes
import functools
import importlib
import os
import weakref
from collections.abc import Iterator
from ctypes import byref, c_int, c_size_t, c_uint64, c_void_p
from dataclasses import dataclass
from typing import Any

import numpy as np

from castiron._runtime.registry import Runner
from castiron._support.errors import CompileError, Error, LoadError, RunError
from castiron.delegates._from_onnx import FromOnnx
from castiron.delegates._region import Region, port_names

_DRIVER = "nvcuda.dll" if os.name == "nt" else "libcuda.so.1"


@dataclass(frozen=True, kw_only=True)
class TensorRT(FromOnnx):
    """An engine runs only on the kind of GPU, and the version of TensorRT, that built it."""

    name = "tensorrt"
    packages = ("tensorrt",)

    def check_machine(self) -> None:
        try:
            _gpu()
        except Error as problem:
            raise CompileError(
                f"TensorRT needs an NVIDIA GPU, and {problem}. Compile on the kind of machine that "
                "will run the file. dry_run needs no GPU."
            ) from None
        super().check_machine()

    def refusal(self, layer: Region) -> str | None:
        if reason := super().refusal(layer):
            return reason
        from castiron._interop.onnx.model import translate
        from castiron.delegates._tensorrt_support import parser_refusal

        return parser_refusal(translate(layer._graph)[0])

    def compile(self, region: Region) -> bytes:
        trt = _with_plugins()
        builder = trt.Builder(_logger())
        network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
        parser, model = trt.OnnxParser(network, _logger()), region.onnx(self.precision)
        if not parser.parse(model):
            raise CompileError(f"TensorRT cannot read the region: {parser.get_error(0)}")
        config, profile = builder.create_builder_config(), builder.create_optimization_profile()
        config.clear_flag(trt.BuilderFlag.TF32)  # it would round float32 to 10 bits
        names = port_names("input", len(region.inputs))
        for name, shapes in zip(names, size_ranges(region), strict=True):
            profile.set_shape(name, *shapes)
        config.add_optimization_profile(profile)
        if (engine := builder.build_serialized_network(network, config)) is None:
            raise CompileError(f"TensorRT cannot build an engine for the region: {_logger().last}")
        return bytes(engine)

    @staticmethod
    def load(payload: bytes, threads: int) -> Runner:
        return _Engine(payload)


def size_ranges(region: Region) -> Iterator[list[list[int]]]:
    """Each input's least shape, the one to tune for, and its greatest."""
    for arrays in zip(*region.examples, strict=True):
        shapes = np.array([array.shape for array in arrays], np.int64)
        yield [shapes.min(0).tolist(), shapes[0].tolist(), shapes.max(0).tolist()]


@functools.cache
def _logger() -> Any:
    """It keeps the last error, since a call that fails only returns None or False."""
    trt = importlib.import_module("tensorrt")

    class Logger(trt.ILogger):  # type: ignore[name-defined,misc]
        last = "it gives no reason"

        def log(self, severity: Any, message: str) -> None:
            if severity in (trt.ILogger.INTERNAL_ERROR, trt.ILogger.ERROR):
                self.last = message

    return Logger()


@functools.cache
def _with_plugins() -> Any:
    """Some operators, such as a scatter that adds, are plugins: to build, and again to load."""
    trt = importlib.import_module("tensorrt")
    if not trt.init_libnvinfer_plugins(_logger(), ""):
        raise LoadError(f"TensorRT cannot register its plugins: {_logger().last}")
    return trt


class _Gpu:
    """The first device, through CUDA's driver."""

    def __init__(self) -> None:
        try:
            self._driver = ctypes.CDLL(_DRIVER)
        except OSError:
            raise LoadError(f"this machine has no NVIDIA driver ({_DRIVER})") from None
        device, self._context = c_int(), c_void_p()
        self.call("cuInit", 0)
        self.call("cuDeviceGet", byref(device), 0)
        self.call("cuDevicePrimaryCtxRetain", byref(self._context), device)

    def call(self, name: str, *arguments: Any) -> None:
        if status := getattr(self._driver, name)(*arguments):
            raise RunError(f"CUDA's {name} fails with error {status}")

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        self.call("cuCtxPushCurrent_v2", self._context)
        try:
            yield
        finally:
            self.call("cuCtxPopCurrent_v2", byref(c_void_p()))


_gpu = functools.cache(_Gpu)


class _Memory:
    def __init__(self, size: int) -> None:
        self.size, self.address = size, c_uint64()
        _gpu().call("cuMemAlloc_v2", byref(self.address), c_size_t(max(size, 1)))
        weakref.finalize(self, _free, self.address).atexit = False


def _free(address: c_uint64) -> None:
    with _gpu().current():
        _gpu().call("cuMemFree_v2", address)


class _Engine:
    def __init__(self, payload: bytes) -> None:
        self._trt = trt = _with_plugins()
        with _gpu().current():
            self._runtime = trt.Runtime(_logger())
            self._engine = engine = self._runtime.deserialize_cuda_engine(payload)
            if engine is None:
                raise LoadError(f"its engine may be for another GPU or version: {_logger().last}")
            self._context = engine.create_execution_context()
            if self._context is None:
                raise LoadError(f"TensorRT cannot start its engine: {_logger().last}")
        # An engine need not list its ports in the model's order.
        modes = [
            engine.get_tensor_mode(engine.get_tensor_name(i)) for i in range(engine.num_io_tensors)
        ]
        self._inputs = port_names("input", modes.count(trt.TensorIOMode.INPUT))
        self._outputs = port_names("output", modes.count(trt.TensorIOMode.OUTPUT))
        self._memory: dict[str, _Memory] = {}

    def __call__(self, inputs: list[np.ndarray]) -> list[np.ndarray]:
        gpu, context = _gpu(), self._context
        with gpu.current():
            for name, x in zip(self._inputs, inputs, strict=True):
                if not context.set_input_shape(name, x.shape):
                    raise RunError(f"the shape {list(x.shape)} is outside the engine's profile")
                gpu.call("cuMemcpyHtoD_v2", self._place(name, x), *_host(x))
            outputs = list(map(self._empty, self._outputs))
            places = list(map(self._place, self._outputs, outputs))
            # On the default stream, which the copies wait for.
            if not context.execute_async_v3(0):
                raise RunError(f"TensorRT cannot run the engine: {_logger().last}")
            for y, place in zip(outputs, places, strict=True):
                address, size = _host(y)
                gpu.call("cuMemcpyDtoH_v2", address, place, size)
        return outputs

    def _empty(self, name: str) -> np.ndarray:
        dtype = self._trt.nptype(self._engine.get_tensor_dtype(name))
        return np.empty(tuple(self._context.get_tensor_shape(name)), dtype)

    def _place(self, name: str, array: np.ndarray) -> c_uint64:
        if name not in self._memory or self._memory[name].size < array.nbytes:
            self._memory[name] = _Memory(array.nbytes)
            self._context.set_tensor_address(name, self._memory[name].address.value)
        return self._memory[name].address


def _host(array: np.ndarray) -> tuple[c_void_p, c_size_t]:
    return c_void_p(array.ctypes.data), c_size_t(array.nbytes)
