"""Each module turns a family of ONNX operators into Graph nodes. Importing it registers them."""

from castiron._frontends.onnx.converters import (  # noqa: F401
    attention,
    control_flow,
    draws,
    indexing,
    matmul,
    microsoft,
    pointwise,
    quantised,
    reductions,
    resize,
    selections,
    sequences,
    views,
    vision,
    windows,
)
