"""Makes an exported `nn.TransformerEncoder` treat padding as it does in eager inference.

There it drops the padded positions and gives zeros for them. Traced, it computes them like others.
"""

import contextlib
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn


@contextlib.contextmanager
def encoders_as_in_eager() -> Iterator[None]:
    traced = nn.TransformerEncoder.forward

    def forward(
        self: Any,
        src: Tensor,
        mask: Tensor | None = None,
        src_key_padding_mask: Tensor | None = None,
        is_causal: bool | None = None,
    ) -> Tensor:
        if src_key_padding_mask is None or mask is not None or not _drops_padding(self, src):
            return traced(self, src, mask, src_key_padding_mask, is_causal)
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
        norm, self.norm = self.norm, None
        try:
            # Whatever the padding holds, even NaN, never reaches the layers.
            output = traced(self, src.masked_fill(padding[..., None], 0), None, given, is_causal)
        finally:
            self.norm = norm
        output = output.masked_fill(padding[..., None], 0)
        return output if norm is None else norm(output)

    with mock.patch.object(nn.TransformerEncoder, "forward", forward):
        yield


def _drops_padding(encoder: Any, src: Tensor) -> bool:
    return (
        torch.backends.mha.get_fastpath_enabled()
        and getattr(encoder, "use_nested_tensor", False)
        and not encoder.layers[0].training
        and src.dim() == 3
    )
