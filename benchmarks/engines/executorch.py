"""ExecuTorch, with all that it can delegate given to XNNPACK."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

IMPORTS = ("executorch.exir", "executorch.backends.xnnpack.partition.xnnpack_partitioner")


def convert(model: Any, args: tuple[Any, ...], folder: Path) -> None:
    import torch
    from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
    from executorch.backends.xnnpack.utils import configs
    from executorch.exir import to_edge_transform_and_lower

    lowered = to_edge_transform_and_lower(
        torch.export.export(model, args),
        transform_passes=configs.get_transform_passes(),
        partitioner=[XnnpackPartitioner()],
        compile_config=configs.get_xnnpack_edge_compile_config(),
    )
    (folder / "model.pte").write_bytes(lowered.to_executorch().buffer)


def load(path: Path, threads: int) -> Callable[..., Any]:
    import torch

    # What `executorch.runtime` calls, without the seconds that it spends importing the compiler.
    from executorch.extension.pybindings import _C as runtime

    # XNNPACK keeps the pool that it finds at load time, which by default has a thread per core.
    runtime._unsafe_reset_threadpool(threads)
    if (applied := runtime._threadpool_get_thread_count()) != threads:
        raise RuntimeError(f"asked for {threads} threads, got {applied}")
    torch.set_num_threads(threads)
    method = runtime._load_program(str(path)).load_method("forward")
    return lambda *inputs: [y.numpy() for y in method([torch.from_numpy(x) for x in inputs])]
