"""ExecuTorch, with castiron as its backend."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from benchmarks.engines import PTE, executorch


def convert(model: Any, args: tuple[Any, ...], folder: Path, target: str) -> None:
    import torch
    from executorch.exir import to_edge_transform_and_lower

    from castiron.executorch import CastironPartitioner

    partitioner = CastironPartitioner(target=target)
    lowered = to_edge_transform_and_lower(
        torch.export.export(model, args), partitioner=[partitioner]
    )
    program = lowered.to_executorch()
    (folder / PTE.file).write_bytes(program.buffer)


def load(path: Path, threads: int) -> Callable[..., Any]:
    from castiron.executorch import load_backend

    load_backend()
    return executorch.load(path, threads)
