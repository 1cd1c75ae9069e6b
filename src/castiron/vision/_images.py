"""Opens an image as a viewer shows it: upright, opaque, and in 8-bit RGB."""

import io
import os
import sys
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, BinaryIO

import numpy as np

from castiron._support.distribution import require
from castiron._support.errors import InputError

if TYPE_CHECKING:
    from PIL.Image import Image

    ImageLike = str | os.PathLike[str] | bytes | BinaryIO | Image | np.ndarray

# Pillow opens many more, some by running another program.
_FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "TIFF", "BMP", "GIF", "PPM", "JPEG2000")
_SUFFIXES = tuple(
    ".jpg .jpeg .jpe .jfif .png .webp .avif .tif .tiff .bmp .gif .ppm .pgm .pbm .pnm .jp2".split()
)
_PHONE_SUFFIXES = (".heic", ".heif")


def has_image_suffix(path: str) -> bool:
    return path.lower().endswith(_SUFFIXES + _PHONE_SUFFIXES)


def open_image(source: "ImageLike") -> "Image":
    """What is transparent becomes white. Of several frames, it takes the first."""
    require("Reading an image", "vision", "PIL", error=InputError)
    from PIL import Image, ImageOps

    is_path = isinstance(source, str | os.PathLike)
    name = os.fsdecode(source) if isinstance(source, str | os.PathLike) else "the image"
    is_file = hasattr(source, "read")  # a temporary file or an upload may be no IOBase
    if not (is_path or is_file or isinstance(source, bytes | np.ndarray | Image.Image)):
        raise InputError(
            f"an image is a path, a file, its bytes, a PIL image or a NumPy array; got "
            f"{type(source).__name__}"
        )
    try:
        with warnings.catch_warnings(action="ignore"):  # of damaged metadata, and large images
            if isinstance(source, np.ndarray):
                return _as_rgb(_from_array(source))
            if isinstance(source, Image.Image):
                return _as_rgb(ImageOps.exif_transpose(source))
            file = io.BytesIO(source) if isinstance(source, bytes) else source
            with _pillows_open()(file, formats=_FORMATS) as image:
                return _as_rgb(ImageOps.exif_transpose(image))
    except Image.UnidentifiedImageError:
        if name.lower().endswith(_PHONE_SUFFIXES):
            raise InputError(f"{name}: Pillow cannot read HEIC; save it as a JPEG") from None
        raise InputError(
            f"{name}: not an image that Pillow reads as {', '.join(_FORMATS)}"
        ) from None
    except MemoryError:
        raise
    except Exception as error:  # Pillow lets its parsers' own errors through
        raise InputError(f"{name}: {getattr(error, 'strerror', None) or error}") from None


def _pillows_open() -> Callable[..., "Image"]:
    """Ultralytics replaces it with one that installs a plugin when a file is no image."""
    from PIL import Image

    return getattr(sys.modules.get("ultralytics.utils.patches"), "_image_open", Image.open)


def _from_array(array: np.ndarray) -> "Image":
    from PIL import Image

    if array.dtype != np.uint8 or array.ndim < 2 or array.shape[2:] not in ((), (1,), (3,), (4,)):
        raise ValueError(
            f"an array needs uint8 pixels, as [height, width, 3] in RGB order; got "
            f"{array.dtype}{list(array.shape)}"
        )
    return Image.fromarray(array[..., 0] if array.shape[2:] == (1,) else array)


def _as_rgb(image: "Image") -> "Image":
    from PIL import Image

    if not image.width or not image.height:
        raise ValueError("it has no pixels")
    if image.mode.startswith(("I", "F")):
        image = _in_8_bits(image)
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return image.convert("RGB")


def _in_8_bits(grey: "Image") -> "Image":
    """Pillow's own conversion clips at 255, which turns a 16-bit image white."""
    from PIL import Image

    levels, white = np.asarray(grey), 1 if grey.mode == "F" else 65535
    if not ((levels >= 0) & (levels <= white)).all():
        raise ValueError(
            f"its levels are not all from 0 to {white}, so it is not known which is white; save "
            "it with 8 or 16 bits"
        )
    if "transparency" in grey.info:
        levels = np.where(levels == grey.info["transparency"], white, levels)
    return Image.fromarray(np.rint(levels * (255 / white)).astype(np.uint8))
