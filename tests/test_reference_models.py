"""The reference models as their authors wrote them, on images small enough for a quick test."""

import copy
import functools
from dataclasses import replace

import effdet
import pytest
import torch
from checking import assert_same, eager, layers
from executorch.exir.passes.constant_prop_pass import constant_prop_pass
from stages import captured, optimised
from torch import nn

import castiron
from benchmarks.models import MODELS, picture, seed_weights
from castiron._graph import ops
from castiron._program import describe, poison

SMALL = {
    "yolov8n": (3, 96, 160),
    "yolo11n-pose": (3, 160, 96),
    "efficientdet-d0": (3, 97, 137),  # odd down to the smallest level
    "segresnet": (4, 16, 24, 8),
    "resnet50": (3, 75, 97),
    "mobilenetv2": (3, 97, 75),
}


def small_efficientdet(size):
    """Its upsampling sizes are fixed when it is built. Repeated parts are cut short."""
    config = effdet.get_efficientdet_config("tf_efficientdet_d0")
    config.update(
        {"image_size": size, "fpn_cell_repeats": 2, "box_class_repeats": 1, "num_classes": 3}
    )
    return effdet.EfficientDet(config, pretrained_backbone=False)


@functools.cache
def _built(name):
    reference = replace(MODELS[name], shape=SMALL[name])
    if name == "efficientdet-d0":
        reference = replace(reference, construct=lambda: small_efficientdet(SMALL[name][1:]))
    return reference.build()


def build(name):
    """Return a fresh model, its example arguments, and some that no compile sees."""
    reference = replace(MODELS[name], shape=SMALL[name])
    return copy.deepcopy(_built(name)), reference.inputs(0), reference.inputs(1)


def exported(model, args):
    return torch.export.export(copy.deepcopy(model), args)


def through_file(program, model, args, folder):
    """Save and load `program`, and check its answers and its arena."""
    program.save(folder / "model.iron")
    program = castiron.load(folder / "model.iron", threads=2)
    poison(program)
    assert_same(program(*args), eager(copy.deepcopy(model), *args))
    (routine,) = describe(program).routines
    assert routine.arena_bytes <= 1.2 * routine.live_bytes
    return program


@pytest.mark.parametrize("name", SMALL)
def test_from_a_module_and_from_a_pt2(name, tmp_path):
    model, example, unseen = build(name)
    program = through_file(castiron.compile(model, example), model, unseen, tmp_path)
    assert not any("batch_norm" in layer.operators for layer in layers(program))

    torch.export.save(exported(model, example), tmp_path / "model.pt2")
    through_file(castiron.compile(tmp_path / "model.pt2"), model, unseen, tmp_path)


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
        ("yolov8n", after_a_pass_at_another_size),
        ("yolov8n", fused_and_run),
        ("yolo11n-pose", after_a_forward_pass),
        ("yolo11n-pose", fused),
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
    model, example, _ = build("yolo11n-pose")
    graph = optimised(captured(model, *example))
    assert not graph.state and len(graph.inputs) == 1
    assert all(any(x.data is None for x in node.inputs) for node in graph.nodes)
    count = sum(example[0][0, 0].numel() // stride**2 for stride in (8, 16, 32))
    constants = [value.shape[-2:] for value in graph.users if value.data is not None]
    assert (2, count) in constants


@pytest.mark.parametrize("has_run", [False, True])
def test_yolo_after_executorchs_constant_propagation(has_run, tmp_path):
    model, example, unseen = build("yolo11n-pose")
    if has_run:
        eager(model, *example)
    # The pass itself fails on the numbers that a fresh head takes out of its strides.
    program = constant_prop_pass(exported(model, example), {torch.ops.aten.item.default})
    assert any("_prop_tensor_constant" in name for name in program.constants)
    through_file(castiron.compile(program), model, unseen, tmp_path)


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

    model = seed_weights(ThreeInputs(small_efficientdet((8 * 33, 8 * 19)).fpn), features(4, 2))
    example, unseen = features(1, 0), features(1, 1)
    for source in (model, exported(model, example)):
        through_file(castiron.compile(source, example), model, unseen, tmp_path)


def test_trilinear_upsampling_stays_one_operator():
    model, example, _ = build("segresnet")
    graph = optimised(captured(model, *example))
    upsampling = [node.op for node in graph.nodes if "upsample_non_trainable" in node.origin.module]
    assert [(type(op), op.mode) for op in upsampling] == [(ops.Resize, "linear")] * 3
