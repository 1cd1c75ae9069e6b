"""Ultralytics' own blocks and heads, on a backbone of four layers."""

import os
from unittest import mock

from benchmarks.seeding import picture, seed_weights

STRIDES = (16, 32)

_KINDS = {
    "detect": ("C2f", ["Detect", ["nc"]]),  # as in YOLOv8
    "pose": ("C3k2", ["Pose", ["nc", "kpt_shape"]]),  # as in YOLO11
}


def short_yolo(kind):
    with mock.patch.dict(os.environ, YOLO_OFFLINE="1", YOLO_AUTOINSTALL="0", YOLO_VERBOSE="0"):
        from ultralytics.nn.tasks import DetectionModel

    block, head = _KINDS[kind]
    backbone = [["Conv", [8, 5, 4]], ["Conv", [16, 5, 4]], [block, [16]], ["Conv", [16, 3, 2]]]
    config = {
        "nc": 3,
        "kpt_shape": [2, 3],
        "scale": "n",
        "backbone": [[-1, 1, *layer] for layer in backbone],
        "head": [[[2, 3], 1, *head]],
    }
    return seed_weights(DetectionModel(config, verbose=False), [picture((4, 3, 64, 96), seed=2)])
