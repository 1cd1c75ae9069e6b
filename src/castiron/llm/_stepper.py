"""Gives a transformers model a cache of fixed length, and changes nothing else about it."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers.cache_utils import Cache, DynamicCache, DynamicLayer


class Stepper(nn.Module):
    """Reads `tokens`, which follow the first `position` in the cache, and scores the next one."""

    @torch.no_grad()
    def __init__(self, model: nn.Module, context: int, dtype: torch.dtype) -> None:
        super().__init__()
        self.model, self.context = model, context
        seen = DynamicCache()
        model(torch.zeros(1, 1, dtype=torch.int64), cache=seen, use_cache=True)
        self.cache = nn.ModuleList(_Store(layer, context, dtype) for layer in seen.layers)
        self.eval()

    def forward(self, tokens: Tensor, position: int) -> Tensor:
        torch._check(position >= 0)
        torch._check(position + tokens.shape[0] <= self.context)
        cache = Cache([_Layer(store, position) for store in self.cache])
        result = self.model(tokens[None], cache=cache, use_cache=True, logits_to_keep=1)
        logits: Tensor = result.logits[0, -1]
        return logits


class _Store(nn.Module):
    """One layer's keys and values, each [1, heads, context + 1, channels].

    Without the spare row, a full cache's view would be contiguous where the others are not, and
    the export would not hold for it.
    """

    def __init__(self, like: Any, context: int, dtype: torch.dtype) -> None:
        super().__init__()
        for name in ("keys", "values"):
            _, heads, _, channels = getattr(like, name).shape
            self.register_buffer(name, torch.zeros(1, heads, context + 1, channels, dtype=dtype))


class _Layer(DynamicLayer):
    """To the model, a cache that holds exactly `length` tokens and grows."""

    def __init__(self, store: Any, length: int) -> None:
        super().__init__()
        self._store, self._length = store, length

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        start, count = self._length, keys.shape[2]
        self._length = start + count

        def extend(kept: Tensor, new: Tensor) -> Tensor:
            kept.narrow(2, start, count).copy_(new)
            return kept.narrow(2, 0, start + count).to(new.dtype)

        return extend(self._store.keys, keys), extend(self._store.values, values)

    def get_seq_length(self) -> int:
        return self._length
