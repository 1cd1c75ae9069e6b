"""A delegate of one's own, for a device that has only element-wise functions.

python compile.py model.iron
cc run.c $(pkg-config --cflags --libs castiron) -lcastiron_runner -lm -o run
./run --model_path model.iron --self-test
"""

import sys

import numpy as np
import torch
from torch import nn

import castiron
from castiron.delegates import Delegate, Region


class Activations(Delegate):
    """A region's payload is a letter for each function, and run.c reads the same letters."""

    name = "activations"

    def refusal(self, layer: Region) -> str | None:
        if layer.operators not in (["relu"], ["tanh"]):
            return "the device has only relu and tanh"
        return None if layer.inputs[0][0] == "float32" else "the device has only float32"

    def compile(self, region: Region) -> bytes:
        if len(region.inputs) != 1 or len(region.outputs) != 1:
            raise castiron.CompileError("the device runs only a chain")
        return "".join(name[0] for name in region.operators).encode()

    @staticmethod
    def load(payload: bytes, threads: int):
        def run(inputs: list[np.ndarray]) -> list[np.ndarray]:
            (x,) = inputs
            for letter in payload.decode():
                x = np.maximum(x, 0) if letter == "r" else np.tanh(x)
            return [x]

        return run


def main(path: str) -> None:
    model = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Tanh(), nn.Linear(16, 4)).eval()
    delegates = [Activations(min_block_size=1)]
    castiron.compile(model, (torch.randn(2, 8),), delegates=delegates).save(path)


if __name__ == "__main__":
    main(*sys.argv[1:])
