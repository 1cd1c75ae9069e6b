"""Fused attention, whether the model calls scaled_dot_product_attention or spells it out."""

import math

import pytest
import torch
import torch.nn.functional as F
from checking import check, layers
from torch import nn

attend = F.scaled_dot_product_attention


def kernels(program):
    return [layer.kernel.removeprefix("decode ").split()[0] for layer in layers(program)]


def operands(queries, keys, channels=12, outputs=None, batch=(2, 3), kv_batch=None):
    kv_batch = kv_batch or batch
    return (
        torch.randn(*batch, queries, channels),
        torch.randn(*kv_batch, keys, channels),
        torch.randn(*kv_batch, keys, outputs or channels),
    )


def test_every_remainder_of_queries_keys_and_channels():
    sizes = [
        (1, 1, 1, 1),
        (1, 9, 8, 8),
        (7, 5, 3, 19),
        (17, 33, 16, 5),
        (25, 26, 9, 64),
        (50, 3, 64, 7),
    ]
    flat = [x for size in sizes for x in operands(*size)]

    def model(*xs):
        return [
            attend(*xs[i : i + 3], is_causal=causal)
            for i in range(0, len(xs), 3)
            for causal in (False, True)
        ]

    assert kernels(check(model, *flat)).count("attention") == 2 * len(sizes)


def test_masks_of_every_shape_and_layout():
    def model(q, k, v, *masks):
        turned = masks[0].transpose(-1, -2).contiguous().transpose(-1, -2)
        return [attend(q, k, v, attn_mask=mask, scale=0.3) for mask in (*masks, turned)]

    shapes = [(2, 3, 27, 19), (27, 19), (2, 1, 1, 19), (3, 27, 1)]
    visible = torch.rand(27, 19) > 0.5
    visible[4] = False
    check(model, *operands(27, 19), *map(torch.randn, shapes), visible)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_grouped_queries_read_their_own_keys(dtype):
    def model(q, k, v, mask):
        return attend(q, k, v, attn_mask=mask, enable_gqa=True), attend(
            q, k, v, is_causal=True, enable_gqa=True
        )

    tensors = (*operands(9, 11, batch=(2, 6), kv_batch=(2, 2)), torch.randn(6, 9, 11))
    program = check(model, *(x.to(dtype) for x in tensors))
    assert (kernels(program) == ["attention"] * 2) == (dtype == torch.float32)


def test_nan_and_infinity_reach_only_their_own_query():
    q, k, v = operands(10, 10)
    q[0, 0, 3, 0], q[1, 1, 5, 2] = math.nan, math.inf
    check(lambda q, k, v: (q @ k.mT).softmax(-1) @ v, q, k, v)


SPELLINGS = {
    "scaled scores": lambda q, k, v, m: (q @ k.mT / 3.5 + m).softmax(-1) @ v,
    "scaled queries": lambda q, k, v, m: (m + (q * 0.3) @ k.mT + m * 2).softmax(-1) @ v,
    "einsum": lambda q, k, v, m: torch.einsum(
        "bhij,bhjd->bhid", (torch.einsum("bhid,bhjd->bhij", q, k) + m).softmax(-1), v
    ),
    "windows": lambda q, k, v, m: (
        ((q @ k.mT).view(1, 2, 3, 13, 21) + torch.stack([m, m * 2])[:, None])
        .view(2, 3, 13, 21)
        .softmax(-1)
        @ v
    ),
    "values first": lambda q, k, v, m: v.mT @ ((q @ k.mT) * 0.2).softmax(-1).mT,
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_spelled_out_attention_is_fused(name):
    mask = torch.randn(13, 21)
    mask[2] = -math.inf  # a plain softmax gives NaN here, and so must the kernel
    found = kernels(check(SPELLINGS[name], *operands(13, 21), mask))
    assert "attention" in found
    assert "gemm" not in found


NEAR_MISSES = {
    "other axis": lambda q, k, v: (q @ k.mT).softmax(-2) @ v,
    "weights returned": lambda q, k, v: (weights := (q @ k.mT).softmax(-1), weights @ v),
    "scaled after the mask": lambda q, k, v: ((q @ k.mT + q[..., :1]) * 0.5).softmax(-1) @ v,
}


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_what_only_looks_like_attention_is_left(name):
    assert "attention" not in kernels(check(NEAR_MISSES[name], *operands(13, 21)))


def test_projections_merge_and_heads_are_never_copied():
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.q, self.k, self.v, self.out = (nn.Linear(24, 24) for _ in range(4))

        def forward(self, x):
            heads = (f(x).unflatten(-1, (3, 8)).transpose(1, 2) for f in (self.q, self.k, self.v))
            return x + self.out(attend(*heads).transpose(1, 2).flatten(2))

    assert kernels(check(Block().eval(), torch.randn(2, 11, 24))) == [
        "gemm",
        "attention",
        "gemm",
    ]


def test_long_heads_are_copied_for_their_blocks_to_share(monkeypatch, tmp_path):
    def model(q, k, v):
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        return attend(q, k, v), attend(q, k, v, is_causal=True)

    monkeypatch.setenv("CASTIRON_DUMP", str(tmp_path))
    shapes = [(1, 650, 2, 70), (1, 1301, 2, 70), (1, 1301, 2, 67)]
    check(model, *map(torch.randn, shapes))
    (plan,) = tmp_path.glob("*-plan-*")
    assert plan.read_text().count("'copies_heads': True") == 2
