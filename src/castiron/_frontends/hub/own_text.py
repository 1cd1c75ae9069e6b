"""Has a language model write texts, which stand in for calibration data."""

from typing import Any

import torch
from torch import Tensor

_LONGEST = 128
_MOST_TOKENS, _TOKENS_PER_CHANNEL = 2048, 4


@torch.no_grad()
def own_texts(model: Any, context: int) -> Tensor:
    """A row of tokens for each. They start from seeded tokens, and so are of many kinds."""
    vocabulary, channels = model.get_input_embeddings().weight.shape
    length = min(context, _LONGEST)
    count = -(-min(_TOKENS_PER_CHANNEL * channels, _MOST_TOKENS) // length)
    generator = torch.Generator().manual_seed(0)

    def draw(_: Tensor, logits: Tensor) -> Tensor:
        """Leaves `generate` one choice. Its own sampling would use the caller's generator."""
        sums = logits[:, :vocabulary].softmax(-1).nan_to_num().cumsum(-1)
        drawn = torch.rand(count, 1, generator=generator) * sums[:, -1:]
        return torch.full_like(logits, -torch.inf).scatter(1, torch.searchsorted(sums, drawn), 0)

    first = torch.randint(vocabulary, (count, 1), generator=generator)
    texts: Tensor = model.generate(
        first,
        attention_mask=torch.ones_like(first),
        max_new_tokens=length - 1,
        logits_processor=[draw],
    )
    return texts
