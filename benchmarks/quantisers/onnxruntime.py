"""ONNX Runtime's quantiser, after its pre-processing, with a scale for each channel of a weight."""

import math
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

from benchmarks.quantisers.decoding import FEWEST_WEIGHTS, after_last_layers


def static(
    source: Path,
    calibration: list[tuple[np.ndarray, ...]],
    folder: Path,
    *,
    form: str,
    activations: str = "QUInt8",
    weights: str = "QInt8",
    seven_bits: bool = False,
) -> None:
    import onnx
    from onnxruntime import quantization

    with _pre_processed(source) as path:
        graph = onnx.load(path).graph
        names = [argument.name for argument in graph.input]
        feeds = (dict(zip(names, inputs, strict=True)) for inputs in calibration)
        quantization.quantize_static(
            path,
            folder / source.name,
            SimpleNamespace(get_next=lambda: next(feeds, None)),
            quant_format=quantization.QuantFormat[form],
            activation_type=quantization.QuantType[activations],
            weight_type=quantization.QuantType[weights],
            per_channel=True,
            reduce_range=seven_bits,
            nodes_to_exclude=_decoding(graph),
        )


def dynamic(
    source: Path,
    calibration: object,
    folder: Path,
    *,
    weights: str = "QInt8",
    seven_bits: bool = False,
    per_channel: bool = True,
) -> None:
    from onnxruntime.quantization import QuantType, quantize_dynamic

    options = {"per_channel": per_channel, "reduce_range": seven_bits}
    with _pre_processed(source) as path:
        quantize_dynamic(path, folder / source.name, weight_type=QuantType[weights], **options)


@contextmanager
def _pre_processed(source: Path) -> Iterator[Path]:
    from onnxruntime.quantization import quant_pre_process

    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, source.name)
        # Every shape is static, so there is nothing to infer symbolically.
        quant_pre_process(source, path, skip_symbolic_shape=True)
        yield path


def _decoding(graph: Any) -> list[str]:
    nodes = {node.name: node for node in graph.node}
    makers = {value: node.name for node in graph.node for value in node.output}
    sizes = {tensor.name: math.prod(tensor.dims) for tensor in graph.initializer}

    def parents(name: str) -> list[str]:
        return [makers[value] for value in nodes[name].input if value in makers]

    def is_layer(name: str) -> bool:
        weighted = nodes[name].op_type in ("Conv", "Gemm", "MatMul")
        return weighted and sizes.get(nodes[name].input[1], 0) >= FEWEST_WEIGHTS

    return after_last_layers(list(nodes), parents, is_layer)
