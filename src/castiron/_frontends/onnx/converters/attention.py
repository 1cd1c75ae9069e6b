"""Attention, as ONNX and as ONNX Runtime's optimiser write it."""

from typing import Any

from castiron._frontends.onnx.context import Context
from castiron._frontends.onnx.converters.matmul import matmul
from castiron._frontends.onnx.converters.registry import along, converts, expecting
from castiron._frontends.onnx.converters.views import pieces_of
from castiron._frontends.torch.converters import attention as aten
from castiron._ir.graph import Value
from castiron._ir.sizes import Size
from castiron._reference.tensors import Unsupported


def _by_head(c: Context, x: Value, heads: int) -> Value:
    """[batch, tokens, channels] as [batch, heads, tokens, channels of a head]."""
    if x.rank == 4:
        return x
    return c.permute(c.reshape(x, (*x.shape[:2], heads, x.shape[2] // heads)), (0, 2, 1, 3))


def _joined(c: Context, y: Value) -> Value:
    batch, heads, tokens, channels = y.shape
    return c.reshape(c.permute(y, (0, 2, 1, 3)), (batch, tokens, heads * channels))


def _attended(
    c: Context, q: Value, k: Value, v: Value, mask: Value | None, is_causal: int, scale: Any
) -> Value:
    expecting(c, q, (*q.shape[:-1], v.shape[-1]))
    return aten.attention(c, q, k, v, mask, 0, bool(is_causal), scale, enable_gqa=True)


@converts("Attention")
def attention(
    c: Context,
    q: Value,
    k: Value,
    v: Value,
    mask: Value | None = None,
    past_keys: Value | None = None,
    past_values: Value | None = None,
    lengths: Value | None = None,
    *,
    is_causal: int,
    scale: float | None = None,
    q_num_heads: int = 0,
    kv_num_heads: int = 0,
    softcap: float,
    left_window_size: int = -1,
    right_window_size: int = -1,
    qk_matmul_output_mode: int,
    softmax_precision: int = 0,
) -> Any:
    """The forms that the kernel has. ONNX's own function says the others."""
    is_special = lengths or softcap or max(left_window_size, right_window_size) >= 0
    if is_special or c.output_count > 3 or (past_keys and is_causal):
        return NotImplemented
    k, v = (_by_head(c, x, kv_num_heads) for x in (k, v))
    if past_keys and past_values:
        k, v = c.concat([past_keys, k], 2), c.concat([past_values, v], 2)
    if mask and mask.shape[-1] != k.shape[2]:
        return NotImplemented
    y = _attended(c, _by_head(c, q, q_num_heads), k, v, mask, is_causal, scale)
    return [_joined(c, y) if q.rank == 3 else y, k, v]


def _additive_mask(
    c: Context, visible: Value | None, bias: Value | None, keys: Value, fill: float
) -> Value | None:
    """`visible` has each row's number of keys, or is 1 for each key, or for each query and key."""
    if visible is None:
        return bias
    batch, count = keys.shape[0], keys.shape[2]
    if visible.shape == (batch,):
        visible = c.apply("lt", c.cast(c.counting(count), visible.dtype), along(c, visible, 0, 2))
    if visible.rank not in (2, 3):
        raise Unsupported(f"a mask of {visible.type} is not supported")
    shape: tuple[Size, ...] = (visible.shape[0], *(1,) * (4 - visible.rank), *visible.shape[1:])
    is_visible = c.reshape(c.apply("ne", visible, 0), shape)
    mask = c.apply("where", is_visible, c.scalar(0, keys.dtype), c.scalar(fill, keys.dtype))
    return c.apply("add", mask, bias) if bias else mask


@converts("com.microsoft.MultiHeadAttention")
def multi_head_attention(
    c: Context,
    q: Value,
    k: Value,
    v: Value,
    bias: Value | None = None,
    visible: Value | None = None,
    scores_bias: Value | None = None,
    *,
    num_heads: int,
    mask_filter_value: float = -10000,
    scale: float = 0,
    unidirectional: int = 0,
) -> Value:
    if unidirectional and q.shape[1] != k.shape[-2]:
        raise Unsupported("if it is unidirectional, it must have as many queries as keys")
    if bias:
        parts = pieces_of(c, bias, 0, [q.shape[2], q.shape[2], bias.shape[0] - 2 * q.shape[2]])
        pairs = zip((q, k, v), parts, strict=True)
        q, k, v = (c.apply("add", x, part) if x.rank == 3 else x for x, part in pairs)
    q, k, v = (_by_head(c, x, num_heads) for x in (q, k, v))
    mask = _additive_mask(c, visible, scores_bias, k, mask_filter_value)
    return _joined(c, _attended(c, q, k, v, mask, unidirectional, scale or None))


@converts("com.microsoft.Attention")
def projected_attention(
    c: Context,
    x: Value,
    weight: Value,
    bias: Value | None = None,
    visible: Value | None = None,
    past: Value | None = None,
    scores_bias: Value | None = None,
    *,
    qkv_hidden_sizes: Any = None,
    do_rotary: int = 0,
    past_present_share_buffer: int = 0,
    **options: Any,
) -> Value:
    if past or do_rotary:
        raise Unsupported("it is not supported with a past, or with rotary embedding")
    y = c.apply("add", matmul(c, x, weight), bias) if bias else matmul(c, x, weight)
    q, k, v = pieces_of(c, y, 2, qkv_hidden_sizes or [weight.shape[1] // 3] * 3)
    return multi_head_attention(c, q, k, v, None, visible, scores_bias, **options)
