"""Gives a transformers model a cache of fixed length."""

import inspect
from typing import Any

import torch
from torch import Tensor, nn
from transformers.cache_utils import Cache, DynamicCache, DynamicLayer

from castiron._frontends.torch.sources import copy_module


class Step(nn.Module):
    """Reads `tokens`, which follow the first `position` in `cache`, and scores the next one.

    It returns the new cache and writes nothing, which spares capture a second trace of the model.
    """

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = copy_module(model)
        self._takes_positions = "position_ids" in inspect.signature(model.forward).parameters
        _fix_rotary_frequencies(self.model)
        self.eval()

    @torch.no_grad()
    def cache_shapes(self, rows: int) -> list[tuple[int, ...]]:
        """Of each layer's keys and then its values, as [1, heads, rows, channels]."""
        seen: Any = DynamicCache()
        self.model(torch.zeros(1, 1, dtype=torch.int64), cache=seen, use_cache=True)
        shapes = (each.shape for layer in seen.layers for each in (layer.keys, layer.values))
        return [(1, heads, rows, channels) for _, heads, _, channels in shapes]

    def forward(self, tokens: Tensor, position: int, cache: list[Tensor]) -> tuple[Tensor, ...]:
        torch._check(position >= 0)
        layers = [_Layer(cache[at : at + 2], position) for at in range(0, len(cache), 2)]
        inputs = {"cache": Cache(list(layers)), "use_cache": True, "logits_to_keep": 1}
        if self._takes_positions:  # `generate` gives them, and a model may count otherwise
            inputs["position_ids"] = torch.arange(tokens.shape[0])[None] + position
        result = self.model(tokens[None], **inputs)
        return result.logits[0, -1], *(tensor for layer in layers for tensor in layer.whole)


class Stepper(nn.Module):
    """A Step that keeps its cache."""

    def __init__(self, step: Step, context: int, dtype: torch.dtype) -> None:
        super().__init__()
        self.step = step
        # Without a spare row, the view of a full cache would be contiguous where no other is, and
        # the export would not hold for it.
        self.cache = [torch.zeros(shape, dtype=dtype) for shape in step.cache_shapes(context + 1)]
        self.eval()

    def forward(self, tokens: Tensor, position: int) -> Tensor:
        results: tuple[Tensor, ...] = self.step(tokens, position, self.cache)
        logits, *self.cache = results
        return logits


def _fix_rotary_frequencies(model: nn.Module) -> None:
    """transformers changes them as a text grows, which would outdate the keys in the cache.

    They stay those of a short text, so the context must end where the model's would change.
    """
    for module in model.modules():
        if kinds := vars(module).get("rope_type"):
            fixed = dict.fromkeys(kinds, "default") if isinstance(kinds, dict) else "default"
            vars(module)["rope_type"] = fixed


class _Layer(DynamicLayer):  # type: ignore[no-untyped-call]
    """To the model, a cache that holds exactly `length` tokens and grows."""

    def __init__(self, whole: list[Tensor], length: int) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.whole, self._length = whole, length

    def update(
        self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any
    ) -> tuple[Tensor, Tensor]:
        start, end = self._length, self._length + key_states.shape[2]
        self._length, self.whole = (
            end,
            [
                old.slice_scatter(new.to(old.dtype), 2, start, end)
                for old, new in zip(self.whole, (key_states, value_states), strict=True)
            ],
        )
        keys, values = (each.narrow(2, 0, end).to(key_states.dtype) for each in self.whole)
        return keys, values

    def get_seq_length(self) -> int:
        return self._length
