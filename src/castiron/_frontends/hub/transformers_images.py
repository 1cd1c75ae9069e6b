"""Loads an image model and its processor with transformers. It runs no code of theirs."""

import inspect
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
import transformers
from PIL import Image

from castiron._frontends.hub.architectures import model_class, read_config, reading
from castiron._frontends.hub.image_source import PHOTOGRAPH, ImageSource
from castiron._frontends.hub.processors import Processor, resized_edges, restate
from castiron._frontends.torch.advice import summary
from castiron._support.errors import CompileError
from castiron._support.hub import HUB_PREFIX
from castiron.vision._labels import Labels
from castiron.vision._preprocessing import Preprocessing, Size

_USUAL_SIZE = 224


def load(source: str) -> ImageSource:
    name, config = source.removeprefix(HUB_PREFIX), read_config(source)
    if getattr(config, "quantization_config", None):
        raise CompileError(f"{source} is already quantised. Give the model that it was made from.")
    with reading(f"Cannot read the weights of {source}"):
        model, found = model_class(config).from_pretrained(
            name, dtype=torch.float32, output_loading_info=True
        )
    if missing := sorted(x for x in found["missing_keys"] if not x.endswith("batches_tracked")):
        raise CompileError(
            f"The weights of {source} lack {missing[0]}, which {type(model).__name__} needs. "
            "Save the model again with save_pretrained."
        )
    labels, channels = _labels(model), getattr(config, "num_channels", 3)
    size = np.resize(getattr(config, "image_size", None) or _USUAL_SIZE, 2).tolist()
    shape = (1, channels, *size)
    try:
        with reading("it has no image processor that can be read"):
            # Pillow is what runs beside the file. The other backend rounds a few pixels otherwise.
            loader: Any = transformers.AutoImageProcessor
            processor = loader.from_pretrained(name, backend="pil", trust_remote_code=False)
        process = _processor(processor, model, is_grey=channels == 1)
        usual = process(Image.new("RGB", PHOTOGRAPH[::-1])).shape
        preprocessing = restate(process, _geometries(processor, process, (usual[2], usual[3])))
    except CompileError as error:
        return ImageSource(model.eval(), shape, labels, None, str(error).rstrip("."))
    why_not = f"castiron cannot restate its {type(processor).__name__}"
    return ImageSource(model.eval(), usual, labels, preprocessing, why_not)


def _processor(processor: Any, model: Any, is_grey: bool) -> Processor:
    parameters = inspect.signature(model.forward).parameters

    def process(image: Image.Image) -> np.ndarray:
        try:
            made = processor(image.convert("L") if is_grey else image, return_tensors="pt")
        except Exception as error:
            raise CompileError(f"its processor fails on a photograph ({summary(error)})") from error
        # A mask of ones says that nothing is padding, which the model takes for granted.
        needed = [
            name
            for name in made
            if name in parameters and not (name.endswith("mask") and made[name].all())
        ]
        if needed != ["pixel_values"] or made["pixel_values"].shape[:-3] != (1,):
            raise CompileError(f"its processor gives {', '.join(made)}, and not just one image")
        return np.asarray(made["pixel_values"])

    return process


def _geometries(processor: Any, process: Processor, crop: Size) -> Iterator[Preprocessing]:
    """What its settings say, and then what it is seen to do, since its code may adjust them."""
    if settings := getattr(processor, "data_config", None):  # it wraps timm's
        from castiron._frontends.hub.timm_images import geometry

        yield geometry(settings)
        return
    resample = getattr(processor, "resample", None)
    filters = {each.value: each.name.lower() for each in Image.Resampling}
    interpolation = filters.get(resample, "bilinear") if isinstance(resample, int) else "bilinear"
    size = dict(getattr(processor, "size", None) or {})
    if size.get("shortest_edge"):
        edges = size["shortest_edge"], size.get("longest_edge") or 0
        yield Preprocessing("shortest_edge", edges, interpolation)
        yield Preprocessing("shortest_edge", edges, interpolation, crop=crop)
    if size.get("height"):
        yield Preprocessing("stretch", (size["height"], size["width"]), interpolation)
        yield Preprocessing("stretch", (size["height"], size["width"]), interpolation, crop=crop)
    yield Preprocessing("stretch", crop, interpolation)
    for edge in resized_edges(process):
        yield Preprocessing("shortest_edge", (edge, 0), interpolation, crop=crop)
        yield Preprocessing("stretch", (edge, edge), interpolation, crop=crop)


def _labels(model: Any) -> Labels:
    """A config has labels even if the model has no head. Scores are read as in a pipeline."""
    config, kind = model.config, type(model).__name__
    if not any(task in kind for task in ("Classification", "Detection", "Segmentation")):
        return Labels(())
    names = tuple(
        str(config.id2label.get(i, f"class {i}")) for i in range(max(config.id2label) + 1)
    )
    problem = getattr(config, "problem_type", None)
    is_each = problem == "multi_label_classification" or len(names) == 1
    output = None if problem == "regression" else "logits"
    return Labels(names, output, "sigmoid" if is_each else "softmax")
