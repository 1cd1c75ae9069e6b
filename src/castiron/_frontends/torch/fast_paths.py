"""Takes apart the fused operators that `nn.TransformerEncoderLayer` and `nn.MultiheadAttention`
call in inference. torch.export never meets them in a module, but Dynamo's graphs have them."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

aten = torch.ops.aten

_KEY_PADDING = 1  # the `mask_type` of a mask [batch, keys]; the others broadcast as they are


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    width: int,
    heads: int,
    weight: Tensor,
    bias: Tensor,
    output_weight: Tensor,
    output_bias: Tensor,
    mask: Tensor | None = None,
    need_weights: bool = True,
    average_attn_weights: bool = True,
    mask_type: int | None = None,
) -> tuple[Tensor, Tensor]:
    q, k, v = (
        F.linear(*operands).unflatten(-1, (heads, -1)).transpose(1, 2)
        for operands in zip((query, key, value), weight.chunk(3), bias.chunk(3), strict=True)
    )
    scores = q @ k.transpose(2, 3) * (width // heads) ** -0.5
    if mask is not None:  # any value but zero hides a key, even in a mask of floats
        is_hidden = mask[:, None, None] if mask_type == _KEY_PADDING else mask
        scores = scores + torch.where(is_hidden.bool(), -math.inf, 0.0).to(scores.dtype)
    weights = scores.softmax(-1)
    y = F.linear((weights @ v).transpose(1, 2).flatten(2), output_weight, output_bias)
    if not need_weights:
        return y, query.new_empty(0)
    return y, weights.mean(1) if average_attn_weights else weights


def _encoder_layer(x: Tensor, width: int, heads: int, *rest: Any) -> Tensor:
    projections, (uses_gelu, norm_first, epsilon) = rest[:4], rest[4:7]
    norms, widening, narrowing = (rest[7:9], rest[9:11]), rest[11:13], rest[13:15]
    mask, mask_type = (*rest[15:], None, None)[:2]

    def attend(x: Tensor) -> Tensor:
        arguments: Any = (x, x, x, width, heads, *projections, mask, False, False, mask_type)
        return _attention(*arguments)[0]

    def feed_forward(x: Tensor) -> Tensor:
        hidden = F.linear(x, *widening)
        return F.linear(F.gelu(hidden) if uses_gelu else F.relu(hidden), *narrowing)

    for block, (gain, shift) in zip((attend, feed_forward), norms, strict=True):
        if norm_first:
            x = x + block(F.layer_norm(x, (width,), gain, shift, epsilon))
        else:
            x = F.layer_norm(x + block(x), (width,), gain, shift, epsilon)
    return x


FAST_PATH_DECOMPOSITIONS = {
    aten._native_multi_head_attention.default: _attention,
    aten._transformer_encoder_layer_fwd.default: _encoder_layer,
}
