"""Converters from ATen operators to Graph nodes. PyTorch's decompositions cover the rest."""

from castiron._frontends.torch.converters import (  # noqa: F401 - importing them registers them
    attention,
    complex_functions,
    complex_linear,
    creation,
    fourier,
    indexing,
    integer_products,
    layers,
    ordering,
    pointwise,
    quantised,
    reductions,
    sampling,
    short_time,
    special,
    strides,
    views,
    vision,
)
