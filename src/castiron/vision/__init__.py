"""Runs a compiled image model on photographs. It imports no torch."""

import numbers
import os
from typing import TYPE_CHECKING, Any

import numpy as np

from castiron._format.reader import read_attachments
from castiron._runtime.arguments import unflatten
from castiron._runtime.program import Program, run_ports
from castiron._runtime.program import load as load_program
from castiron._support.errors import InputError, LoadError
from castiron.vision._labels import Labels
from castiron.vision._preprocessing import Preprocessing

if TYPE_CHECKING:
    from castiron.vision._images import ImageLike

__all__ = ["ImageModel", "load"]


class ImageModel:
    """A program whose file holds its preprocessing. Call it with an image for the model's outputs.

    An image is a path, an open file, a file's bytes, a PIL image, or an array of uint8 in RGB.
    """

    def __init__(self, program: Program) -> None:
        attachments = read_attachments(program._loaded.file)
        preprocessing = Preprocessing.read(attachments)
        if preprocessing is None:
            raise LoadError(
                "the model holds no preprocessing, so it takes arrays and not images. A model "
                "from `castiron compile hf:OWNER/NAME` has it, unless a note said otherwise"
            )
        self._program, self._preprocessing = program, preprocessing
        self._labels = Labels.read(attachments) or Labels(())

    @property
    def labels(self) -> tuple[str, ...]:
        """The names of the model's classes, in order. It is empty if the model has none."""
        return self._labels.names

    def __call__(self, image: "ImageLike") -> Any:
        outputs = run_ports(self._program, [self.preprocess(image)])
        return unflatten(self._program._method.result, outputs)

    def preprocess(self, *images: "ImageLike") -> np.ndarray:
        """The program's input. Where it needs a larger batch, the images are repeated."""
        batch = list(map(self._preprocessing, images))
        if len({x.shape for x in batch}) != 1:
            raise InputError("a batch needs one image, or several that are resized to one shape")
        rows = max(len(batch), self._program._method.inputs[0].shape[0].lower)
        return np.concatenate([batch[row % len(batch)] for row in range(rows)])

    def classify(self, image: "ImageLike", top: int = 5) -> list[tuple[str, float]]:
        """The `top` likeliest classes, each with its probability."""
        if self._labels.output is None:
            raise InputError("the model is not a classifier; call it to get its outputs")
        if not isinstance(top, numbers.Integral) or top < 1:
            raise InputError(f"top must be an integer of at least 1, got {top!r}")
        outputs = run_ports(self._program, [self.preprocess(image)])
        return self._labels.top(self._program._method, outputs, top)[0]


def load(path: str | os.PathLike[str], threads: int | None = None, **options: Any) -> ImageModel:
    """Opens an image model's `.iron` file. The arguments are those of `castiron.load`."""
    program = load_program(path, threads, **options)
    try:
        return ImageModel(program)
    except LoadError as error:
        raise LoadError(f"{os.fsdecode(path)}: {error}") from None
