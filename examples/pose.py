"""Put image preprocessing, YOLO pose and NMS into one .iron file: pixels in, people out."""

import argparse
import importlib.resources
import os
import sys
from pathlib import Path

# Ultralytics reads these when it is imported.
os.environ.update(YOLO_OFFLINE="1", YOLO_AUTOINSTALL="0", YOLO_VERBOSE="0")

import numpy as np
import torch
from PIL import ImageOps
from PIL.Image import open as open_image  # Ultralytics replaces it with one that wants a plugin
from torch import Tensor, nn
from torch.export import Dim
from torchvision.ops import box_convert, nms
from ultralytics import YOLO

import castiron

# The astronaut Eileen Collins, by NASA (public domain), which scikit-image ships.
ASTRONAUT = Path(str(importlib.resources.files("skimage") / "data" / "astronaut.png"))
SMALLEST_SIDE, LARGEST_SIDE = 32, 4096
MOST_PEOPLE = 100
GREY = 114
KEYPOINTS = 17  # each is x, y and how visible it is


class People(nn.Module):
    """Takes a uint8 [height, width, 3] photograph of any size. Results are in its pixels."""

    def __init__(self, network: nn.Module, side: int) -> None:
        super().__init__()
        self.network, self.side = network, side

    def forward(
        self, photo: Tensor, least_score: Tensor, most_overlap: Tensor
    ) -> dict[str, Tensor]:
        square, scale, corner = letterbox(photo, self.side)
        found = self.network(square)[0][0].T  # a row for each anchor: box, class scores, keypoints
        found = found[found[:, 4] > least_score]  # the first class is the person
        boxes = box_convert(found[:, :4], "cxcywh", "xyxy")
        best = nms(boxes, found[:, 4], most_overlap)[:MOST_PEOPLE]

        keypoints = found[best, -3 * KEYPOINTS :].unflatten(1, (KEYPOINTS, 3))
        return {
            "boxes": (boxes[best] - corner.repeat(2)) / scale,
            "scores": found[best, 4],
            "keypoints": torch.cat([(keypoints[..., :2] - corner) / scale, keypoints[..., 2:]], 2),
        }


def letterbox(photo: Tensor, side: int) -> tuple[Tensor, Tensor, Tensor]:
    """Fits the photograph between grey bars, as Ultralytics does, since it was trained so.

    Returns the square image, the scale, and the x and y of the photograph's corner in the square.
    """
    size = torch.stack([torch.full((), length, dtype=torch.float32) for length in photo.shape[:2]])
    scale = side / size.max()
    scaled = (size * scale).round().clamp(min=1)
    corner = ((side - scaled) / 2).floor()

    # Each row and column of the square reads between two of the photograph's.
    places = torch.arange(side) - corner[:, None]
    between = ((places + 0.5) * (size / scaled)[:, None] - 0.5).clamp(min=0)
    before, after = (torch.minimum(between + step, size[:, None] - 1).long() for step in (0, 1))
    down, across = between.frac()
    upper, lower = (
        torch.lerp(photo[rows, before[1]].float(), photo[rows, after[1]].float(), across[:, None])
        for rows in (before[0, :, None], after[0, :, None])
    )
    levels = torch.lerp(upper, lower, down[:, None, None]).permute(2, 0, 1)
    is_row, is_column = (places >= 0) & (places < scaled[:, None])
    square = torch.where(is_row[:, None] & is_column, levels, GREY)
    return square[None] / 255, scale, corner.flip(0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photo", nargs="?", type=Path, default=ASTRONAUT)
    parser.add_argument("--weights", type=Path, help="as yolo11n-pose.pt (default: untrained)")
    parser.add_argument("--side", type=int, default=640, help="the network's input size")
    options = parser.parse_args()
    try:
        photo = np.array(ImageOps.exif_transpose(open_image(options.photo)).convert("RGB"))
    except OSError as error:
        sys.exit(f"Cannot read {options.photo}: {error}")
    if not all(SMALLEST_SIDE <= side <= LARGEST_SIDE for side in photo.shape[:2]):
        sys.exit(f"Each side of {options.photo} needs {SMALLEST_SIDE} to {LARGEST_SIDE} pixels.")
    if options.weights and not options.weights.is_file():
        sys.exit(f"There is no file {options.weights}.")

    # YOLO(...) is a wrapper whose train() starts training. The network is its `model`.
    network = YOLO(options.weights).model if options.weights else untrained(photo, options.side)
    model = People(network, options.side).eval()
    sizes = {
        axis: Dim(name, min=SMALLEST_SIDE, max=LARGEST_SIDE)
        for axis, name in enumerate(["height", "width"])
    }
    example = (photo, np.float32(0.25)[...], np.float32(0.7)[...])
    castiron.compile(model, example, dynamic_shapes=(sizes, None, None)).save("pose.iron")

    # From here on, neither PyTorch nor Ultralytics is needed.
    program = castiron.load("pose.iron")
    print(program)
    for least_score in (0.25, 0.5, 1.0):
        people = program(photo, np.float32(least_score), np.float32(0.7))
        print(f"Score above {least_score}: {len(people['scores'])} found")
        for box, score, keypoints in list(zip(*people.values(), strict=True))[:3]:
            nose = keypoints[0, :2]
            print(f"  {score:.2f}: box {box.round().tolist()}, nose {nose.round().tolist()}")


def untrained(photo: np.ndarray, side: int) -> nn.Module:
    """Seeded weights, with statistics from the photograph so that its scores vary."""
    print("No --weights were given, so the network is untrained and what it finds means nothing.")
    torch.manual_seed(0)
    network = YOLO("yolo11n-pose.yaml").model
    for module in network.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.momentum = 1.0
            nn.init.constant_(module.weight, 0.5)
            nn.init.constant_(module.bias, 0.5)
    for branch in network.model[-1].cv3:
        nn.init.constant_(branch[-1].bias, -1.0)
    with torch.no_grad():
        square = letterbox(torch.tensor(photo), side)[0]
        network.train()(torch.cat([square, square.flip(2), square.mT]))
    return network


if __name__ == "__main__":
    main()
