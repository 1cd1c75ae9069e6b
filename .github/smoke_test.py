"""Tries an installed castiron: `compile FOLDER TARGET...`, then `run FOLDER` without torch."""

import sys
import time
from pathlib import Path

import numpy as np

import castiron


def compile_model(folder: Path, targets: list[str]) -> None:
    import torch
    from torch import nn

    torch.manual_seed(0)
    convolutions = nn.Conv2d(3, 32, 3), nn.SiLU(), nn.Conv2d(32, 32, 3), nn.GELU()
    model = nn.Sequential(*convolutions, nn.Flatten(), nn.Linear(32 * 28 * 28, 10)).eval()
    x, sizes = torch.randn(4, 3, 32, 32), [{0: torch.export.Dim("batch", max=8)}]
    castiron.compile(model, (x,), dynamic_shapes=sizes, target=targets).save(folder / "model.iron")
    np.savez(folder / "answers.npz", x=x.numpy(), y=model(x).detach().numpy())


def run_model(folder: Path) -> None:
    answers = np.load(folder / "answers.npz")
    x, y = answers["x"], answers["y"]
    programs = [castiron.load(folder / "model.iron", threads=count) for count in (None, 1, 3)]
    first = programs[0](x)
    np.testing.assert_allclose(first, y, atol=1e-4 * np.abs(y).max())
    for program in [*programs, programs[0].clone()]:
        time.sleep(0.05)  # its workers fall asleep
        np.testing.assert_array_equal(program(x), first)
        np.testing.assert_allclose(program(x[:2]), y[:2], atol=1e-4 * np.abs(y).max())
    print("It gives PyTorch's answers.")


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["compile", folder, *targets] if targets:
            compile_model(Path(folder), targets)
        case ["run", folder]:
            run_model(Path(folder))
        case _:
            sys.exit(__doc__)
