"""Makes the ONNX file that castiron is timed against, and checks ONNX Runtime's answers on it."""

import traceback
from pathlib import Path

import torch
from torch import Tensor, nn

from benchmarks.engines import onnxruntime
from benchmarks.results import flatten
from castiron._frontends.torch.sources import copy_module
from sweep.oracle import EXAMPLE_SEED, Oracle
from sweep.records import ONNX, Peer
from sweep.workloads import Workload

# Tracing is several times quicker, so the newer exporter gets only what that cannot do.
_USES_DYNAMO = {"TorchScript": False, "torch.export": True}
_OPSET = 20  # The first with GELU, and the last that the TorchScript exporter knows in full.


class _Flat(nn.Module):
    def __init__(self, workload: Workload) -> None:
        super().__init__()
        self.model = copy_module(workload.model)
        self.arguments = workload.arguments

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        args, kwargs = self.arguments(list(tensors))
        return tuple(flatten(self.model(*args, **kwargs)))


def convert(workload: Workload, oracle: Oracle, folder: Path) -> Peer:
    for exporter, dynamo in _USES_DYNAMO.items():
        try:
            _export(workload, folder / ONNX, dynamo)
            peer = recheck(Peer(exporter), oracle, folder)
        except Exception:
            traceback.print_exc()
            peer = Peer(failure="fails to export or run")
        if not peer.failure:
            break
    return peer


def recheck(peer: Peer, oracle: Oracle, folder: Path) -> Peer:
    run = onnxruntime.load(folder / ONNX, threads=1)
    same, error = oracle.check(run(*(tensor.numpy() for tensor in oracle.inputs)))
    return peer if same else Peer(failure=f"wrong by {error:.0e}")


def _export(workload: Workload, path: Path, dynamo: bool) -> None:
    with torch.no_grad():
        torch.onnx.export(
            *flat_call(workload), path, dynamo=dynamo, opset_version=_OPSET, external_data=False
        )


@torch.no_grad()
def flat_call(workload: Workload) -> tuple[nn.Module, tuple[Tensor, ...]]:
    """Return the model and its example as every peer's converter takes them."""
    model, example = _Flat(workload).eval(), tuple(workload.draw(EXAMPLE_SEED))
    # As in Ultralytics' own exporter, a first call turns cached tensors into constants.
    model(*example)
    return model, example
