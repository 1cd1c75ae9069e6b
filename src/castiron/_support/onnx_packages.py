"""Finds the optional ONNX packages, for the front end, the exporter and delegates."""

import importlib
import os
from typing import Any

from castiron._support.distribution import require


def require_onnx(job: str) -> None:
    require(job, "onnx", "onnx", "onnxruntime")


def onnx_runtime() -> Any:
    """The module. Unless told not to before it starts, it reports its use to its makers."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    return importlib.import_module("onnxruntime")
