"""Ultralytics' own blocks and heads on a short backbone, with data and comparisons for them."""

import json
import tempfile
from pathlib import Path

import cv2
import numpy as np
import torch

from benchmarks.yolo import photograph, seeded_yolo

SIZE = 96
NAMES = {0: "person", 1: "café", 2: "kite"}

_KINDS = {
    "detect": ("C2f", "Detect", ["nc"]),
    "segment": ("C2f", "Segment", ["nc", 4, 8]),
    "pose": ("C3k2", "Pose", ["nc", "kpt_shape"]),
    "obb": ("RepC3", "OBB", ["nc", 1]),
    "classify": ("C3k2", "Classify", ["nc"]),
    "detect26": ("C3k2", "Detect", ["nc"]),
    "segment26": ("C3k2", "Segment26", ["nc", 4, 8]),
    "pose26": ("C3k2", "Pose26", ["nc", "kpt_shape"]),
    "obb26": ("C3k2", "OBB26", ["nc", 1]),
    "semantic": ("C2f", "SemanticSegment", ["nc"]),
    "depth": ("C2f", "Depth", [16]),
    "detr": ("C2f", "RTDETRDecoder", ["nc", 16, 20, 2, 2, 1, 32]),
}


def yolo(kind, **settings):
    block, head, arguments = _KINDS[kind]
    backbone = [["Conv", [8, 5, 4]], ["Conv", [16, 3, 2]], [block, [16]], ["Conv", [16, 3, 2]]]
    config = {
        "nc": len(NAMES),
        "kpt_shape": [2, 3],
        "scales": {"n": [1, 1, 1024]},
        "backbone": [[-1, 1, *layer] for layer in backbone],
        "head": [[-1 if kind == "classify" else [2, 3], 1, head, arguments]],
        **({"end2end": True, "reg_max": 1} if kind.endswith("26") else {"reg_max": 4}),
        **settings,
    }
    task = "detect" if kind == "detr" else None  # Ultralytics tells the others by their heads
    candidates = 60 if kind == "segment26" else 25  # with fewer, it finds too little to compare
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "short.yaml").write_text(json.dumps(config))
        model = seeded_yolo(Path(folder, "short.yaml"), SIZE, candidates, task)
    model.model.names, model.overrides["imgsz"] = dict(NAMES), SIZE
    return model


def photographs():
    return [photograph(*size, seed) for seed, size in enumerate([(120, 200), (150, 90), (96, 96)])]


def assert_same(got, wanted):
    """Each is the results of a `predict` or `track`."""
    assert any(len(each) for each in wanted)
    for ours, theirs in zip(got, wanted, strict=True):
        assert ours.names == theirs.names
        for field in ("boxes", "obb", "keypoints", "probs", "depth", "masks", "semantic_mask"):
            a, b = getattr(ours, field), getattr(theirs, field)
            if b is None:
                assert a is None
            elif "mask" in field:  # rounding can move a pixel across the threshold
                assert a.shape == b.shape
                assert (a.data != b.data).sum() <= 1e-4 * b.data.numel()
            else:
                torch.testing.assert_close(a.data, b.data, rtol=1e-4, atol=1e-3)


def data_set(model, **options):
    """Photographs in the current folder, labelled with half of what the model finds in them."""
    images = [photograph(100 + 10 * seed, 160, seed) for seed in range(5)]
    if model.task == "classify":
        for split in ("train", "val"):
            for number, image in enumerate(images):
                _write(Path("data", split, NAMES[number % 3], f"{number}.png"), image)
        return str(Path("data").absolute())
    for number, image in enumerate(images):
        _write(Path("data/images", f"{number}.png"), image)
        [result] = model.predict(image, **options)
        result[::2].save_txt(f"data/labels/{number}.txt")
    config = {"train": "images", "val": "images", "names": [*NAMES.values()], "kpt_shape": [2, 3]}
    for file in Path("data/labels").iterdir():  # a label must lie in its image
        rows = [np.array(line.split(), float) for line in file.read_text().splitlines()]
        lines = (" ".join(map(str, [int(row[0]), *row[1:].clip(0, 1)])) for row in rows)
        file.write_text("\n".join(lines))
    Path("data/data.yaml").write_text(json.dumps(config))
    return str(Path("data/data.yaml").absolute())


def metrics(model, data, **options):
    found = model.val(data=data, plots=False, project=Path("runs").absolute(), **options)
    return found.results_dict


def _write(path, image):
    path.parent.mkdir(parents=True, exist_ok=True)
    cv2.imwrite(str(path), image)
