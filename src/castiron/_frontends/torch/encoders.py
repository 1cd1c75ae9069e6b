"""Makes an exported `nn.TransformerEncoder` treat padding as it does in eager inference.

There it drops the padded positions and gives zeros for them. Traced, it computes them like others.
"""

from typing import Any

import torch
from torch import Tensor, nn

from castiron._frontends.torch.stand_ins import stands_in_for


@stands_in_for("torch.nn.modules.transformer:TransformerEncoder.forward")
def _forward(
    self: Any,
    src: Tensor,
    mask: Tensor | None = None,
    src_key_padding_mask: Tensor | None = None,
    is_causal: bool | None = None,
) -> Any:
    if src_key_padding_mask is None or mask is not None or not _drops_padding(self, src):
        return NotImplemented
    given = src_key_padding_mask
    is_token = given.logical_not()
    padding = torch.arange(src.shape[1], device=src.device) >= is_token.sum(1, keepdim=True)
    if getattr(self, "mask_check", True):  # it drops nothing unless all padding is at the end
        is_at_end = (padding != is_token).all()
        padding = padding & is_at_end
        if given.is_floating_point():
            given = given.masked_fill(padding, -torch.inf)
    else:
        given = padding
    # Whatever the padding holds, even NaN, never reaches the layers.
    src, norm = src.masked_fill(padding[..., None], 0), self.norm
    self.norm, self.use_nested_tensor = None, False
    try:
        output = nn.TransformerEncoder.forward(self, src, None, given, is_causal)
    finally:
        self.norm, self.use_nested_tensor = norm, True
    output = output.masked_fill(padding[..., None], 0)
    return output if norm is None else norm(output)


def _drops_padding(encoder: Any, src: Tensor) -> bool:
    return (
        torch.backends.mha.get_fastpath_enabled()
        and getattr(encoder, "use_nested_tensor", False)
        and not encoder.layers[0].training
        and src.dim() == 3
    )
