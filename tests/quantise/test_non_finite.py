"""No scheme turns a NaN or an infinity into an ordinary answer."""

import math

import pytest
import torch
from checking import layers, net
from torch import nn
from torch.export import Dim

import castiron
from quantise.models import Detector, images

ODD = (math.nan, math.inf, -math.inf)


def with_one(x, place, value):
    x = x.clone()
    x.view(-1)[place] = value
    return x


def calibrated(model, shape, **options):
    samples = [(torch.rand(shape) + 0.1,) for _ in range(4)]
    return castiron.compile(model, samples[0], quantize="int8", calibration=samples, **options)


@pytest.mark.parametrize("scheme", ["int8", "16a4w"])
def test_one_check_of_the_input_refuses_the_call(scheme):
    (x,), *_ = samples = images(4)
    program = castiron.compile(Detector(), (x,), quantize=scheme, calibration=samples)
    assert sum("check_finite" in layer.operators for layer in layers(program)) == 1
    before = program(x)
    for value, place in zip(ODD, (0, 401, -1), strict=True):
        with pytest.raises(castiron.RunError, match="a NaN or an infinity reached"):
            program(with_one(x, place, value))
    assert program(torch.full_like(x, 3e38)).isfinite().all()
    assert program(x).equal(before)


def test_one_that_arises_inside_is_refused_at_its_layer():
    def forward(self, x):
        return self.second((self.first(x).abs() + x).log())

    model = net(forward, first=nn.Linear(32, 32), second=nn.Linear(32, 8))
    program = calibrated(model, (4, 32), dynamic_shapes=({0: Dim("rows", min=1, max=9)},))
    assert program(torch.rand(7, 32) + 0.1).isfinite().all()
    with pytest.raises(castiron.RunError, match="second"):
        program(with_one(torch.rand(7, 32), -1, -50))


def test_a_model_may_replace_them_itself():
    def forward(self, x):
        return self.conv(torch.cat([x.nan_to_num(0, 1, 0), x.isnan().float()], 1))

    program = calibrated(net(forward, conv=nn.Conv2d(4, 8, 3)), (1, 2, 9, 9))
    for value in ODD:
        assert program(with_one(torch.rand(1, 2, 9, 9), 40, value)).isfinite().all()


@pytest.mark.parametrize("scheme", ["int8-dynamic", "w8", "w4"])
def test_scales_found_during_the_call_keep_them_in_their_rows(scheme):
    model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 64)).eval()
    x = torch.randn(4, 64)
    program = castiron.compile(model, (x,), quantize=scheme)
    for value in ODD:
        finite = program(with_one(x, 70, value)).isfinite()
        assert not finite[1].any() and finite[[0, 2, 3]].all()
