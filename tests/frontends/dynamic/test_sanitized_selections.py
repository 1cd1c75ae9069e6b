"""The kernels that sort and select, under sanitizers."""

import torch
from checking import assert_same
from sanitized import run_sanitized
from stages import TARGETS, planned
from torchvision.ops import batched_nms


def function(boxes, scores, classes):
    masks = (scores > 2, scores > 0.5, scores > -1)
    kept = [batched_nms(boxes[mask], scores[mask], classes[mask], 0.3) for mask in masks]
    kept.append(batched_nms(boxes, scores, torch.arange(len(scores)), 0.3))  # all of them
    return (
        torch.stack([(places * torch.arange(1, places.shape[0] + 1)).sum() for places in kept]),
        boxes.argsort(dim=0),
        boxes.topk(3).indices,
        scores.topk(1).indices,
    )


def test_none_some_and_all_stay_in_bounds(tmp_path):
    corners = 20 * torch.rand(37, 2)
    boxes = torch.cat([corners, corners + 5 + 20 * torch.rand(37, 2)], 1)
    args = (boxes, torch.rand(37), torch.randint(2, (37,)))
    plan = planned(function, *args)
    assert {"sort", "nms", "nonzero"} <= {getattr(x.work, "name", "") for x in plan.steps}
    assert_same(tuple(run_sanitized(plan, TARGETS[1].lanes, args, tmp_path)), function(*args))
