"""torchvision's detectors around a tiny backbone."""

from collections import OrderedDict

import torch
from torch import nn
from torchvision.models import detection
from torchvision.models.detection import faster_rcnn, keypoint_rcnn, mask_rcnn
from torchvision.models.detection.anchor_utils import AnchorGenerator, DefaultBoxGenerator
from torchvision.ops import MultiScaleRoIAlign

SIZES = {"min_size": 64, "max_size": 96}


class Pyramid(nn.Module):
    def __init__(self, channels=8):
        super().__init__()
        self.out_channels = channels
        self.fine, self.coarse = (
            nn.Conv2d(3, channels, 8, 8),
            nn.Conv2d(channels, channels, 3, 2, 1),
        )

    def forward(self, x):
        fine = self.fine(x).relu()
        return OrderedDict(fine=fine, coarse=self.coarse(fine))


def _pooler(size, ratio=2):
    return MultiScaleRoIAlign(["fine", "coarse"], size, ratio, canonical_scale=24)


def _two_stage(kind, **parts):
    return kind(
        Pyramid(),
        rpn_anchor_generator=AnchorGenerator(((12,), (40,)), ((0.5, 2.0),) * 2),
        rpn_pre_nms_top_n_test=60,
        rpn_post_nms_top_n_test=30,
        box_roi_pool=_pooler(3),
        box_head=faster_rcnn.TwoMLPHead(8 * 9, 16),
        box_predictor=faster_rcnn.FastRCNNPredictor(16, 3),
        box_detections_per_img=12,
        **SIZES | parts,
    )


def faster(**options):
    return _two_stage(detection.FasterRCNN, **options)


def mask(**options):
    return _two_stage(
        detection.MaskRCNN,
        mask_roi_pool=_pooler(4, ratio=-1),
        mask_head=mask_rcnn.MaskRCNNHeads(8, (8,), 1),
        mask_predictor=mask_rcnn.MaskRCNNPredictor(8, 8, 3),
        **options,
    )


def keypoint(**options):
    return _two_stage(
        detection.KeypointRCNN,
        keypoint_roi_pool=_pooler(4),
        keypoint_head=keypoint_rcnn.KeypointRCNNHeads(8, (8,)),
        keypoint_predictor=keypoint_rcnn.KeypointRCNNPredictor(8, 5),
        **options,
    )


def retina(**options):
    anchors = AnchorGenerator(((12,), (40,)), ((0.5, 2.0),) * 2)
    return detection.RetinaNet(
        Pyramid(), 3, anchor_generator=anchors, topk_candidates=40, **SIZES | options
    )


def fcos(**options):
    anchors = AnchorGenerator(((8,), (16,)), ((1.0,),) * 2)
    head = detection.fcos.FCOSHead(32, 1, 3, num_convs=1)
    return detection.FCOS(Pyramid(32), 3, anchor_generator=anchors, head=head, **SIZES | options)


def ssd(classes=4, **options):
    backbone = Pyramid()
    backbone.out_channels = [8, 8]
    anchors = DefaultBoxGenerator([[2], [2]])
    return detection.ssd.SSD(backbone, anchors, (64, 64), classes, topk_candidates=20, **options)


def built(make, **options):
    """With weights that spread the scores. The usual ones leave them all nearly equal."""
    torch.manual_seed(0)
    model = make(**options).eval()
    for layer in model.modules():
        if isinstance(layer, nn.Conv2d | nn.Linear):
            nn.init.kaiming_normal_(layer.weight, nonlinearity="linear")
            nn.init.zeros_(layer.bias)
    return model
