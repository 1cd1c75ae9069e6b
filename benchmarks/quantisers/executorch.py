"""ExecuTorch's PT2E flow, with XNNPACK's quantiser and a scale for each channel of a weight."""

from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.engines import executorch
from benchmarks.quantisers.decoding import FEWEST_WEIGHTS, after_last_layers


def quantise(
    model: Any, calibration: list[tuple[np.ndarray, ...]], folder: Path, *, dynamic: bool
) -> None:
    import torch
    from executorch.backends.xnnpack.quantizer import xnnpack_quantizer as xnnpack
    from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

    def is_layer(node: torch.fx.Node) -> bool:
        weighted = node.target in (torch.ops.aten.conv2d.default, torch.ops.aten.linear.default)
        return weighted and node.args[1].meta["val"].numel() >= FEWEST_WEIGHTS

    calls = [tuple(map(torch.from_numpy, inputs)) for inputs in calibration]
    module = torch.export.export(model, calls[0]).module()
    decoding = after_last_layers(list(module.graph.nodes), lambda n: n.all_input_nodes, is_layer)
    names = {node.name for node in decoding}

    config = xnnpack.get_symmetric_quantization_config(is_per_channel=True, is_dynamic=dynamic)
    quantiser = xnnpack.XNNPACKQuantizer().set_global(config)
    quantiser.set_filter_function(lambda node: node.name not in names)
    observed = prepare_pt2e(module, quantiser)
    for args in calls:
        observed(*args)
    executorch.convert(convert_pt2e(observed), calls[0], folder)
