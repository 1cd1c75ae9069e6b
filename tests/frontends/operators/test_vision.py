"""torchvision's operators."""

import onnxruntime
import pytest
import torch
from checking import assert_same, check, eager, net
from torch import nn
from torchvision import ops

import castiron
from frontends.operators.together import check_all


def boxes(count, size=40):
    corners = torch.rand(count, 2) * size
    return torch.cat([corners, corners + 0.5 + torch.rand(count, 2) * size / 2], 1)


def rois():
    """Some are outside the image, or hold it whole, or are empty, reversed or on half cells."""
    odd = [[-9, -7, 5, 6], [90, 90, 99, 99], [-300, -200, 400, 500], [8, 8, 8, 8], [20, 9, 3, 2]]
    corners = torch.cat([boxes(9), torch.tensor([*odd, [1, 3, 13, 17], [-1, -3, 9, 5]])])
    return torch.cat([torch.arange(len(corners))[:, None] % 2, corners], 1)


def test_pooling_boxes():
    functions = {
        f"align {ratio} {aligned}": lambda x, rois, options=(ratio, aligned): ops.roi_align(
            x, rois, (3, 2), 0.5, *options
        )
        for ratio, aligned in ((-1, True), (0, False), (2, False), (1, True), (5, True))
    }
    functions |= {
        "few channels": lambda x, rois: ops.roi_align(x[:, :3], [rois[:4, 1:], rois[4:, 1:]], 4),
        "float64": lambda x, rois: ops.roi_align(x[:, :5].double(), rois.double(), 2, 0.3),
        "pool": lambda x, rois: ops.roi_pool(x, rois, (3, 2), 0.5),
        "pool NaN": lambda x, rois: ops.roi_pool(x[:, :9].log(), rois, 5, 0.5),
        "ps align": lambda x, rois: ops.ps_roi_align(x[:, :18], rois, (3, 2), 0.5),
        "ps align 2": lambda x, rois: ops.ps_roi_align(x, rois, 2, 0.5, 2),
        "ps pool": lambda x, rois: ops.ps_roi_pool(x[:, :18], rois, (2, 3), 0.5),
    }
    program = check_all(functions, x := torch.randn(2, 32, 19, 23), given := rois())
    program(x, given * torch.tensor([1, -1e30, torch.nan, torch.inf, 1e9]))  # it ends, in bounds
    with pytest.raises(castiron.RunError, match="image that the batch lacks"):
        program(x, given + 1)


def test_deformable_convolution():
    plain, wide = ops.DeformConv2d(12, 5, 3, padding=1), torch.randn(6, 4, 2, 3)
    options = {"stride": (2, 1), "padding": (0, 2), "dilation": (1, 2)}
    functions = {
        "plain": lambda x, moves: plain(x, moves[:, :18]),
        "modulated": lambda x, moves: plain(x, moves, moves[:, :18].sigmoid()).relu(),
        "groups": lambda x, moves: ops.deform_conv2d(
            x, moves[:, :24, :4], wide, mask=moves[:, 24:, :4], **options
        ),
        "depthwise": lambda x, moves: ops.deform_conv2d(
            x, moves[:, :2].round(), wide.reshape(-1, 1, 1, 1)[:12]
        ),
    }
    plain.requires_grad_(False)
    check_all(functions, torch.randn(2, 12, 9, 11), torch.randn(2, 36, 9, 11) * 3)


def test_dynamic_sizes():
    def forward(self, x, boxes):
        x = self.deform(x, self.offsets(x))
        return ops.roi_align(x, [boxes], 3, 0.5, aligned=True), ops.roi_pool(x, [boxes], 2, 0.5)

    model = net(forward, deform=ops.DeformConv2d(4, 16, 3, 2, 1), offsets=nn.Conv2d(4, 18, 3, 2, 1))
    height, width = (torch.export.Dim(name, min=3, max=40) for name in "hw")
    dims = ({2: height, 3: width}, {0: torch.export.Dim("boxes", min=0, max=9)})
    program = check(model, torch.randn(1, 4, 20, 30), boxes(4, 20), dynamic_shapes=dims)
    for inputs in ((torch.rand(1, 4, 3, 39), boxes(9, 9)), (torch.rand(1, 4, 8, 8), boxes(0))):
        assert_same(program(*inputs), eager(model, *inputs))


def test_box_utilities():
    many, ranks = boxes(1100), torch.randperm(1100).float()
    functions = {
        name: getattr(ops, name)
        for name in "box_iou generalized_box_iou distance_box_iou complete_box_iou".split()
    }
    functions |= {
        "area": lambda a, _: ops.box_area(a),
        "convert": lambda a, _: ops.box_convert(
            ops.box_convert(a, "xyxy", "cxcywh"), "cxcywh", "xywh"
        ),
        "clip": lambda a, _: ops.clip_boxes_to_image(a, (30, 20)),
        "small": lambda a, _: ops.remove_small_boxes(a, 6),
        "batched_nms": lambda a, _: ops.batched_nms(a, a[:, 0], a[:, 1].long() % 3, 0.1),
        "far groups": lambda a, _: ops.batched_nms(a, a[:, 0], a[:, 1].long() % 2 * 500_000, 0.3),
        "many": lambda _, b: ops.batched_nms(many + b[0, 0], ranks, ranks.long() % 5 * 64, 0.3),
    }
    check_all(functions, boxes(30), boxes(7))


def test_export_to_onnx(tmp_path):
    def forward(self, x, rois):
        x = self.deform(x, self.offsets(x) * 3, x[:, :1].sigmoid().expand(-1, 9, -1, -1))
        return (
            ops.roi_align(x, rois, 3, 0.5),
            ops.roi_align(x, rois, 2, 0.5, 2, True),
            ops.roi_pool(x, rois, 2, 0.5),
            x,
        )

    model = net(forward, deform=ops.DeformConv2d(4, 6, 3, 1, 1), offsets=nn.Conv2d(4, 18, 1))
    castiron.export(model, (torch.randn(2, 4, 19, 23), rois()), to="onnx", path=tmp_path / "m.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "m.onnx")
    inputs = {"x": torch.rand(2, 4, 19, 23), "rois": rois()}
    got = session.run(None, {name: x.numpy() for name, x in inputs.items()})
    assert_same(tuple(map(torch.from_numpy, got)), eager(model, *inputs.values()))


@pytest.mark.parametrize("pool", [ops.ps_roi_align, ops.ps_roi_pool])
def test_onnx_lacks_the_position_sensitive_kinds(pool, tmp_path):
    model, inputs = net(lambda _, x, rois: pool(x, rois, 2)), (torch.randn(2, 8, 9, 9), rois())
    with pytest.raises(castiron.CompileError, match=pool.__name__):
        castiron.export(model, inputs, to="onnx", path=tmp_path / "model.onnx")
