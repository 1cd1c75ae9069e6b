"""Reads calibration data, and checks each sample against the model's inputs."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from castiron._format.bundle import Method, Port
from castiron._ir.sizes import substitute
from castiron._ir.symbols import bind_symbols
from castiron._quantise.recipe import Recipe
from castiron._reference.model import Inputs, Model
from castiron._reference.tensors import torch_dtype
from castiron._reference.torch_private import pytree
from castiron._runtime.array_files import read_inputs
from castiron._support.dtypes import FLOATS
from castiron._support.errors import CompileError, InputError

_HOW = "Give an iterable of input tuples, as [(x,), ...], or the path of a .npz."


def samples_for(name: str, models: Mapping[str, Model], recipe: Recipe) -> Iterable[Inputs]:
    """The calibration data of the method with this name, or else its example."""
    model, data = models[name], recipe.calibration
    if data is None:
        return [_with_signal(model.example)]
    is_by_method = isinstance(data, Mapping) and data.keys() == models.keys()
    if len(models) > 1 and not is_by_method:
        raise CompileError(f"Calibration data must be a dict with the keys {list(models)}.")
    return _samples(data[name] if is_by_method else data, model, model.method(name))


def _with_signal(example: Inputs) -> Inputs:
    """Zeros would round with no noise, so seeded numbers stand in for them."""
    seeded = torch.Generator().manual_seed(0)
    return [
        torch.rand(x.shape, generator=seeded).to(x) if x.is_floating_point() and not x.any() else x
        for x in example
    ]


def _samples(data: Any, model: Model, method: Method) -> Iterator[Inputs]:
    """Each is the graph's inputs. The data is read once, and not kept."""
    if isinstance(data, str | os.PathLike):
        data = _from_file(os.fspath(data), method)
    if isinstance(data, Tensor | np.ndarray | Mapping) or not isinstance(data, Iterable):
        raise CompileError(f"The calibration data is one {type(data).__name__}. {_HOW}")
    count = 0
    for count, sample in enumerate(data, 1):
        try:
            yield _checked(_leaves(sample, model, method), model, method)
        except InputError as problem:
            raise CompileError(
                f"Calibration sample {count} for {method.name}: {problem}."
            ) from None
    if not count:
        raise CompileError(f"The calibration data is empty. {_HOW}")


def _from_file(path: str, method: Method) -> Iterator[Sequence[np.ndarray]]:
    """Samples lie along a first axis of their own, or else along the batch."""
    try:
        arrays = read_inputs([path], method)
    except (InputError, OSError) as problem:
        raise CompileError(f"Cannot read the calibration data: {problem}") from None

    def split(array: np.ndarray, port: Port) -> Sequence[np.ndarray]:
        if array.ndim == len(port.shape) + 1:
            return list(array)
        if array.ndim != len(port.shape) or not port.shape:
            raise CompileError(
                f"{path}: '{port.name}' has shape {list(array.shape)}, and needs samples of "
                f"{port.shape_text} along its first axis."
            )
        batch = max(port.shape[0].lower, 1)
        starts = range(
            0, max(len(array) - batch + 1, 1) if len(array) else 0, batch
        )  # whole batches
        return [array[first : first + batch] for first in starts]

    columns = list(map(split, arrays, method.inputs))
    if len(set(map(len, columns))) > 1:
        raise CompileError(f"{path}: the inputs have {list(map(len, columns))} samples.")
    return zip(*columns, strict=True)


def _leaves(sample: Any, model: Model, method: Method) -> list[Any]:
    names = [port.name for port in method.inputs]
    if isinstance(sample, Mapping):
        if not set(names) <= set(sample):
            raise InputError(f"it has {list(sample)}, and the model takes {names}")
        return [sample[name] for name in names]
    leaves = pytree.tree_leaves(sample)
    if len(leaves) == len(model.signature.argument_paths):
        return [leaves[place] for place in model.signature.taken]
    if len(leaves) != len(names):
        raise InputError(
            f"it has {len(leaves)} values, and the model takes {names}. Leave out any labels"
        )
    return leaves


def _checked(leaves: Sequence[Any], model: Model, method: Method) -> list[Tensor]:
    examples, graph = model.example, model.graph
    tensors = list(map(_tensor, leaves, method.inputs, examples))
    sizes = bind_symbols([value.shape for value in graph.inputs], [x.shape for x in tensors])
    for value, tensor, port in zip(graph.inputs, tensors, method.inputs, strict=True):
        if tuple(substitute(size, sizes) for size in value.shape) != tuple(tensor.shape):
            raise _wrong_shape(port, tensor)
    for guard in graph.guards:
        if substitute(guard.holds, sizes) == 0:
            raise InputError(guard.message)
    return tensors


def _tensor(leaf: Any, port: Port, example: Tensor) -> Tensor:
    if not isinstance(leaf, Tensor):
        array = np.asarray(leaf)
        if array.dtype.kind not in "biuf":
            raise InputError(f"'{port.name}' needs numbers, and got {type(leaf).__name__}")
        leaf = torch.from_numpy(
            array.astype(array.dtype.name if array.itemsize <= 8 else float, order="C")
        )
    if leaf.is_floating_point() != (port.dtype in FLOATS):
        found = str(leaf.dtype).removeprefix("torch.")
        raise InputError(f"'{port.name}' needs {port.dtype}, and got {found}")
    sizes = zip(port.shape, leaf.shape, strict=False)
    if leaf.ndim != len(port.shape) or not all(d.lower <= size <= d.upper for d, size in sizes):
        raise _wrong_shape(port, leaf)
    tensor: Tensor = leaf.detach().to("cpu", torch_dtype(port.dtype))
    is_mask = example.is_floating_point() and example.isneginf().any()
    if not (tensor.isfinite() | (tensor.isneginf() if is_mask else False)).all():
        raise InputError(f"'{port.name}' holds a NaN or an infinity")
    return tensor


def _wrong_shape(port: Port, tensor: Tensor) -> InputError:
    problem = f"'{port.name}' needs shape {port.shape_text}, and got {list(tensor.shape)}"
    if port.shape and tensor.shape[1:] == port.upper_shape[1:] and tensor.ndim == len(port.shape):
        problem += f". A DataLoader needs batch_size={port.shape[0].upper} and drop_last=True"
    return InputError(problem)
