"""What models are calibrated on, and the real photographs and sentences that they are tested on.

The photographs come with installed packages and the sentences with Debian's `fortunes`.
"""

import importlib.util
import random
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from torch import Tensor, nn

from benchmarks import models
from benchmarks.models import Reference

Inputs = tuple[np.ndarray, ...]

SENTIMENT = "distilbert-sst2"
_SENTIMENT_WEIGHTS = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
_SENTENCE_TOKENS = 20
_FORTUNES = Path("/usr/share/games/fortunes")
_FORTUNE_FILES = ("humorists", "literature", "love", "men-women", "people", "politics", "wisdom")

# The benchmark's example has seed 0, and its test input seed 1.
_CALIBRATION_SEEDS = range(2, 10)
_CALIBRATION_CROPS = 16
_CALIBRATION_PHOTOGRAPHS = (
    "matplotlib/mpl-data/sample_data/grace_hopper.jpg",
    "skimage/data/motorcycle_left.png",
    "skimage/data/rocket.jpg",
    "sklearn/datasets/images/flower.jpg",
)
_TEST_PHOTOGRAPHS = (
    "skimage/data/astronaut.png",
    "skimage/data/camera.png",
    "skimage/data/chelsea.png",
    "skimage/data/coffee.png",
    "skimage/data/coins.png",
    "sklearn/datasets/images/china.jpg",
    "ultralytics/assets/bus.jpg",
    "ultralytics/assets/zidane.jpg",
)
_IMAGENET_SIDE = 224
_IMAGENET_MEAN = np.array([0.485, 0.456, 0.406], np.float32)
_IMAGENET_DEVIATION = np.array([0.229, 0.224, 0.225], np.float32)


def _sentiment_model() -> nn.Module:
    from transformers import AutoModelForSequenceClassification

    return AutoModelForSequenceClassification.from_pretrained(_SENTIMENT_WEIGHTS)


MODELS = models.MODELS | {
    SENTIMENT: Reference(
        _sentiment_model, (_SENTENCE_TOKENS,), models.MODELS["distilbert"].draw, trained=True
    )
}
"""The reference models, and a trained classifier of sentences."""


def calibration(model: str, scheme: str) -> list[Inputs]:
    """Return inputs like those that the model's weights were made for. None is a test input."""
    if model == "resnet50" and scheme == "int8":
        return _crops(_CALIBRATION_PHOTOGRAPHS, _CALIBRATION_CROPS)
    # A dynamic scheme needs only an example, to export with.
    seeds = _CALIBRATION_SEEDS if scheme == "int8" else _CALIBRATION_SEEDS[:1]
    return [tuple(map(Tensor.numpy, MODELS[model].inputs(seed))) for seed in seeds]


def photographs(count: int) -> list[Inputs]:
    return _crops(_TEST_PHOTOGRAPHS, count)


def sentences(count: int) -> list[Inputs]:
    """Return sentences of just the model's length, so that no padding sways a dynamic scale."""
    from tokenizers import Tokenizer

    if not _FORTUNES.is_dir():
        raise FileNotFoundError(f"There is no {_FORTUNES}. Run: apt install fortunes")
    text = " ".join(" ".join((_FORTUNES / name).read_text() for name in _FORTUNE_FILES).split())
    found = dict.fromkeys(re.findall(r"(?<=[%.!?] )[A-Z][A-Za-z,;' ]{40,110}[.!?]", text))
    tokenizer = Tokenizer.from_pretrained("distilbert/distilbert-base-uncased")
    encodings = tokenizer.encode_batch(list(found))
    fitting = [encoding.ids for encoding in encodings if len(encoding) == _SENTENCE_TOKENS]
    return [(np.array([tokens], np.int64),) for tokens in fitting[:count]]


def _crops(names: Sequence[str], count: int) -> list[Inputs]:
    """Return squares of half to all of the shorter side, from each photograph in turn."""
    from PIL import Image

    images = [Image.open(_installed(name)).convert("RGB") for name in names]
    generator = random.Random(0)
    crops = []
    for index in range(count):
        image = images[index % len(images)]
        side = min(image.size) * generator.uniform(0.5, 1)
        left, top = (generator.uniform(0, length - side) for length in image.size)
        box = left, top, left + side, top + side
        square = image.resize((_IMAGENET_SIDE, _IMAGENET_SIDE), Image.Resampling.BICUBIC, box)
        pixels = (np.asarray(square, np.float32) / 255 - _IMAGENET_MEAN) / _IMAGENET_DEVIATION
        crops.append((np.ascontiguousarray(pixels.transpose(2, 0, 1)[np.newaxis]),))
    return crops


def _installed(name: str) -> Path:
    package, _, path = name.partition("/")
    if not (spec := importlib.util.find_spec(package)):
        raise FileNotFoundError(f"There is no {name}. Run: scripts/install compile,bench")
    return Path(spec.origin).parent / path
