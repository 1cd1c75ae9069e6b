"""PyTorch itself, for the operators that castiron cannot compile."""

import json
import operator
from dataclasses import dataclass
from typing import Any

import numpy as np

from castiron._ir.delegated import PYTORCH
from castiron._runtime.registry import Runner
from castiron._support.errors import LoadError
from castiron.delegates._interface import Delegate


@dataclass(frozen=True, init=False)
class PyTorch(Delegate):
    """It is offered no regions, and has no options: each such operator is one call."""

    name = PYTORCH
    packages = ("torch",)

    def __init__(self) -> None:
        super().__init__()

    @staticmethod
    def load(payload: bytes, threads: int) -> Runner:
        import torch

        name, args, kwargs = json.loads(payload)
        try:
            function = operator.attrgetter(name)(torch.ops)
        except AttributeError:
            raise LoadError(
                f"PyTorch has no operator {name}. Import the module that defines it first."
            ) from None

        def restored(item: Any, inputs: list[np.ndarray]) -> Any:
            match item:
                case {"tensor": place, "dtype": dtype}:
                    return torch.from_numpy(inputs[place]).view(getattr(torch, dtype))
                case {"size": place}:
                    return int(inputs[place])
                case {"dtype": dtype}:
                    return getattr(torch, dtype)
                case list():
                    return [restored(part, inputs) for part in item]
            return item

        def run(inputs: list[np.ndarray]) -> list[np.ndarray]:
            named = {key: restored(item, inputs) for key, item in kwargs.items()}
            with torch.no_grad():
                results = function(*restored(args, inputs), **named)
            return [
                (x.view(torch.uint16) if x.dtype == torch.bfloat16 else x).numpy(force=True)
                for x in ([results] if isinstance(results, torch.Tensor) else results)
            ]

        return run
