"""torchvision's whole detectors, as written."""

import pytest
import torch
from checking import Function, assert_same, check, eager
from torch.export import Dim
from torchvision.models.detection.roi_heads import heatmaps_to_keypoints, paste_masks_in_image
from torchvision.ops import MultiScaleRoIAlign

import castiron
from castiron._frontends.torch.stand_ins import standing_in
from castiron._lower.lowering import sampling
from castiron._runtime.program import poison
from frontends import detectors


def agrees(program, model, images):
    """Returns how many detections there are in each image."""
    poison(program)
    assert_same(got := program(images), eager(model, images))
    return [len(found["boxes"]) for found in got]


def blank(height, width):
    """All zeros once it is normalised."""
    return torch.tensor([0.485, 0.456, 0.406])[:, None, None].repeat(1, height, width)


def test_boxes_masks_and_keypoints_at_any_size_and_in_any_number():
    model = detectors.built(detectors.mask, rpn_score_thresh=0.55)
    for name, part in detectors.built(detectors.keypoint).roi_heads.named_children():
        if name.startswith("keypoint"):
            setattr(model.roi_heads, name, part)
    example, dims = (
        [torch.rand(3, 50, 70)],
        {1: Dim("h", min=8, max=99), 2: Dim("w", min=8, max=99)},
    )
    program = castiron.compile(model, (example,), dynamic_shapes=([dims],))
    assert model.roi_heads.box_roi_pool.scales is None
    assert agrees(program, model, example) == [12]
    for size in ((99, 31), (64, 64), (9, 90)):
        assert agrees(program, model, [torch.rand(3, *size)]) != [0]
    assert agrees(program, model, [blank(40, 40)]) == [0]


@pytest.mark.slow
@pytest.mark.parametrize(
    "make, options",
    [
        (detectors.ssd, {"score_thresh": 0.4}),
        (detectors.retina, {"score_thresh": 0.55}),
        (detectors.fcos, {"score_thresh": 0.55}),
        (detectors.faster, {"box_score_thresh": 0.4}),
        (detectors.mask, {"box_score_thresh": 0.4}),
    ],
)
def test_a_list_of_images(make, options):
    model = detectors.built(make, **options)
    program = castiron.compile(model, ([torch.rand(3, 50, 70), torch.rand(3, 80, 60)],))
    none, some = agrees(program, model, [blank(50, 70), torch.rand(3, 80, 60)])
    assert none == 0 < some


def boxes():
    """Some are less than a pixel across, or reach past the image."""
    corners = torch.rand(6, 2) * 30
    odd = torch.tensor([[0, 0, 50, 40], [7.2, 7.2, 7.3, 7.3], [-9, -5, 70, 150], [49, 39, 50, 40]])
    return torch.cat([torch.cat([corners, corners + torch.rand(6, 2) * 20], 1), odd])


def test_stand_ins_give_what_their_originals_do():
    pool = MultiScaleRoIAlign(["a", "b", "c"], 3, 2, canonical_scale=20, canonical_level=2)
    levels = {name: torch.randn(2, 4, 32 >> n, 32 >> n) for n, name in enumerate("abc")}
    maps, given = torch.randn(10, 1, 7, 7), boxes()

    def results():
        no_level = torch.tensor([[9.0, 3, 2, 8]])
        pooled = pool(levels, [given, torch.cat([no_level, given[:2]])], [(64, 64)] * 2)
        return (
            pooled,
            paste_masks_in_image(maps, given, (40, 50)),
            heatmaps_to_keypoints(maps, given),
        )

    ssd, images = detectors.built(detectors.ssd, score_thresh=0.3), [torch.rand(3, 50, 70)] * 2
    with standing_in():
        got = results(), eager(ssd, images)
    assert_same(got, (results(), eager(ssd, images)))


def test_keypoints_are_the_first_of_equal_peaks_or_a_nan():
    maps = torch.randn(10, 11, 6, 5)
    maps[:, 0], maps[:, 1], maps[:, 2, 3, 3] = 0, -maps[:, 1].abs() - 9, torch.nan
    check(heatmaps_to_keypoints, maps, boxes())


def test_verification_tells_a_tie_of_peaks_from_a_fault(monkeypatch):
    model = Function(lambda maps, boxes: heatmaps_to_keypoints(maps, boxes)[0])
    maps, given = torch.randn(10, 3, 6, 6), boxes()
    maps[:, 0] = 0.7  # resizing leaves it flat, but for rounding
    program = castiron.compile(model, (maps, given))
    assert not torch.equal(program(maps, given), model(maps, given))
    monkeypatch.setattr(sampling, "_CUBIC", -0.5)
    with pytest.raises(castiron.VerifyError):
        castiron.compile(model, (maps, given))
