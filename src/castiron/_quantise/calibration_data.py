"""Opens what the user gave as calibration data, before anything is known of the model."""

import itertools
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, IterableDataset

from castiron._format.bundle import Method, Port
from castiron._runtime.array_files import read_inputs
from castiron._support.errors import CompileError, InputError
from castiron.vision._images import has_image_suffix

HOW = (
    "Give an iterable of input tuples, as [(x,), ...], a DataLoader, a Dataset, or the path of a "
    ".npz or of a folder of images."
)


@dataclass(frozen=True)
class CalibrationData:
    given: Any
    peeked: list[Any] = field(default_factory=list)  # the first sample, if it can be read only once
    rest: Iterable[Any] = ()  # the others

    @property
    def is_folder(self) -> bool:
        return isinstance(self.given, str) and os.path.isdir(self.given)

    @property
    def is_dataset(self) -> bool:
        """By PyTorch's custom, its samples have their inputs first and their labels last."""
        return isinstance(self.given, DataLoader | Dataset)

    @property
    def has_batches(self) -> bool:
        """Whether a sample's first axis is known to be a batch."""
        is_collated = isinstance(self.given, DataLoader) and self.given.batch_sampler is not None
        return is_collated or isinstance(self.given, str)

    def preview(self, method: Method, notes: list[str]) -> Iterable[Any]:
        """All that can be read now, and then again."""
        return self.peeked or self.samples(method, notes)

    def samples(self, method: Method, notes: list[str]) -> Iterable[Any]:
        if self.is_folder:
            return _images_in(self.given, notes)
        if isinstance(self.given, str):
            return _from_file(self.given, method)
        if self.peeked:
            return itertools.chain([self.peeked.pop()], self.rest)
        return _iterable(self.given)


def open_data(given: Any) -> CalibrationData | dict[Any, CalibrationData]:
    """A dict has the data of each method."""
    if isinstance(given, Mapping) and given and not any(map(_is_one_sample, given.values())):
        return {name: _opened(each) for name, each in given.items()}
    return _opened(given)


def _opened(given: Any) -> CalibrationData:
    if isinstance(given, str | os.PathLike):
        data = CalibrationData(path := os.fsdecode(given))
        try:
            os.stat(path)
        except (OSError, ValueError) as problem:
            raise CompileError(f"Cannot read the calibration data: {problem}") from None
        if data.is_folder and not any(_images_in(path, [])):
            raise CompileError(f"The calibration folder {path} holds no images, as .jpg or .png.")
        return data
    if _is_one_sample(given):
        raise CompileError(f"The calibration data is one {type(given).__name__}. {HOW}")
    if _can_be_read_again(given):
        data, is_empty = CalibrationData(given), not len(given)
    else:
        rest = iter(_iterable(given))
        data = CalibrationData(given, list(itertools.islice(rest, 1)), rest)
        is_empty = not data.peeked
    if is_empty:
        is_dropped = isinstance(given, DataLoader) and given.drop_last
        fix = "Give the DataLoader drop_last=False." if is_dropped else HOW
        raise CompileError(f"The calibration data is empty. {fix}")
    return data


def _is_one_sample(given: Any) -> bool:
    is_many = isinstance(given, Iterable | os.PathLike) or _is_indexed(given)
    return isinstance(given, Tensor | np.ndarray | Mapping | bytes) or not is_many


def _is_indexed(given: Any) -> bool:
    """As a map-style Dataset is, whether or not it has that base class."""
    has_methods = hasattr(given, "__getitem__") and hasattr(given, "__len__")
    return has_methods and not isinstance(given, IterableDataset)


def _can_be_read_again(given: Any) -> bool:
    if not isinstance(given, DataLoader):
        return _is_indexed(given) and not isinstance(given, Iterator)
    batches = given.batch_sampler
    order = given.sampler if batches is None else getattr(batches, "sampler", batches)
    return _is_indexed(given.dataset) and hasattr(order, "__len__")


def _iterable(given: Any) -> Iterable[Any]:
    return given if isinstance(given, Iterable) else map(given.__getitem__, range(len(given)))


def _images_in(folder: str, notes: list[str]) -> Iterator[str]:
    """In the order of their paths. Hidden files are the system's own, and need no mention."""

    def refuse(problem: OSError) -> None:
        raise CompileError(f"Cannot read the calibration data: {problem}")

    others, first_other, seen = 0, "", set()
    for parent, folders, names in os.walk(folder, onerror=refuse, followlinks=True):
        is_new = os.path.realpath(parent) not in seen  # links may lead in a circle
        seen.add(os.path.realpath(parent))
        folders[:] = sorted(x for x in folders if is_new and not x.startswith("."))
        for name in sorted(x for x in names if is_new and not x.startswith(".")):
            path = os.path.join(parent, name)
            if has_image_suffix(name) and (os.path.isfile(path) or not os.path.exists(path)):
                yield path
            else:
                others, first_other = others + 1, first_other or path
    if others:
        more = f" and {others - 1} more" * (others > 1)
        notes.append(f"Calibration left out files that are not images: {first_other}{more}.")


def _from_file(path: str, method: Method) -> Iterator[dict[str, np.ndarray]]:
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
        return [array[first : first + batch] for first in range(0, len(array), batch)]

    columns = list(map(split, arrays, method.inputs))
    if len(set(map(len, columns))) > 1:
        raise CompileError(f"{path}: the inputs have {list(map(len, columns))} samples.")
    names = [port.name for port in method.inputs]
    return (dict(zip(names, row, strict=False)) for row in zip(*columns, strict=True))
