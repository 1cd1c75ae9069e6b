"""How an image becomes a model's input: resize, centre crop, normalise."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from castiron._support.errors import InputError
from castiron.vision._attached import Attached
from castiron.vision._images import open_image

if TYPE_CHECKING:
    from PIL.Image import Image

    from castiron.vision._images import ImageLike

Size = tuple[int, int]  # height, width

_MOST_PIXELS = 1 << 27  # of a resized image; a thin strip could otherwise fill the memory


@dataclass(frozen=True)
class Preprocessing(Attached):
    """For a method's only input, which is [batch, channels, height, width]."""

    NAME = "preprocessing.json"

    resize: str  # a key of _RESIZES
    size: Size
    interpolation: str = "bilinear"  # as Pillow names its filters
    antialias: bool = True  # Pillow's filters widen as they shrink an image, and OpenCV's do not
    crop: Size | None = None  # about the centre; a smaller image is padded
    crop_rounding: str = "down"  # of an offset that ends in a half: "down", or to "even"
    fill: tuple[int, ...] = (0, 0, 0)  # the padding's red, green and blue
    channels: str = "RGB"  # or "BGR", or "L" for grey
    mean: tuple[float, ...] = (0.0, 0.0, 0.0)  # of levels from 0 to 1, in the order of `channels`
    std: tuple[float, ...] = (1.0, 1.0, 1.0)

    def __post_init__(self) -> None:
        if self.resize not in _RESIZES:
            raise ValueError(f"no resize is called {self.resize!r}")

    def __call__(self, source: "ImageLike") -> np.ndarray:
        """A batch of one, in float32."""
        image = open_image(source)
        image = self._cropped(self._resized(image.convert("L") if self.channels == "L" else image))
        levels = np.atleast_3d(np.asarray(image, np.float32)) / 255
        if self.channels == "BGR":
            levels = levels[..., ::-1]
        levels = (levels - np.array(self.mean, np.float32)) / np.array(self.std, np.float32)
        return np.ascontiguousarray(levels.transpose(2, 0, 1)[None])

    def __str__(self) -> str:
        steps = [f"{_RESIZES[self.resize][1].format(*self.size)} ({self.interpolation})"]
        if self.crop:
            steps.append("centre on {}x{}".format(*self.crop))
        if self.resize == "shortest_edge" and self.size[1]:
            steps.insert(1, f"longest edge at most {self.size[1]}")
        return ", ".join([*steps, self.channels, f"mean {list(self.mean)}, std {list(self.std)}"])

    def _resized(self, image: "Image") -> "Image":
        from PIL.Image import Resampling, Transform

        height, width = _RESIZES[self.resize][0]((image.height, image.width), self.size)
        if not 0 < height * width <= _MOST_PIXELS:
            raise InputError(
                f"an image {image.width} wide and {image.height} high is too thin for this model"
            )
        resampling = Resampling[self.interpolation.upper()]
        if self.antialias:
            return image.resize((width, height), resampling)
        return image.transform((width, height), Transform.EXTENT, (0, 0, *image.size), resampling)

    def _cropped(self, image: "Image") -> "Image":
        from PIL import Image

        def offset(whole: int, part: int) -> int:
            half = (whole - part) / 2
            return round(half) if self.crop_rounding == "even" and half > 0 else int(half)

        if self.crop is None:
            return image
        height, width = self.crop
        canvas = Image.new("RGB", (width, height), self.fill).convert(image.mode)
        canvas.paste(image, (-offset(image.width, width), -offset(image.height, height)))
        return canvas


def _shortest_edge(image: Size, edges: Size) -> Size:
    """`edges` has the shortest edge, and then a limit on the longest, or 0 for none."""
    short, long = sorted(image)
    wanted: float = edges[0]
    if edges[1] and long / short * wanted > edges[1]:
        wanted = edges[1] * short / long
    if round(wanted) != short:
        short, long = round(wanted), int(wanted * long / short)
    return (short, long) if image[0] <= image[1] else (long, short)


def _keeping_ratio(choose: Callable[[float, float], float]) -> Callable[[Size, Size], Size]:
    def resized(image: Size, box: Size) -> Size:
        ratio = choose(image[0] / box[0], image[1] / box[1])
        return round(image[0] / ratio), round(image[1] / ratio)

    return resized


# Each has the new size, from the image's and the record's, and a description. They round as the
# libraries do, since one pixel more would shift every sample.
_RESIZES: dict[str, tuple[Callable[[Size, Size], Size], str]] = {
    "stretch": (lambda _, size: size, "resize to {}x{}"),
    "shortest_edge": (_shortest_edge, "resize the shortest edge to {}"),
    "cover": (_keeping_ratio(min), "resize to cover {}x{}"),
    "fit": (_keeping_ratio(max), "resize to fit in {}x{}"),
}
