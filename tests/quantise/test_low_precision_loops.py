"""Low-precision types in vector loops, and decode attention."""

import pytest
import torch
import torch.nn.functional as F
from checking import eager
from sanitized import run_sanitized
from stages import (
    TARGETS,
    assert_each_same,
    bundled,
    captured,
    name_of,
    optimised,
    plan_of,
    run_at_every_thread_count,
    runnable,
)
from torch import nn

quantize = torch.ops.quantized_decomposed.quantize_per_tensor
dequantize = torch.ops.quantized_decomposed.dequantize_per_tensor


class Conversions(nn.Module):
    def forward(self, x, halves, image):
        return (
            x.half(),
            x.bfloat16().float(),
            halves.float(),
            quantize(x.nan_to_num(), 0.5, 3, 0, 255, torch.uint8),
            quantize(x.nan_to_num(), 0.25, -7, -127, 127, torch.int8),
            quantize(x.nan_to_num(), 0.5, 1, -32768, 32767, torch.int16),
            dequantize(image, 0.1, 9, 0, 255, torch.uint8),
            image.permute(0, 2, 3, 1).float(),
            F.max_pool2d(image, 3, 2, 1),
        )


@pytest.mark.parametrize("target", TARGETS, ids=name_of)
def test_conversions_give_pytorchs_bits(target):
    halves = torch.arange(-32768, 32768).to(torch.int16).view(torch.float16)
    ties = torch.arange(-300, 300) / 4
    edges = torch.tensor([65519.0, 65520, 1e30, -1e30, 2**-25, 1.0001 * 2**-25, 1 + 2**-11])
    x = torch.cat([halves[::7].float() * 1.0003, ties, edges])
    image = torch.randint(256, (1, 19, 7, 21), dtype=torch.uint8)
    model, args = Conversions().eval(), (x, halves, image)
    bundle = bundled(captured(model, *args), runnable(target), strict_math=True)
    for got, want in zip(run_at_every_thread_count(bundle, args), model(*args), strict=True):
        torch.testing.assert_close(got, want, rtol=0, atol=0, equal_nan=True)
    assert all("vector" in x.kernel for x in bundle.builds[0].routines[0].layers[1:4])


class Decoding(nn.Module):
    def forward(self, q, k, v, mask):
        def attend(q, k, v, **options):
            return F.scaled_dot_product_attention(q, k, v, enable_gqa=True, **options)

        halves = k.half().float(), v.half().float()
        return (
            attend(q, k, v),
            attend(q[:, :6], *halves, attn_mask=mask).relu(),
            attend(q[:, :2], k[:, :, :5], v[:, :, :5, :16]),
        )


def decoding():
    mask = torch.rand(2, 6, 1, 261) < 0.5
    mask[0, 0], mask[0, 1, :, :200] = False, False  # one row is masked, and one for a whole chunk
    args = (
        torch.randn(2, 14, 1, 32) * 3,
        torch.randn(2, 2, 261, 32),
        torch.randn(2, 2, 261, 48),
        mask,
    )
    return Decoding().eval(), args


@pytest.mark.parametrize("target", TARGETS, ids=name_of)
def test_decode_attention(target):
    model, args = decoding()
    bundle = bundled(captured(model, *args), runnable(target))
    assert_each_same(run_at_every_thread_count(bundle, args), eager(model, *args), "abc")
    kernels = [layer.kernel for layer in bundle.builds[0].routines[0].layers]
    assert kernels.count("decode attention") == 3


def test_decode_attention_stays_in_bounds(tmp_path):
    (model, args), target = decoding(), TARGETS[1]
    plan = plan_of(optimised(captured(model, *args)), target)
    assert_each_same(run_sanitized(plan, target.lanes, args, tmp_path), eager(model, *args), "abc")
