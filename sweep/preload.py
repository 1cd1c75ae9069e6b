"""Does once, before forking, the imports that would cost every model's process several seconds."""

import gc
import importlib
from collections.abc import Iterable

import torch

_MODULES = {"transformers": "transformers.modeling_utils", "monai": "monai.networks.nets"}
# Importing this one changes the environment and patches torch, which other models should not see.
_INTRUSIVE = "ultralytics"


def preload(libraries: Iterable[str]) -> None:
    # A pool of threads does not survive a fork.
    torch.set_num_threads(1)
    for library in sorted(set(libraries) - {_INTRUSIVE}):
        importlib.import_module(_MODULES.get(library, library))
    importlib.import_module("torch.onnx")
    # The tracer imports most of itself on first use.
    torch.export.export(torch.nn.Linear(2, 2), (torch.ones(2, 2),)).run_decompositions()
    # Or each child's collector would walk, and so copy, all that was imported.
    gc.freeze()
