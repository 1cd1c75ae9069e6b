"""Turns calibration data into calls, and checks each against the model's inputs."""

import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from castiron._format.bundle import Method, Port
from castiron._ir.graph import Graph
from castiron._ir.sizes import substitute
from castiron._ir.symbols import bind_symbols
from castiron._quantise.batches import Batcher, wrong_shape
from castiron._quantise.calibration_data import HOW, CalibrationData
from castiron._quantise.labelled import InputFinder
from castiron._reference.model import Inputs
from castiron._reference.tensors import as_pairs, torch_dtype
from castiron._support.dtypes import FLOATS
from castiron._support.errors import CompileError, InputError


@dataclass(frozen=True)
class SampleReader:
    """For one method. Before the export, its example alone says what it takes."""

    method: Method
    example: Inputs
    taken: Sequence[int]  # each input's place among the model's flattened arguments
    argument_count: int
    preprocess: Callable[[Any], np.ndarray] | None
    notes: list[str]
    graph: Graph | None = None

    def calls(self, data: CalibrationData, samples: Iterable[Any]) -> Iterator[Inputs]:
        """Each is the graph's inputs. None of `samples` is kept."""
        ports, count, calls = self.method.inputs, 0, 0
        find = InputFinder(
            ports, self.taken, self.argument_count, data.is_dataset, self._as_reals, self.notes
        )
        batcher = Batcher(ports, data.has_batches)
        try:
            for count, sample in enumerate(samples, 1):  # noqa: B007 (an error names it)
                if self.preprocess and isinstance(sample, str | os.PathLike):
                    sample = self.preprocess(sample)
                for call in batcher.calls(list(map(_tensor, find(sample), ports, self.example))):
                    calls += 1
                    yield self._guarded(call)
            for call in batcher.rest():
                calls += 1
                yield self._guarded(call)
        except InputError as problem:
            raise CompileError(
                f"Calibration sample {count} for {self.method.name}: {problem}."
            ) from None
        if not calls:
            raise CompileError(f"The calibration data is empty. {HOW}")
        if batcher.has_regrouped and self.graph and (self.graph.state or not data.has_batches):
            self.notes.append(
                f"Calibration took the first axis of '{ports[0].name}' for a batch, and regrouped "
                f"the samples into consecutive calls of {ports[0].shape_text}."
            )

    def _as_reals(self, value: Any) -> Any:
        if isinstance(value, np.ndarray) and value.dtype.kind == "c":
            return np.stack([value.real, value.imag], -1)
        if isinstance(value, Tensor):
            return as_pairs(value)
        images = sys.modules.get("PIL.Image")
        is_image = images is not None and isinstance(value, images.Image)
        return self.preprocess(value) if self.preprocess and is_image else value

    def _guarded(self, call: list[Tensor]) -> list[Tensor]:
        if (graph := self.graph) is None:
            return call
        sizes = bind_symbols([value.shape for value in graph.inputs], [x.shape for x in call])
        for value, tensor, port in zip(graph.inputs, call, self.method.inputs, strict=True):
            if tuple(substitute(size, sizes) for size in value.shape) != tuple(tensor.shape):
                raise wrong_shape(port, tensor)
        for guard in graph.guards:
            if substitute(guard.holds, sizes) == 0:
                raise InputError(guard.message)
        return call


def with_signal(example: Inputs) -> Inputs:
    """Zeros would round with no noise, so seeded numbers stand in for them."""
    seeded = torch.Generator().manual_seed(0)
    return [
        torch.rand(x.shape, generator=seeded).to(x) if x.is_floating_point() and not x.any() else x
        for x in example
    ]


def _tensor(leaf: Any, port: Port, example: Tensor) -> Tensor:
    if not isinstance(leaf, Tensor):
        try:
            array = np.asarray(leaf)
        except ValueError:  # lists of unequal lengths
            array = np.asarray(None)
        if array.dtype.kind not in "biuf":
            raise InputError(f"'{port.name}' needs numbers, and got {type(leaf).__name__}")
        leaf = torch.from_numpy(
            array.astype(array.dtype.name if array.itemsize <= 8 else float, order="C")
        )
    if leaf.is_floating_point() != (port.dtype in FLOATS):
        found = str(leaf.dtype).removeprefix("torch.")
        raise InputError(f"'{port.name}' needs {port.dtype}, and got {found}")
    tensor: Tensor = leaf.detach().to("cpu", torch_dtype(port.dtype))
    is_mask = example.is_floating_point() and example.isneginf().any()
    if not (tensor.isfinite() | (tensor.isneginf() if is_mask else False)).all():
        raise InputError(f"'{port.name}' holds a NaN or an infinity")
    return tensor
