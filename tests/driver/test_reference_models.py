"""The reference models as their authors wrote them, on images small enough for a quick test."""

import copy
from dataclasses import replace

import pytest
import torch
from checking import assert_same, eager, layers
from short_yolo import STRIDES, short_yolo
from stages import captured, optimised
from torch import nn
from torch.export import Dim
from torch.utils import _pytree as pytree

import castiron
from benchmarks.models import MODELS, picture, seed_weights
from castiron._frontends.torch.float64 import run_in_float64
from castiron._ir import ops
from castiron._runtime.program import describe, poison

SMALL = {
    "yolov8n": (3, 96, 160),
    "yolo11n-pose": (3, 160, 96),
    "efficientdet-d0": (3, 97, 137),  # odd down to the smallest level
    "segresnet": (4, 16, 24, 8),
    "resnet50": (3, 75, 97),
    "mobilenetv2": (3, 97, 75),
}


def small_efficientdet(size, cells=2):
    """Its upsampling sizes are fixed when it is built. Repeated parts are cut short."""
    import effdet

    config = effdet.get_efficientdet_config("tf_efficientdet_d0")
    config.update(
        {"image_size": size, "fpn_cell_repeats": cells, "box_class_repeats": 1, "num_classes": 3}
    )
    return effdet.EfficientDet(config, pretrained_backbone=False)


def build(name):
    """Return a fresh model, its example arguments, and some that no compile sees."""
    if name not in SMALL:
        return short_yolo(name), *((picture((1, 3, 96, 160), seed),) for seed in (0, 1))
    reference = replace(MODELS[name], shape=SMALL[name])
    if name == "efficientdet-d0":
        reference = replace(reference, construct=lambda: small_efficientdet(SMALL[name][1:]))
    return reference.build(), reference.inputs(0), reference.inputs(1)


def exported(model, args):
    return torch.export.export(copy.deepcopy(model), args)


def through_file(program, model, args, folder):
    """Save and load `program`, and check its answers and its arena."""
    program.save(folder / "model.iron")
    program = castiron.load(folder / "model.iron", threads=2)
    poison(program)
    # Against float64, since on a tiny level eager's own rounding takes most of the tolerance.
    precise, _ = run_in_float64(copy.deepcopy(model), (args, {}))
    assert_same(program(*args), pytree.tree_map_only(torch.Tensor, torch.Tensor.float, precise))
    (routine,) = describe(program).routines
    assert routine.arena_bytes <= 1.2 * routine.live_bytes
    return program


# The other models, and the tests of kernels and of Ultralytics, have the same kinds of layer.
SLOW = ("yolov8n", "yolo11n-pose", "segresnet", "efficientdet-d0", "resnet50")


@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=[pytest.mark.slow] * (x in SLOW)) for x in SMALL]
)
def test_from_a_module_and_from_a_pt2(name, tmp_path, monkeypatch):
    def export_and_save(*args, export=torch.export.export, **options):
        torch.export.save(program := export(*args, **options), tmp_path / "model.pt2")
        return program

    monkeypatch.setattr(torch.export, "export", export_and_save)  # it is too slow to do twice
    model, example, unseen = build(name)
    program = through_file(castiron.compile(model, example), model, unseen, tmp_path)
    assert not any("batch_norm" in layer.operators for layer in layers(program))
    through_file(castiron.compile(tmp_path / "model.pt2", verify=False), model, unseen, tmp_path)


def after_a_forward_pass(model, example):
    model(*example)


def after_a_pass_at_another_size(model, example):
    model(picture((1, 3, 64, 64)))


def fused(model, example):
    model.fuse(verbose=False)


def fused_and_run(model, example):
    eager(model.fuse(verbose=False), *example)


@pytest.mark.parametrize(
    ("name", "prepare"),
    [
        ("detect", after_a_pass_at_another_size),
        ("detect", fused_and_run),
        ("pose", after_a_forward_pass),
        ("pose", fused),
    ],
)
def test_yolo_in_every_state(name, prepare, tmp_path):
    model, example, unseen = build(name)
    prepare(model, example)
    anchors = model.model[-1].anchors
    program = castiron.compile(model, example)
    assert model.model[-1].anchors is anchors
    through_file(program, model, unseen, tmp_path)


def test_yolo_anchors_are_constants():
    model, example, _ = build("pose")
    graph = optimised(captured(model, *example))
    assert not graph.state and len(graph.inputs) == 1
    assert all(any(x.data is None for x in node.inputs) for node in graph.nodes)
    count = sum(example[0][0, 0].numel() // stride**2 for stride in STRIDES)
    constants = [value.shape[-2:] for value in graph.users if value.data is not None]
    assert (2, count) in constants


@pytest.mark.parametrize("has_run", [False, True])
def test_yolo_after_executorchs_constant_propagation(has_run, tmp_path):
    from executorch.exir.passes.constant_prop_pass import constant_prop_pass

    model, example, unseen = build("pose")
    if has_run:
        eager(model, *example)
    # The pass itself fails on the numbers that a fresh head takes out of its strides.
    program = constant_prop_pass(exported(model, example), {torch.ops.aten.item.default})
    assert any("_prop_tensor_constant" in name for name in program.constants)
    through_file(castiron.compile(program), model, unseen, tmp_path)


@pytest.mark.parametrize("has_run", [False, True])
@pytest.mark.slow
def test_dynamic_yolo_whether_or_not_it_has_cached_its_anchors(has_run):
    height, width = (32 * Dim(name, min=2, max=5) for name in "hw")
    options = {"dynamic_shapes": ({2: height, 3: width},), "outputs": ["0"]}
    model, example, _ = build("detect")
    if has_run:
        eager(model, *example)
    program = castiron.compile(model, example, **options)
    for size in [example[0].shape[2:], (64, 160), (128, 96)]:
        image = picture((1, 3, *size))
        assert_same(program(image), eager(model, image)[0])


class ThreeInputs(nn.Module):
    def __init__(self, pyramid):
        super().__init__()
        self.pyramid = pyramid

    def forward(self, fine, middle, coarse):
        return self.pyramid([fine, middle, coarse])


def test_bifpn_alone_at_odd_sizes(tmp_path):
    def features(batch, seed):
        shapes = [(40, 33, 19), (112, 17, 10), (320, 9, 5)]
        return tuple(picture((batch, *shape), seed) for shape in shapes)

    pyramid = small_efficientdet((8 * 33, 8 * 19), cells=1).fpn
    model = seed_weights(ThreeInputs(pyramid), features(4, 2))
    example, unseen = features(1, 0), features(1, 1)
    through_file(castiron.compile(model, example), model, unseen, tmp_path)


def test_trilinear_upsampling_stays_one_operator():
    model, example, _ = build("segresnet")
    graph = optimised(captured(model, *example))
    upsampling = [node.op for node in graph.nodes if "upsample_non_trainable" in node.origin.module]
    assert [(type(op), op.mode) for op in upsampling] == [(ops.Resize, "linear")] * 3
