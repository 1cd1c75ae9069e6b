"""ExecuTorch, with all that it can delegate given to XNNPACK."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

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
    from executorch.extension.pybindings import portable_lib
    from executorch.runtime import Runtime

    # XNNPACK keeps the pool that it finds at load time, which by default has a thread per core.
    portable_lib._unsafe_reset_threadpool(threads)
    if (applied := portable_lib._threadpool_get_thread_count()) != threads:
        raise RuntimeError(f"asked for {threads} threads, got {applied}")
    torch.set_num_threads(threads)
    program = Runtime.get().load_program(path)

    def run(*inputs: np.ndarray) -> list[np.ndarray]:
        # The program owns the method's memory, and caches the loaded method.
        method = program.load_method("forward")
        return [y.numpy() for y in method.execute([torch.from_numpy(x) for x in inputs])]

    return run
