"""Qualcomm's HTP, through onnxruntime-qnn. The precompiled context travels in the file."""

import functools
import importlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from castiron._runtime.registry import Runner
from castiron._support.errors import CompileError
from castiron._support.onnx_packages import onnx_runtime
from castiron._support.temporary import temporary_folder
from castiron.delegates._from_onnx import onnx_refusal
from castiron.delegates._interface import Delegate
from castiron.delegates._onnxruntime import header_and_model, runner, session_options, with_header
from castiron.delegates._region import Region


@dataclass(frozen=True, kw_only=True)
class Qnn(Delegate):
    """`options` are those of ONNX Runtime's QNN provider, such as `soc_model` and `htp_arch`."""

    name = "qnn"
    packages = ("onnxruntime", "onnxruntime_qnn")

    options: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.options, Mapping):
            raise CompileError(f"options maps names to values; got {self.options!r}.")

    @property
    def is_exact(self) -> bool:
        return False  # the HTP computes floats in 16 bits

    def refusal(self, layer: Region) -> str | None:
        ports = layer.inputs + layer.outputs
        if any(isinstance(size, str) for _, shape in ports for size in shape):
            return "the HTP takes no dynamic sizes"
        if any(len(shape) > 5 or dtype == "float64" for dtype, shape in ports):
            return "the HTP takes no float64, and at most 5 axes"
        if layer.operators[-1] == "gather":
            return "the HTP's compiler fails on a lookup"
        if layer.outputs[0][0] == "int16" and layer.operators[-1] != "quantize":
            return "the HTP takes int16 only as quantised levels"
        return onnx_refusal(self.name, layer)

    def compile(self, region: Region) -> bytes:
        from castiron.delegates._htp import with_integer_results, with_powers, with_unsigned_shorts

        model = Region(with_powers(with_integer_results(region._graph))).onnx()
        chosen = {str(key): str(value) for key, value in self.options.items()}
        with temporary_folder() as folder:
            context = Path(folder, "context.onnx")
            settings = {"enable": "1", "embed_mode": "1", "file_path": str(context)}
            _session(with_unsigned_shorts(model), 1, chosen, settings)
            return with_header(chosen, context.read_bytes())

    @staticmethod
    def load(payload: bytes, threads: int) -> Runner:
        chosen, model = header_and_model(payload)
        run = runner(_session(model, threads, chosen, {}))
        return lambda inputs: list(map(_other_shorts, run(list(map(_other_shorts, inputs)))))


def _other_shorts(x: np.ndarray) -> np.ndarray:
    """The same levels as uint16 if they are int16, and the other way round."""
    if x.dtype not in (np.int16, np.uint16):
        return x
    flipped = np.asarray(x.view(np.uint16) ^ np.uint16(0x8000))
    return flipped.view(np.int16) if x.dtype == np.uint16 else flipped


def _session(
    model: bytes, threads: int, chosen: Mapping[str, str], context: Mapping[str, str]
) -> Any:
    options, (devices, backend) = session_options(threads), _provider()
    options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    for key, value in context.items():
        options.add_session_config_entry(f"ep.context_{key}", value)
    own = {"backend_path": backend, "offload_graph_io_quantization": "0", **chosen}
    options.add_provider_for_devices(devices, own)
    return onnx_runtime().InferenceSession(model, options, enable_fallback=False)


@functools.cache
def _provider() -> tuple[list[Any], str]:
    runtime, qnn = onnx_runtime(), importlib.import_module("onnxruntime_qnn")
    name = qnn.get_ep_name()
    if all(device.ep_name != name for device in runtime.get_ep_devices()):
        runtime.register_execution_provider_library(name, qnn.get_library_path())
    return [x for x in runtime.get_ep_devices() if x.ep_name == name], qnn.get_qnn_htp_path()
