"""ncnn, converted by pnnx and held to float32."""

import subprocess
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

_SWITCHED_OFF = (
    "use_fp16_packed",
    "use_fp16_storage",
    "use_fp16_arithmetic",
    "use_bf16_packed",
    "use_bf16_storage",
    "use_vulkan_compute",
)


def convert(model: Any, args: tuple[Any, ...], folder: Path) -> None:
    import pnnx
    import torch

    torch.jit.trace(model, args, check_trace=False).save(str(folder / "model.pt"))
    types = {torch.float32: "f32", torch.int64: "i64"}
    shapes = ",".join(f"{list(arg.shape)}{types[arg.dtype]}" for arg in args).replace(" ", "")
    command = [pnnx.EXEC_PATH, "model.pt", f"inputshape={shapes}", "fp16=0"]
    subprocess.run(command, cwd=folder, check=True)
    for path in folder.iterdir():
        if path.name not in ("model.ncnn.param", "model.ncnn.bin"):
            path.unlink()


def load(path: Path, threads: int) -> Callable[..., Any]:
    import ncnn

    net = ncnn.Net()
    net.opt.num_threads = threads
    for option in _SWITCHED_OFF:
        setattr(net.opt, option, False)
    if net.load_param(str(path)) or net.load_model(str(path.with_suffix(".bin"))):
        raise RuntimeError("ncnn cannot load what pnnx wrote")
    output_count = len(net.output_names())

    def run(*inputs: np.ndarray) -> list[np.ndarray]:
        # ncnn has no batch axis and no int64. A Mat borrows its array, so `samples` outlives it.
        samples = [x[0].astype(np.int32) if x.dtype == np.int64 else x[0] for x in inputs]
        outputs = []
        with net.create_extractor() as extractor:
            for index, sample in enumerate(samples):
                extractor.input(f"in{index}", ncnn.Mat(sample))
            for index in range(output_count):
                status, output = extractor.extract(f"out{index}")
                if status:
                    raise RuntimeError(f"extracting output {index} gave status {status}")
                outputs.append(np.asarray(output)[np.newaxis])
        return outputs

    return run
