"""Choices of layout that only change speed, and so could be lost without a wrong answer."""

import pytest
import torch
import torch.nn.functional as F
from checking import check, layers
from stages import planned
from torch import nn


@pytest.mark.parametrize(("size", "mode"), [((9, 11), "bilinear"), ((4, 5, 9), "trilinear")])
def test_a_planar_upsampling_stretches_rows_first(size, mode):
    program = check(
        lambda x: F.interpolate(x, scale_factor=3.3, mode=mode), torch.randn(2, 3, *size)
    )
    assert [layer.operators for layer in layers(program)] == [("stretch_rows",), ("resize",)]


def test_a_concat_inside_a_longer_one_is_not_copied():
    convs = [nn.Conv2d(8 * (i + 1), 8, 3, padding=1).eval() for i in range(4)]
    first = nn.Conv2d(3, 8, 1).eval()

    def dense(x):
        features = [first(x)]
        for conv in convs:
            features.append(conv(torch.cat(features, 1).relu()))
        return features[-1].mean((2, 3))

    program = check(dense, torch.randn(1, 3, 6, 7))
    assert not [layer for layer in layers(program) if "copy" in layer.operators]


@pytest.mark.parametrize(("width", "pitch"), [(256, 272), (240, 240)])
def test_rows_that_would_share_cache_sets_are_padded(width, pitch):
    model = nn.Sequential(nn.Linear(4, width), nn.Linear(width, 3)).eval()
    check(model, x := torch.randn(10, 4))
    assert planned(model, x).arena_bytes == 10 * pitch * 4


@pytest.mark.parametrize("norm", [nn.RMSNorm, nn.LayerNorm])
def test_a_norm_over_rows_is_two_steps_with_its_activation(norm):
    layer = norm(50)
    nn.init.normal_(layer.weight)
    assert (
        len(layers(check(nn.Sequential(layer, nn.SiLU()).eval(), torch.randn(2, 7, 50) + 3))) == 2
    )


def test_a_planar_volume_of_few_channels_is_interleaved_for_winograd():
    model = nn.Sequential(nn.Conv3d(4, 16, 3, padding=1), nn.Conv3d(16, 16, 1)).eval()
    check(model, x := torch.randn(2, 4, 5, 24, 24))
    copy, stem, *_ = (step.layer for step in planned(model, x).steps)
    assert copy.operators == ("copy",)
    assert stem.kernel.startswith("winograd")


@pytest.mark.parametrize(("outputs", "kernel"), [(3, "gemm"), (40, "transposed gemm")])
def test_a_planar_head_rearranges_the_smaller_of_its_input_and_result(outputs, kernel):
    model = nn.Sequential(nn.Conv2d(3, 24, 3), nn.Conv2d(24, outputs, 1)).eval()
    steps = layers(check(model, torch.randn(2, 3, 9, 11)))
    assert [step for step in steps if step.flops][-1].kernel.startswith(kernel)


def test_writes_to_every_third_channel_run_along_the_pixels():
    conv = nn.Conv1d(3, 18, 3).eval()

    def keypoints(x):
        y = torch.cat([conv(x), conv(-x)], 2)
        y[:, 2::3] = y[:, 2::3].sigmoid()
        y[:, 0::3] = y[:, 0::3] * 2
        return y

    steps = layers(check(keypoints, torch.randn(1, 3, 50)))
    writes = [step.kernel for step in steps if "slice_scatter" in step.operators]
    assert set(writes) == {"vector loops"}
