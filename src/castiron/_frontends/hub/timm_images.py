"""Loads an image model with timm."""

import math
import os
from typing import Any

import numpy as np
import timm
from PIL import Image

from castiron._frontends.hub.image_source import ImageSource
from castiron._frontends.hub.processors import restate
from castiron._frontends.torch.advice import summary
from castiron._support.errors import CompileError
from castiron._support.hub import HUB_PREFIX
from castiron.vision._labels import Labels
from castiron.vision._preprocessing import Preprocessing

_data: Any = timm.data


def load(source: str) -> ImageSource:
    name = source.removeprefix(HUB_PREFIX)
    where = "local-dir" if os.path.isdir(name) else "hf-hub"
    try:
        model: Any = timm.create_model(f"{where}:{name}", pretrained=True).eval()
        settings = _data.resolve_model_data_config(model)
    except MemoryError:
        raise
    except Exception as error:
        raise CompileError(
            f"Cannot read the model {source}. timm said: {summary(error)}"
        ) from error
    shape, labels = (1, *settings["input_size"]), Labels(_label_names(model), "output")

    def process(image: Image.Image) -> np.ndarray:
        transform = _data.create_transform(**settings)
        return np.asarray(transform(image.convert("L") if shape[1] == 1 else image)[None])

    try:
        preprocessing = restate(process, [geometry(settings)])
    except (RuntimeError, ValueError, KeyError) as error:
        why_not = f"timm's transform fails on a photograph ({summary(error)})"
        return ImageSource(model, shape, labels, None, why_not)
    return ImageSource(model, shape, labels, preprocessing, "castiron cannot restate timm's")


def geometry(settings: dict[str, Any]) -> Preprocessing:
    """From timm's data config."""
    _, height, width = settings["input_size"]
    size = math.floor(height / settings["crop_pct"]), math.floor(width / settings["crop_pct"])
    resize = {"squash": "stretch", "border": "fit"}.get(settings["crop_mode"], "cover")
    if resize == "cover" and size[0] == size[1]:
        resize, size = "shortest_edge", (size[0], 0)
    fill = np.resize([round(255 * x * (resize == "fit")) for x in settings["mean"]], 3).tolist()
    return Preprocessing(
        resize,
        size,
        settings["interpolation"],
        crop=(height, width),
        crop_rounding="even",
        fill=tuple(fill),
    )


def _label_names(model: Any) -> tuple[str, ...]:
    config, count = model.pretrained_cfg, getattr(model, "num_classes", 0)
    names, descriptions = config.get("label_names") or (), config.get("label_descriptions") or {}
    if isinstance(names, dict):  # by index, with gaps
        names = [names.get(str(index), index) for index in range(count)]
    if len(names) == count:
        return tuple(str(descriptions.get(name, name)) for name in names)
    if subset := _data.infer_imagenet_subset(model):
        describe = _data.ImageNetInfo(subset).index_to_description
        return tuple(map(describe, range(count)))
    return tuple(f"class {index}" for index in range(count))
