"""sentence-transformers on ONNX Runtime and on OpenVINO.

Its own back ends load these engines through optimum, which needs an older transformers. So the
files are made here by the same steps, and take the network's place inside the library's model. Its
tokenizer, sorting, batches of 32 and pooling are its own.
"""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from benchmarks.engines import onnxruntime, openvino

FILES = {
    ("ONNX Runtime", "float32"): "model.onnx",
    ("ONNX Runtime, fused", "float32"): "fused.onnx",
    ("OpenVINO", "float32"): "model.xml",
    ("ONNX Runtime, fused", "int8"): "int8.onnx",
    ("OpenVINO", "int8"): "int8.xml",
}
_INPUTS = ("input_ids", "attention_mask", "token_type_ids")


class _Exported(nn.Module):
    def __init__(self, network: nn.Module, names: Sequence[str]) -> None:
        super().__init__()
        self.network, self.names = network, names

    def forward(self, *inputs: torch.Tensor) -> torch.Tensor:
        return self.network(**dict(zip(self.names, inputs, strict=True)))[0]


class _Engine(nn.Module):
    """Stands in for the network."""

    def __init__(self, network: Any, run: Callable[..., Any]) -> None:
        super().__init__()
        self.config, self.run = network.config, run
        self.device, self.dtype = network.device, network.dtype

    def forward(self, **features: Any) -> dict[str, torch.Tensor]:
        result = torch.from_numpy(self.run(*(x.numpy() for x in _inputs(features).values()))[0])
        # Scores are kept past the next call, which writes over the engine's result.
        return {"logits": result.clone()} if result.ndim == 2 else {"last_hidden_state": result}


def convert(model: Any, calibration: Sequence[Any], folder: Path) -> None:
    example = _inputs(model.preprocess(calibration[:2]))
    network = _Exported(model[0].model, list(example)).eval()
    rows = [_inputs(model.preprocess([item])).values() for item in calibration]
    _to_openvino(network, example, [[x.numpy() for x in row] for row in rows], folder)
    _to_onnx(network, example, folder)


def put_in(model: Any, path: Path, threads: int) -> None:
    engine = onnxruntime if path.suffix == ".onnx" else openvino
    model[0].model = _Engine(model[0].model, engine.load(path, threads))


def _inputs(features: Any) -> dict[str, torch.Tensor]:
    return {name: features[name] for name in _INPUTS if name in features}


def _to_openvino(network: nn.Module, example: Any, calibration: Any, folder: Path) -> None:
    import nncf
    import openvino

    shapes = [[-1, -1]] * len(example)
    model = openvino.convert_model(network, example_input=tuple(example.values()), input=shapes)
    openvino.save_model(model, folder / "model.xml", compress_to_fp16=False)
    quantised = nncf.quantize(
        model,
        nncf.Dataset(calibration),
        model_type=nncf.ModelType.TRANSFORMER,
        subset_size=len(calibration),
    )
    openvino.save_model(quantised, folder / "int8.xml", compress_to_fp16=False)


def _to_onnx(network: Any, example: Any, folder: Path) -> None:
    """Fused as optimum's level O3, and quantised dynamically, with the range that AVX2 needs."""
    import onnx
    from onnxruntime import quantization
    from onnxruntime.transformers import fusion_options, optimizer

    config = network.network.config
    network.network.set_attn_implementation("eager")
    axes = {name: {0: "batch", 1: "tokens"} for name in example}
    torch.onnx.export(
        network,
        tuple(example.values()),
        folder / "model.onnx",
        input_names=list(example),
        dynamic_axes=axes,
        dynamo=False,
    )
    options = fusion_options.FusionOptions("bert")
    options.enable_gelu_approximation = True
    sizes = config.num_attention_heads, config.hidden_size
    fused = optimizer.optimize_model(str(folder / "model.onnx"), "bert", *sizes, options)
    fused.save_model_to_file(str(folder / "fused.onnx"))
    quantization.quantize_dynamic(
        folder / "fused.onnx",
        folder / "int8.onnx",
        per_channel=True,
        reduce_range=True,
        extra_options={"DefaultTensorType": onnx.TensorProto.FLOAT},
    )
