"""Stands in for torch's functions where the tracer needs an argument in a plainer form."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from castiron._frontends.torch.stand_ins import stands_in_for


@stands_in_for("torch.nn.functional:scaled_dot_product_attention")
def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: Any = False,
    **options: Any,
) -> Any:
    """`length > 1 and ...` gives a symbolic flag, which PyTorch's argument parser rejects."""
    if isinstance(is_causal, bool):
        return NotImplemented
    return F.scaled_dot_product_attention(
        query, key, value, attn_mask, dropout_p, bool(is_causal), **options
    )


@stands_in_for("torch:unique_consecutive")
def _unique_consecutive(
    input: Tensor, return_inverse: bool = False, return_counts: bool = False, dim: int | None = None
) -> Any:
    """The tracer gets the result's shape wrong for `dim=-1`."""
    if dim != -1 or not input.ndim:
        return NotImplemented
    # By position, PyTorch takes each flag for the other.
    flags = {"return_inverse": return_inverse, "return_counts": return_counts}
    return torch.unique_consecutive(input, dim=input.ndim - 1, **flags)
