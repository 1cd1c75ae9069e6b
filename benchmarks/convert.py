"""Turn a reference model into PyTorch's answers or an engine's file. Each runs in a worker."""

import importlib
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

import castiron
from benchmarks.answers import Answers
from benchmarks.engines import Format
from benchmarks.quantisers import Recipe
from benchmarks.results import select
from benchmarks.samples import MODELS, Inputs
from castiron._reference.answers import error
from harness.timing import timed

# Engines are converted with seed 0, so one that bakes in its example cannot pass.
_UNSEEN_SEED = 1
# torch.export imports these on first use, which takes seconds and is no converter's own work.
_EXPORT_IMPORTS = ("torch.export._trace", "torch._dynamo")


class _Flat(nn.Module):
    """The model with only its timed results, as the flat tuple that every converter takes."""

    def __init__(self, model: nn.Module, outputs: list[str] | None) -> None:
        super().__init__()
        self.model = model
        self.outputs = outputs

    def forward(self, *args: Tensor) -> tuple[Tensor, ...]:
        return tuple(select(self.model(*args), self.outputs))


def write_answers(name: str, folder: Path) -> None:
    reference = MODELS[name]
    args = reference.inputs(_UNSEEN_SEED)
    wide_args = [arg.double() if arg.is_floating_point() else arg for arg in args]
    model = _Flat(reference.build(), reference.outputs)
    with torch.no_grad():
        outputs = [output.numpy() for output in model(*args)]
        exact = [output.numpy() for output in model.double()(*wide_args)]
    own_errors = [error(*pair) for pair in zip(outputs, exact, strict=True)]
    Answers([arg.numpy() for arg in args], outputs, own_errors).save(folder)


def write_batch_answers(name: str, batch: int, own_errors: list[float], folder: Path) -> None:
    """`own_errors` are those at batch 1, since float64 takes minutes on a batch."""
    reference = MODELS[name]
    x = reference.draw((batch, *reference.shape), _UNSEEN_SEED)
    with torch.no_grad():
        outputs = _Flat(reference.build(), reference.outputs)(x)
    Answers([x.numpy()], [output.numpy() for output in outputs], own_errors).save(folder)


def write_peer(name: str, file_format: Format, folder: Path) -> float:
    """Return the seconds that the conversion took, from the module on."""
    _import(*_EXPORT_IMPORTS, *file_format.imports)
    reference = MODELS[name]
    model, args = _Flat(reference.build(), reference.outputs).eval(), reference.inputs()
    with torch.no_grad():
        # As in Ultralytics' own exporter, a first call turns cached anchors into constants.
        model(*args)
        return timed(lambda: file_format.convert(model, args, folder))[0]


def write_quantised(name: str, recipe: Recipe, calibration: list[Inputs], folder: Path) -> None:
    """Follow a recipe that starts from the module."""
    reference = MODELS[name]
    model = _Flat(reference.build(), reference.outputs).eval()
    with torch.no_grad():
        model(*reference.inputs())
        recipe.quantise(model, calibration, folder, **recipe.settings)


def write_logits(name: str, calls: list[Inputs], path: Path) -> None:
    model = _Flat(MODELS[name].build(), None)
    with torch.no_grad():
        np.save(path, torch.cat([model(*map(torch.from_numpy, inputs))[0] for inputs in calls]))


def write_castiron(
    name: str, target: str, path: Path, shape: tuple[int, ...] = (), batch: int = 1, **options: Any
) -> float:
    """Return the seconds that the compile took, from the module on. `shape` resizes the input."""
    _import(*_EXPORT_IMPORTS)
    reference = MODELS[name]
    model, args = reference.build(), (reference.draw((batch, *(shape or reference.shape)), 0),)
    if calibration := options.get("calibration"):
        options["calibration"] = [tuple(map(torch.from_numpy, inputs)) for inputs in calibration]
    options |= {"outputs": reference.outputs, "target": target}
    return timed(lambda: castiron.compile(model, args, **options).save(path))[0]


def write_web(name: str, path: Path) -> None:
    """The benchmark checks the answers itself."""
    reference = MODELS[name]
    options = {"outputs": reference.outputs, "verify": False}
    castiron.export(reference.build(), reference.inputs(), to="web", path=path, **options)


def time_after_export(name: str, target: str, path: Path) -> float:
    """Return the seconds that a compile takes from the exported program on."""
    reference = MODELS[name]
    exported = torch.export.export(reference.build(), reference.inputs())
    options = {"outputs": reference.outputs, "target": target}
    return timed(lambda: castiron.compile(exported, **options).save(path))[0]


def _import(*modules: str) -> None:
    for module in modules:
        importlib.import_module(module)
