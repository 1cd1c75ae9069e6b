"""XNNPACK, through ExecuTorch: each region is a `.pte`."""

from dataclasses import dataclass

import numpy as np

from castiron._runtime.registry import Runner
from castiron.delegates._interface import Delegate
from castiron.delegates._region import Region

_OPERATORS = frozenset(
    """conv linear matmul attention batch_norm max_pool avg_pool mean softmax resize pad concat
    slice reshape permute add sub mul div neg abs sqrt rsqrt exp log tanh sigmoid silu gelu
    gelu_tanh relu hardswish clamp_min clamp_max maximum minimum floor ceil""".split()
)


@dataclass(frozen=True, kw_only=True)
class Xnnpack(Delegate):
    """A form of one of these operators that XNNPACK declines runs on ExecuTorch's own kernels."""

    name = "xnnpack"
    packages = ("torch", "executorch")

    def refusal(self, layer: Region) -> str | None:
        if any(dtype != "float32" for dtype, _ in layer.inputs + layer.outputs):
            return "it takes only float32"
        return None if _OPERATORS.issuperset(layer.operators) else "XNNPACK has no such operator"

    def compile(self, region: Region) -> bytes:
        from castiron._interop.pte.backends import BY_NAME

        edge = BY_NAME["xnnpack"]("native", None).lower({"forward": region.exported()}, False)
        return bytes(edge.to_executorch().buffer)

    @staticmethod
    def load(payload: bytes, threads: int) -> Runner:
        import torch

        from castiron._interop.pte.child import _runtime

        program = _runtime()._load_program_from_buffer(payload)
        method = program.load_method("forward")

        def run(inputs: list[np.ndarray], _owners: object = (payload, program)) -> list[np.ndarray]:
            return [x.numpy() for x in method(list(map(torch.from_numpy, inputs)))]

        return run
