"""Images as people have them open as a viewer shows them."""

import io
from pathlib import Path

import numpy as np
import pytest
import skimage
from PIL import Image

import castiron
from castiron.vision._images import open_image
from castiron.vision._preprocessing import Preprocessing

CAT = Image.fromarray(skimage.data.chelsea()[::4, ::4])
GREY = np.asarray(CAT.convert("L"))


def saved(image, kind, **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def pixels(source):
    return np.asarray(open_image(source)).astype(int)


@pytest.mark.parametrize("kind", ["PNG", "WEBP", "TIFF", "JPEG"])
def test_every_exif_orientation_comes_upright(kind):
    upright = np.asarray(CAT)
    turned = upright.swapaxes(0, 1)
    stored = [upright, upright[:, ::-1], upright[::-1, ::-1], upright[::-1]]
    stored += [turned, turned[::-1], turned[::-1, ::-1], turned[:, ::-1]]
    for orientation, array in enumerate(stored, 1):
        (exif := Image.Exif())[0x0112] = orientation
        options = {"quality": 100, "subsampling": 0} if kind == "JPEG" else {"lossless": True}
        file = saved(Image.fromarray(array), kind, exif=exif, **options)
        for source in (file, io.BytesIO(file), Image.open(io.BytesIO(file))):
            assert np.abs(pixels(source) - upright).max() <= (4 if kind == "JPEG" else 0)


def test_grey_of_any_depth_keeps_its_levels():
    deep = Image.fromarray(GREY.astype(np.uint16) * 257)
    big_endian = Image.frombytes("I;16B", deep.size, np.asarray(deep).astype(">u2").tobytes())
    files = [saved(deep, kind) for kind in ("PNG", "TIFF", "PPM")]
    files += [saved(big_endian, "TIFF"), saved(Image.fromarray(GREY / np.float32(255)), "TIFF")]
    for source in (*files, saved(Image.fromarray(GREY), "PNG"), GREY, GREY[..., None]):
        assert (pixels(source) == GREY[..., None]).all()


def test_palettes_and_inks_become_rgb():
    palette = CAT.quantize(64)
    colours = np.reshape(palette.getpalette(), (-1, 3))[np.asarray(palette)]
    for kind in ("PNG", "GIF", "BMP"):
        assert (pixels(saved(palette, kind)) == colours).all()
    assert (pixels(saved(CAT.convert("CMYK"), "TIFF")) == CAT).all()
    assert np.abs(pixels(saved(CAT.convert("CMYK"), "JPEG", quality=100)) - CAT).max() <= 4


def test_what_is_transparent_is_white():
    alpha = np.linspace(0, 255, CAT.width).astype(np.uint8)[None].repeat(CAT.height, 0)
    for colours in (np.asarray(CAT), GREY[..., None]):
        image = Image.fromarray(np.dstack([colours, alpha]))
        expected = 255 + (colours - 255.0) * alpha[..., None] / 255
        assert np.abs(pixels(saved(image, "PNG")) - expected).max() <= 1
    key = int(GREY[0, 0])
    expected = np.where(key == GREY, 255, GREY)[..., None]
    grey, deep = Image.fromarray(GREY), Image.fromarray(GREY.astype(np.uint16) * 257)
    for image, clear in ((grey, key), (grey.convert("P"), key), (deep, key * 257)):
        assert (pixels(saved(image, "PNG", transparency=clear)) == expected).all()


def test_what_cannot_be_read_is_named(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("cut.jpg").write_bytes(saved(CAT, "JPEG")[:-500])
    Path("notes.png").write_text("a cat")
    Path("phone.heic").write_bytes(b"\0\0\0\x18ftypheic")
    Image.fromarray(GREY.astype(np.float32)).save("depth.tif")
    for source, message in (
        ("cut.jpg", "cut.jpg: image file is truncated"),
        ("notes.png", "notes.png: not an image"),
        ("phone.heic", "save it as a JPEG"),
        ("absent.jpg", "absent.jpg: No such file"),
        ("depth.tif", "not known which is white"),
        (np.zeros((3, 8, 8), np.float32), r"needs uint8 pixels.*float32\[3, 8, 8\]"),
        (Image.new("RGB", (0, 4)), "no pixels"),
        (None, "got NoneType"),
    ):
        with pytest.raises(castiron.InputError, match=message):
            open_image(source)
    with pytest.raises(castiron.InputError, match="too thin"):
        Preprocessing("shortest_edge", (256, 0))(Image.new("RGB", (60_000, 1)))
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100)
    with pytest.raises(castiron.InputError, match="exceeds limit"):
        open_image(saved(CAT, "PNG"))


def test_a_record_of_a_later_release_is_refused():
    record = Preprocessing("fit", (32, 48), crop=(32, 48))
    ((name, text),) = record.attachments().items()
    assert Preprocessing.read({name: text}) == record
    for later in (text.replace(b'"fit"', b'"warp"'), text.replace(b'"fill"', b'"gamma"')):
        with pytest.raises(castiron.LoadError, match="upgrade castiron"):
            Preprocessing.read({name: later})
