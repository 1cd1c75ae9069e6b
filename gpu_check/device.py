"""All that differs in PyTorch between a GPU and a rehearsal, where the CPU stands in for it."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from gpu_check.emulation import is_emulated

_DELAY_CYCLES = 100_000_000  # about 50 ms


def name() -> str:
    return "cpu" if is_emulated() else "cuda"


def description() -> str:
    gpu = "The emulator" if is_emulated() else torch.cuda.get_device_name()
    cudnn = "" if is_emulated() else f", cuDNN {torch.backends.cudnn.version()}"
    return f"{gpu}; PyTorch {torch.__version__}{cudnn}"


def synchronize() -> None:
    if not is_emulated():
        torch.cuda.synchronize()


@contextlib.contextmanager
def side_stream() -> Iterator[None]:
    synchronize()
    with contextlib.nullcontext() if is_emulated() else torch.cuda.stream(torch.cuda.Stream()):
        yield
    synchronize()


def arriving_late(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Copies that hold zeros for a while yet, which work on any other stream would read."""
    sources = [x.to(name()) for x in tensors]
    late = list(map(torch.zeros_like, sources))
    if not is_emulated():
        torch.cuda._sleep(_DELAY_CYCLES)
    return list(map(Tensor.copy_, late, sources))


def as_graph(call: Callable[[], Any]) -> Callable[[], Any]:
    """`call`, warmed up and then captured in a CUDA graph, which reuses its results."""
    with side_stream():
        for _ in range(3):
            call()
    if is_emulated():
        return call
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = call()

    # The graph holds only the addresses of the weights and inputs, which `call` keeps alive.
    def replay(_: object = call) -> Any:
        graph.replay()
        return results

    return replay
