"""Each peer's own ways to quantise a model. A peer is tried on each, and credited with the best.

Without VNNI, x86's 8-bit multiply-add can saturate. The makers' remedies are weights of 7 bits or
unsigned weights, so those are routes too.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from benchmarks.engines import ONNX, OPENVINO_IR, PTE, Format
from benchmarks.quantisers import executorch, onnxruntime, openvino


@dataclass(frozen=True)
class Recipe:
    engine: str
    route: str
    format: Format
    quantise: Callable[..., None]
    """Writes the format's file, from a source, calibration inputs, a folder and `settings`."""
    packages: tuple[str, ...]
    """The distributions, besides the format's, whose versions decide what `quantise` writes."""
    settings: Mapping[str, Any] = field(default_factory=dict)
    from_module: bool = False
    """Whether the source is the PyTorch module, and not the format's float32 file."""


def _executorch(dynamic: bool) -> Recipe:
    settings = {"dynamic": dynamic}
    return Recipe("executorch", "pt2e", PTE, executorch.quantise, ("torchao",), settings, True)


def _onnxruntime(route: str, quantise: Callable[..., None], **settings: Any) -> Recipe:
    return Recipe("onnxruntime", route, ONNX, quantise, ("onnxruntime",), settings)


def _openvino(route: str, **settings: Any) -> Recipe:
    return Recipe("openvino", route, OPENVINO_IR, openvino.quantise, ("nncf",), settings)


RECIPES: dict[str, list[Recipe]] = {
    "int8": [
        _executorch(dynamic=False),
        _onnxruntime("qdq-s8s8", onnxruntime.static, form="QDQ", activations="QInt8"),
        _onnxruntime("qdq-u8s7", onnxruntime.static, form="QDQ", seven_bits=True),
        _onnxruntime("qdq-u8u8", onnxruntime.static, form="QDQ", weights="QUInt8"),
        _onnxruntime("qoperator-u8s8", onnxruntime.static, form="QOperator"),
        _openvino("nncf", preset="PERFORMANCE", overflow_fix="FIRST_LAYER"),
        _openvino("nncf-mixed-s7", preset="MIXED", overflow_fix="ENABLE"),
    ],
    "int8-dynamic": [
        _executorch(dynamic=True),
        _onnxruntime("dynamic-u8s8", onnxruntime.dynamic, per_channel=False),
        _onnxruntime("dynamic-u8u8", onnxruntime.dynamic, weights="QUInt8"),
        _onnxruntime("dynamic-u8s7", onnxruntime.dynamic, seven_bits=True),
    ],
}
