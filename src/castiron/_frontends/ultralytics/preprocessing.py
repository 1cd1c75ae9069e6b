"""What Ultralytics' predictors do to a photograph, as a record for the file."""

from dataclasses import replace
from typing import Any

from torchvision import transforms

from castiron.ultralytics._metadata import Metadata
from castiron.vision._preprocessing import Preprocessing

_GREY = (114, 114, 114)  # of a letterbox's bars
_CROP_STEPS = [transforms.Resize, transforms.CenterCrop, transforms.ToTensor, transforms.Normalize]

UNKNOWN_TRANSFORMS = (
    "The classifier's own transforms are not a resize, a centre crop and a normalisation, so the "
    "file has Ultralytics' default ones instead."
)


def preprocessing_of(metadata: Metadata, channels: int, own: Any) -> Preprocessing | None:
    """`own` is a classifier's transforms, or None. Photographs have one channel or three."""
    if channels not in (1, 3):
        return None
    size = metadata.imgsz
    if metadata.task == "classify":
        found = _centre_crop(size, own)
    elif metadata.is_detr or metadata.task == "depth":
        found = Preprocessing("stretch", size, antialias=False)
    else:
        found = Preprocessing("fit", size, antialias=False, crop=size, fill=_GREY)
    return found if channels == 3 else replace(found, channels="L", mean=(0.0,), std=(1.0,))


def is_centre_crop(own: Any) -> bool:
    return list(map(type, getattr(own, "transforms", ()))) == _CROP_STEPS


def _centre_crop(size: tuple[int, int], own: Any) -> Preprocessing:
    """The predictor uses a model's own transforms only at the size that they resize to."""
    resize, sides = ("shortest_edge", (size[0], 0)) if size[0] == size[1] else ("stretch", size)
    usual = Preprocessing(resize, sides, crop=size, crop_rounding="even")
    if not is_centre_crop(own):
        return usual
    scale, _, _, normalise = own.transforms
    is_edge = isinstance(scale.size, int)
    if ((scale.size,) * 2 if is_edge else tuple(scale.size)) != size:
        return usual
    return replace(
        usual if is_edge else replace(usual, resize="stretch", size=size),
        interpolation=scale.interpolation.value,
        mean=tuple(map(float, normalise.mean)),
        std=tuple(map(float, normalise.std)),
    )
