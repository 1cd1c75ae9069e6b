"""Finds the optional ONNX packages, for the exporter and for delegates."""

import importlib.util
import os
from typing import Any

from castiron._errors import CompileError


def require_onnx(job: str) -> None:
    for package in ("onnx", "onnxruntime"):
        if importlib.util.find_spec(package) is None:
            raise CompileError(f"{job} needs {package}. Run: pip install 'castiron[onnx]'")


def onnx_runtime() -> Any:
    """The module. Unless told not to before it starts, it reports its use to its makers."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    return importlib.import_module("onnxruntime")
