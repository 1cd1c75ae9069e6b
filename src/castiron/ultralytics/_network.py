"""A Program in the place of an Ultralytics network."""

import warnings
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor, nn
from torchvision import transforms

from castiron._runtime.program import Program, describe
from castiron._support.errors import InputError
from castiron.ultralytics._metadata import Metadata
from castiron.vision._labels import Labels
from castiron.vision._preprocessing import Preprocessing

_WITH_OVERRIDE = "Set model.overrides[{!r}] = {!r} on the PyTorch model, and compile it again."


@dataclass(frozen=True)
class _Shared:
    """Each predictor and validator copies the network. They can share the file and its threads."""

    program: Program

    def __deepcopy__(self, memo: object) -> Self:
        return self


class CompiledNetwork(nn.Module):
    """It has the attributes that Ultralytics reads from a network, and takes any batch size."""

    def __init__(self, program: Program) -> None:
        super().__init__()
        description = describe(program)
        attachments = description.bundle.attachments
        metadata, labels = Metadata.read(attachments), Labels.read(attachments)
        assert metadata and labels
        self._shared, self.metadata = _Shared(program), metadata
        self.batch, channels, self.height, self.width = description.method.inputs[0].shape
        self.names, self.stride = dict(enumerate(labels.names)), torch.tensor([metadata.stride])
        self.yaml = {"channels": channels.upper}
        if metadata.kpt_shape:
            self.kpt_shape = metadata.kpt_shape
        if metadata.task == "classify" and (preprocessing := Preprocessing.read(attachments)):
            self.transforms = _as_transforms(preprocessing)
        self.placeholder = nn.Parameter(torch.empty(0), False)  # Ultralytics asks for its device
        self.eval()

    @property
    def program(self) -> Program:
        return self._shared.program

    @property
    def end2end(self) -> bool:
        return self.metadata.end2end

    @end2end.setter
    def end2end(self, wanted: bool) -> None:
        """As with a fused model, a file that has only the NMS-free head always uses it."""
        if wanted and not self.end2end and self.metadata.has_end2end_head:
            raise InputError(
                "nms=False needs the model's NMS-free head, and the file has the other one. "
                + _WITH_OVERRIDE.format("nms", False)
            )

    def set_head_attr(self, max_det: int, agnostic_nms: bool) -> None:
        """Ultralytics passes these to an NMS-free head, whose code now has them fixed."""
        if agnostic_nms != self.metadata.agnostic_nms:
            raise InputError(
                f"the file's NMS-free head was compiled with agnostic_nms={not agnostic_nms}. "
                + _WITH_OVERRIDE.format("agnostic_nms", agnostic_nms)
            )
        if max_det > self.metadata.max_det:  # `val` raises it by itself, so this is no error
            warnings.warn(
                f"The file's NMS-free head finds at most {self.metadata.max_det} objects. "
                + _WITH_OVERRIDE.format("max_det", max_det),
                stacklevel=2,
            )

    @property
    def is_static(self) -> bool:
        """It takes images of one size only."""
        return all(dim.lower == dim.upper for dim in (self.height, self.width))

    def takes(self, height: int, width: int) -> bool:
        sides = ((height, self.height), (width, self.width))
        return all(dim.lower <= size <= dim.upper for size, dim in sides)

    def forward(self, images: Tensor, **_: Any) -> Tensor | list[Tensor]:
        if not self.takes(*images.shape[2:]):
            raise InputError(self._wrong_size(*images.shape[2:]))
        images = images.float().cpu() if self.program.device == "cpu" else images.float()
        calls = [self._call(part) for part in images.split(self.batch.upper)]
        results = calls[0] if len(calls) == 1 else list(map(torch.cat, zip(*calls, strict=True)))
        return results if len(results) > 1 else results[0]

    def _call(self, images: Tensor) -> list[Tensor]:
        count = len(images)
        if count < self.batch.lower:
            filler = images[:1].expand(self.batch.lower - count, -1, -1, -1)
            images = torch.cat([images, filler])
        result = self.program(images)
        return [each[:count] for each in (result if isinstance(result, tuple) else [result])]

    def _wrong_size(self, height: int, width: int) -> str:
        heights, widths = (dim._replace(name="") for dim in (self.height, self.width))
        return (
            f"the file takes images of {heights} by {widths} pixels, got {height} by {width}. "
            "Leave imgsz out, or compile the model for that size."
        )


def _as_transforms(steps: Preprocessing) -> transforms.Compose:
    """A classifier's, in the form that its predictor looks for."""
    size = steps.size if steps.resize == "stretch" else steps.size[0]
    resize = transforms.Resize(size, transforms.InterpolationMode(steps.interpolation))
    normalise = transforms.Normalize(steps.mean, steps.std)
    crop = transforms.CenterCrop(steps.crop)
    return transforms.Compose([resize, crop, transforms.ToTensor(), normalise])
