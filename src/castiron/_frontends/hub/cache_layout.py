"""Holds transformers' cache in tensors of fixed size.

The model runs once with its own cache, which shows what each layer keeps. It is then given that
cache's own layers again, with the methods that would grow a tensor replaced.
"""

import copy
import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor
from transformers.cache_utils import DynamicCache

# The attributes in which transformers' kinds of layer keep tensors. All but two are dicts of them.
_KEYS_AND_VALUES = ("keys", "values")
_COMPRESSED = "compressed_states"
_REWRITTEN = ("conv_states", "recurrent_states", "compression_tails")


@dataclass(frozen=True)
class Slot:
    """One tensor of a cache."""

    layer: int
    attribute: str
    key: int | str | None
    shape: tuple[int, ...]
    dtype: torch.dtype
    tokens_per_row: int = 1
    window: int | None = None  # of a layer that slides
    ring: int | None = None  # its rows, if it keeps only its latest

    @property
    def is_attended(self) -> bool:
        return self.attribute in _KEYS_AND_VALUES

    @property
    def is_rewritten(self) -> bool:
        """Whether it stands for the whole text so far, and so cannot go back to an earlier one."""
        return self.attribute in _REWRITTEN

    def rows_for(self, tokens: Any) -> Any:
        return (tokens + self.tokens_per_row - 1) // self.tokens_per_row

    def shape_for(self, tokens: int) -> tuple[int, ...]:
        # Without a spare row, the view of a full cache would be contiguous where no other is, and
        # the export would not hold for it.
        rows = self.ring or self.rows_for(tokens) + 1
        return self.shape if self.is_rewritten else (*self.shape[:-2], rows, self.shape[-1])

    def get(self, cache: Any) -> Any:
        held = getattr(cache.layers[self.layer], self.attribute)
        return held if self.key is None else held[self.key]

    def put(self, cache: Any, tensor: Tensor | None) -> None:
        if self.key is None:
            setattr(cache.layers[self.layer], self.attribute, tensor)
        else:
            getattr(cache.layers[self.layer], self.attribute)[self.key] = tensor


class WatchedCache(DynamicCache):
    """The cache that `generate` would make. It notes what its layers do not keep."""

    def __init__(self, config: Any) -> None:
        super().__init__(config=config.get_text_config(decoder=True))
        self.group_sizes: dict[tuple[int, str | None], int] = {}

    def update_compressed_states(  # type: ignore[override]
        self,
        states: Tensor,
        layer_idx: int,
        attention_mask: Tensor,
        query_length: int,
        group_size: int = 1,
        name: str = "indexer",
        **rest: Any,
    ) -> Tensor:
        self.group_sizes[layer_idx, name] = group_size
        return super().update_compressed_states(
            states, layer_idx, attention_mask, query_length, group_size, name, **rest
        )


@dataclass(frozen=True)
class CacheLayout:
    emptied: Any  # a cache that the model has used, without its tensors
    slots: tuple[Slot, ...]

    @classmethod
    def of(cls, used: WatchedCache) -> Self:
        slots = tuple(_slots(used))
        for slot in slots:
            slot.put(used, torch.empty(0) if slot.is_attended else None)
        return cls(used, slots)

    def with_rings(self, context: int, chunk: int) -> Self:
        """A layer that slides keeps its window for each token of a chunk, if that is less."""

        def limited(slot: Slot) -> Slot:
            rows = slot.window - 1 + chunk if slot.window else context
            return replace(slot, ring=rows if rows < context else None)

        return replace(self, slots=tuple(map(limited, self.slots)))

    def zeros(self, context: int, dtype: torch.dtype) -> list[Tensor]:
        """Only keys and values take `dtype`. Other errors would add up, or change choices."""
        return [
            torch.zeros(x.shape_for(context), dtype=dtype if x.is_attended else x.dtype)
            for x in self.slots
        ]

    def fill(self, own: Any, tensors: Sequence[Tensor], length: int) -> None:
        """Makes one of transformers' caches hold what `tensors` do of `length` tokens."""
        for slot, tensor in zip(self.slots, tensors, strict=True):
            if not slot.is_rewritten:
                first = max(length - slot.window + 1, 0) if slot.window else 0
                tensor = tensor[..., first : slot.rows_for(length), :]
            slot.put(own, tensor if slot.is_attended else tensor.clone())
        for layer in own.layers:
            if hasattr(layer, "cumulative_length"):
                layer.cumulative_length = length
            if hasattr(layer, "cumulative_length_linear"):
                layer.cumulative_length_linear.fill_(length)


def _slots(used: WatchedCache) -> Iterator[Slot]:
    for number, layer in enumerate(used.layers):
        for attribute in (*_KEYS_AND_VALUES, _COMPRESSED, *_REWRITTEN):
            held = vars(layer).get(attribute)
            for key, x in held.items() if isinstance(held, dict) else [(None, held)]:
                if x is None:
                    continue
                slot = Slot(number, attribute, key, tuple(x.shape), x.dtype)
                if attribute == _COMPRESSED:
                    slot = replace(slot, tokens_per_row=used.group_sizes[number, key])
                elif slot.is_attended:
                    slot = replace(slot, window=getattr(layer, "sliding_window", None))
                yield slot


class OpenCache:
    """For one call. To the model, `cache` holds exactly `position` tokens, and grows.

    The tensors that it was given are not written to.
    """

    def __init__(self, layout: CacheLayout, tensors: Sequence[Tensor], position: int) -> None:
        # The tensors that are left in it are never written to, and the tracer could not copy them.
        held = (x for layer in layout.emptied.layers for x in vars(layer).values())
        self.cache = copy.deepcopy(layout.emptied, {id(x): x for x in held if torch.is_tensor(x)})
        self._whole = dict(zip(layout.slots, tensors, strict=True))
        self._position, self._lengths = position, dict[int, int]()
        for slot, tensor in self._whole.items():
            layer = self.cache.layers[slot.layer]
            layer.get_seq_length = functools.partial(self._length, slot.layer)
            if slot.is_rewritten:
                slot.put(self.cache, tensor.masked_fill(torch.full((), position) == 0, 0))
                layer.cumulative_length_linear = torch.full((), position)
            elif slot.attribute == _COMPRESSED:
                layer.update_compressed_states = functools.partial(self._compress, slot.layer)
            elif slot.attribute == "keys":
                layer.update = functools.partial(self._attend, slot.layer)
                layer.get_mask_sizes = functools.partial(self._mask_sizes, slot)

    def tensors(self) -> list[Tensor]:
        return [x.get(self.cache) if x.is_rewritten else y for x, y in self._whole.items()]

    def start_afresh(self) -> None:
        """Has recurrent layers read their tokens as `generate` reads a prompt, with no state."""
        for layer in self.cache.layers:
            if flags := getattr(layer, "has_previous_state", None):
                flags.update(dict.fromkeys(flags, False))

    def _length(self, layer: int) -> int:
        return self._lengths.get(layer, self._position)

    def _mask_sizes(self, slot: Slot, count: int) -> tuple[Any, Any]:
        """How many keys the model is given, and the position of the first."""
        length = self._length(slot.layer)
        past = torch.sym_min(length, slot.window - 1) if slot.window and slot.ring else length
        return past + count, length - past

    def _attend(self, layer: int, *new: Any, **_: Any) -> tuple[Tensor, ...]:
        slots = [x for x in self._whole if x.layer == layer and x.is_attended]
        start, count = self._length(layer), new[0].shape[-2]
        length, first = self._mask_sizes(slots[0], count)
        self._lengths[layer] = start + count
        for slot, rows in zip(slots, new, strict=False):
            whole = self._whole[slot]
            if slot.ring:
                places = (torch.arange(count) + start) % slot.ring
                whole = whole.index_copy(-2, places, rows.to(whole.dtype))
                seen = whole.index_select(-2, (torch.arange(length) + first) % slot.ring)
            else:
                whole = whole.slice_scatter(rows.to(whole.dtype), -2, start, start + count)
                seen = whole.narrow(-2, 0, length)
            self._whole[slot] = whole
            slot.put(self.cache, seen.to(rows.dtype))
        return tuple(slot.get(self.cache) for slot in slots)

    def _compress(
        self, layer: int, rows: Tensor, _: Any, count: int, __: int, name: str, tail: Any, ___: Any
    ) -> Tensor:
        """A group of tokens has a row. That of an unfinished one is written again."""
        (slot,) = (
            x for x in self._whole if (x.layer, x.attribute, x.key) == (layer, _COMPRESSED, name)
        )
        if tail is not None:
            self.cache.layers[layer].compression_tails[name] = tail
        start = self._position // slot.tokens_per_row
        whole = self._whole[slot].slice_scatter(rows, -2, start, start + rows.shape[-2])
        self._whole[slot] = whole
        slot.put(self.cache, seen := whole.narrow(-2, 0, slot.rows_for(self._position + count)))
        return seen
