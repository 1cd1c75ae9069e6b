"""Ultralytics' `YOLO`, predictors and validators, subclassed to keep to a file's image sizes."""

import functools
from collections.abc import Callable
from typing import Any, Self

import cv2
import numpy as np
import torch
from ultralytics import RTDETR, YOLO
from ultralytics.engine.predictor import BasePredictor
from ultralytics.engine.validator import BaseValidator
from ultralytics.utils import LOGGER

from castiron._runtime.program import Program
from castiron._support.errors import InputError
from castiron.ultralytics._network import CompiledNetwork


class CompiledYOLO(YOLO):
    predictor: Any

    def __init__(self, name: str, program: Program) -> None:
        super().__init__("compiled")
        self.model = CompiledNetwork(program)
        metadata = self.model.metadata
        height, width = metadata.imgsz
        self.task, self.model_name = metadata.task, name
        self.overrides = {
            "model": name,
            "task": metadata.task,
            "imgsz": height if height == width else [height, width],
            "single_cls": metadata.single_cls,
            "device": program.device if torch.cuda.is_available() else "cpu",
        }
        if metadata.end2end:
            self.overrides |= {"max_det": metadata.max_det, "agnostic_nms": metadata.agnostic_nms}

    @property
    def task_map(self) -> dict[str, dict[str, Any]]:
        family = RTDETR if self.model.metadata.is_detr else YOLO
        classes = family.task_map.fget(self)[self.task]
        predictor = _subclass(classes["predictor"], _Predictor)
        validator = _subclass(_Validator, classes["validator"])
        return {self.task: {"predictor": predictor, "validator": validator}}

    def predict(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return super().predict(*args, **kwargs)
        finally:
            if self.predictor and self.predictor.model is None:  # its settings were refused
                self.predictor = None

    def fuse(self, *_: Any, **__: Any) -> Self:
        """Compiling has done it."""
        return self

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor]) -> Self:
        """`to`, `cpu` and the like may ask for what the file already is."""
        device, wanted = self.model.program.device, fn(torch.empty(0))
        if wanted.dtype != torch.float32 or not str(device).startswith(wanted.device.type):
            raise InputError(
                f"the file takes float32 and runs on {device}. For another device or precision, "
                "compile the model again with target or precision."
            )
        return self

    def _load(self, weights: str, task: str | None = None) -> None:
        """There is no checkpoint for the base class to find or download."""

    def _check_is_pytorch_model(self) -> None:
        raise InputError(
            "a compiled model can only predict, track and val. Use the PyTorch model for the rest."
        )


class _Predictor(BasePredictor):
    """It comes after a task's own predictor, in the place of their base class."""

    def preprocess(self, images: torch.Tensor | list[np.ndarray]) -> torch.Tensor:
        """The same numbers in fewer passes, and with none of torch's threads left spinning."""
        if isinstance(images, torch.Tensor) or self.device.type != "cpu":
            return super().preprocess(images)
        images = self.pre_transform(images)
        height, width, channels = images[0].shape
        batch = np.empty((len(images), channels, height, width), np.float32)
        for image, planes in zip(images, batch, strict=True):
            in_file_order = planes[::-1] if channels == 3 else planes  # OpenCV's is BGR
            for levels, plane in zip(cv2.split(image), in_file_order, strict=True):
                np.divide(levels, np.float32(255), out=plane)
        return torch.from_numpy(batch)

    def pre_transform(self, images: list[np.ndarray]) -> list[np.ndarray]:
        """Pads to the whole of `imgsz` where the file does not take the smallest rectangle."""
        network, wanted = self.model.model, self.args.rect
        if wanted and not network.is_static:
            padded = super().pre_transform(images)
            if network.takes(*padded[0].shape[:2]):
                return padded
        self.args.rect = False
        try:
            return super().pre_transform(images)
        finally:
            self.args.rect = wanted


class _Validator(BaseValidator):
    """It comes before a task's own validator."""

    def __init__(self, *, args: dict[str, Any], **options: Any) -> None:
        """The base class makes `imgsz` square, though its data sets can do any rectangle."""
        size = args["imgsz"]
        is_pair = isinstance(size, list | tuple)
        super().__init__(args=args | {"imgsz": max(size) if is_pair else size}, **options)
        self._size = size

    def __call__(self, *, model: CompiledNetwork) -> Any:
        self._network = model
        if model.is_static or not self.args.rect:
            self.args.imgsz, self.args.rect = self._size, False
        return super().__call__(model=model)

    def build_dataset(self, *args: Any, **kwargs: Any) -> Any:
        dataset = super().build_dataset(*args, **kwargs)
        shapes = getattr(dataset, "batch_shapes", ())
        if refused := [shape for shape in shapes if not self._network.takes(*shape)]:
            LOGGER.warning(
                "rect=True needs images of {} by {} pixels, which the file does not take. "
                "Using rect=False.".format(*refused[0])
            )
            self.args.imgsz, self.args.rect = self._size, False
            return super().build_dataset(*args, **kwargs)
        return dataset


@functools.cache
def _subclass(first: type, second: type) -> type:
    return type(f"{first.__name__}{second.__name__}", (first, second), {})
