"""Each module turns a family of ONNX operators into Graph nodes. Importing it registers them."""

from castiron._frontends.onnx.converters import (  # noqa: F401
    attention,
    control_flow,
    draws,
    fourier,
    indexing,
    matmul,
    microsoft,
    pointwise,
    quantised,
    recurrent,
    reductions,
    resize,
    selections,
    sequences,
    views,
    vision,
    windows,
)
