"""ONNX Runtime's CPU provider, on the graph from PyTorch's own ONNX exporter."""

from collections.abc import Callable
from pathlib import Path
from typing import Any


def convert(model: Any, args: tuple[Any, ...], folder: Path) -> None:
    import torch

    torch.onnx.export(model, args, folder / "model.onnx", optimize=True, external_data=False)


def load(path: Path, threads: int, cache: Path | None = None) -> Callable[..., Any]:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.inter_op_num_threads = 1
    options.execution_mode = onnxruntime.ExecutionMode.ORT_SEQUENTIAL
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_ALL
    options.add_session_config_entry("session.intra_op.allow_spinning", "1")
    options.add_session_config_entry("session.set_denormal_as_zero", "1")
    if cache and (cache / path.name).exists():
        path = cache / path.name
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    elif cache:
        options.optimized_model_filepath = str(cache / path.name)
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    names = [argument.name for argument in session.get_inputs()]
    return lambda *inputs: session.run(None, dict(zip(names, inputs, strict=True)))
