"""OpenVINO's CPU plugin in latency mode."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

AVX2_ONLY = {"ONEDNN_MAX_CPU_ISA": "AVX2"}
"""The environment that keeps OpenVINO's kernels from using AVX-512."""


def convert(model: Any, args: tuple[Any, ...], folder: Path) -> None:
    import openvino

    # Without `input`, the PyTorch frontend leaves every size dynamic.
    shapes = [list(arg.shape) for arg in args]
    converted = openvino.convert_model(model, example_input=args, input=shapes)
    openvino.save_model(converted, folder / "model.xml", compress_to_fp16=False)


def load(
    path: Path, threads: int, precision: str | None = "f32", cache: Path | None = None
) -> Callable[..., Any]:
    """Without a `precision` OpenVINO chooses, and takes bfloat16 where the CPU has it."""
    import openvino

    settings = {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": threads,
        "ENABLE_HYPER_THREADING": True,
        "CPU_DENORMALS_OPTIMIZATION": True,
    }
    if precision:
        settings["INFERENCE_PRECISION_HINT"] = precision
    if cache:
        settings["CACHE_DIR"] = str(cache)
    compiled = openvino.Core().compile_model(path, "CPU", settings)
    if (applied := compiled.get_property("INFERENCE_NUM_THREADS")) != threads:
        raise RuntimeError(f"asked for {threads} threads, got {applied}")
    request = compiled.create_infer_request()
    # Shared outputs save a copy, though the next call overwrites them.
    return lambda *inputs: request.infer(inputs, share_inputs=True, share_outputs=True).to_tuple()
