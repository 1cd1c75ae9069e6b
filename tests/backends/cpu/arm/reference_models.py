"""The reference models on Arm. They take minutes, so only `scripts/test-arm` names this file."""

from dataclasses import replace
from functools import partial

import effdet
import pytest
import timm
from checking import assert_same
from stages import bundled, captured, run_poisoned
from torch.utils import _pytree as pytree

from backends.cpu.arm.emulation import AARCH64, emulate
from backends.cpu.arm.inner_loops import spilling, watch_product_loops
from benchmarks.models import MODELS
from castiron._frontends.torch.float64 import run_in_float64

# Every layer is there, but qemu is too slow for most of the full inputs.
SMALLER = {
    "yolov8n": {"shape": (3, 320, 320)},
    "yolo11n-pose": {"shape": (3, 320, 320)},
    "efficientdet-d0": {
        "shape": (3, 256, 256),
        "construct": partial(
            effdet.create_model,
            "tf_efficientdet_d0",
            pretrained_backbone=False,
            image_size=(256, 256),
        ),
    },
    "segresnet": {"shape": (4, 32, 32, 32)},
    "resnet50": {"shape": (3, 112, 112)},
    "vit-s": {
        "shape": (3, 96, 96),
        "construct": partial(timm.create_model, "vit_small_patch16_224", img_size=96),
    },
    "distilbert": {"shape": (32,)},
}


@pytest.mark.parametrize("name", MODELS)
def test_reference_model(name, monkeypatch):
    emulate(monkeypatch)
    loops = watch_product_loops(monkeypatch)
    reference = replace(MODELS[name], **SMALLER.get(name, {}))
    model, unseen = reference.build(), reference.inputs(1)
    got = run_poisoned(bundled(captured(model, *reference.inputs(0)), AARCH64), unseen)
    # PyTorch's own float32 kernels can differ from each other by more than the tolerance.
    precise, _ = run_in_float64(model, (unseen, {}))
    assert_same(pytree.tree_leaves(got), [x.float() for x in pytree.tree_leaves(precise)])
    assert loops
    assert spilling(loops) == []
