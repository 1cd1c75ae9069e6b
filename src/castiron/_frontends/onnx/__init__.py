"""Reads an ONNX model. This file imports neither onnx nor torch."""

import os
import sys
from typing import Any

from castiron._frontends.kinds import Kind, kind_of


def is_onnx(source: Any) -> bool:
    if isinstance(source, str | os.PathLike):
        return os.path.isfile(source) and kind_of(source) is Kind.ONNX
    onnx = sys.modules.get("onnx")
    return onnx is not None and isinstance(source, onnx.ModelProto)
