"""NNCF's post-training quantisation of OpenVINO's own format, with its bias correction."""

import math
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.quantisers.decoding import FEWEST_WEIGHTS, after_last_layers


def quantise(
    source: Path,
    calibration: list[tuple[np.ndarray, ...]],
    folder: Path,
    *,
    preset: str,
    overflow_fix: str,
) -> None:
    import nncf
    import openvino

    model = openvino.Core().read_model(source)
    advanced = nncf.AdvancedQuantizationParameters(overflow_fix=nncf.OverflowFix[overflow_fix])
    quantised = nncf.quantize(
        model,
        nncf.Dataset(calibration),
        preset=nncf.QuantizationPreset[preset],
        subset_size=len(calibration),
        ignored_scope=nncf.IgnoredScope(names=_decoding(model), validate=False),
        advanced_parameters=advanced,
    )
    openvino.save_model(quantised, folder / source.name, compress_to_fp16=False)


def _decoding(model: Any) -> list[str]:
    nodes = {node.get_friendly_name(): node for node in model.get_ordered_ops()}

    def parents(name: str) -> list[str]:
        return [value.get_node().get_friendly_name() for value in nodes[name].input_values()]

    def is_layer(name: str) -> bool:
        kind = nodes[name].get_type_name()
        if kind == "Add":  # A bias is a node of its own.
            return is_layer(parents(name)[0])
        weighted = kind in ("Convolution", "GroupConvolution", "MatMul")
        return weighted and math.prod(nodes[name].input(1).get_shape()) >= FEWEST_WEIGHTS

    return after_last_layers(list(nodes), parents, is_layer)
