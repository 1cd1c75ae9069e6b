"""The ways to say what sizes of image a model is compiled for."""

import numpy as np
import pytest
import torch
from torch.export import Dim

import castiron
from castiron._frontends.ultralytics.images import images_for
from frontends.ultralytics.yolos import yolo

USUAL = (1, 3, 640, 640)


@pytest.mark.parametrize(
    ("example", "declared", "shape", "size", "bounds"),
    [
        (None, None, USUAL, (640, 640), {}),
        (np.zeros((2, 3, 64, 96)), None, (2, 3, 64, 96), (64, 96), {}),
        (None, {"batch": 4, "height": range(384, 385)}, (4, 3, 384, 640), (384, 640), {}),
        (None, {"width": range(33, 500)}, (1, 3, 640, 480), (640, 480), {3: (64, 480)}),
        (None, {"x": {0: Dim("n", max=8)}}, USUAL, (640, 640), {0: (1, 8)}),
        (None, ({2: Dim.AUTO(max=700)},), USUAL, (640, 640), {2: (32, 672)}),
        (
            torch.zeros(1, 3, 64, 96),
            ([None, None, 32 * Dim("rows", min=2, max=30), None],),
            (1, 3, 64, 96),
            (640, 96),
            {2: (64, 960)},
        ),
    ],
)
def test_sizes_come_from_the_example_and_the_declaration(example, declared, shape, size, bounds):
    images = images_for(USUAL, 32, example, declared)
    assert (images.example.shape, images.size) == (shape, size)
    assert {axis: (dim.min, dim.max) for axis, dim in images.dims.items()} == bounds


def test_unsuitable_sizes_are_refused():
    model, image = yolo("detect"), torch.zeros(1, 3, 64, 64)
    problems = [
        ({"args": image}, "one batch of images in a tuple"),
        ({"args": (image[0],)}, r"is float32\[3, 64, 64\], and the model takes"),
        ({"args": (np.zeros((64, 64, 3), np.uint8),)}, r"is uint8\[64, 64, 3\]"),
        ({"args": (image[..., :50],)}, "64 by 50 pixels, and this model needs multiples of 32"),
        ({"args": (image,), "dynamic_shapes": {"width": (96, 128)}}, "width is 64, and is to be"),
        ({"dynamic_shapes": {"height": 100}}, "to be 100, and this model needs a multiple of 32"),
        ({"dynamic_shapes": {"batch": 0}}, "batch is to be 0"),
        ({"dynamic_shapes": {"imgsz": 320}}, "dimensions are batch, height and width"),
        ({"dynamic_shapes": {"imgsz": (32, 64)}}, "dimensions are batch, height and width"),
        ({"dynamic_shapes": ({1: Dim("channels", max=4)},)}, "dimensions are batch, height"),
        ({"dynamic_shapes": ({0: Dim("batch")},)}, "batch needs a size, or its two bounds"),
        ({"dynamic_shapes": {"height": (32, 10**6)}}, "at most 16384"),
        ({"outputs": ["0"]}, "takes no outputs"),
    ]
    for options, problem in problems:
        with pytest.raises(castiron.CompileError, match=problem):
            castiron.compile(model, **options)
