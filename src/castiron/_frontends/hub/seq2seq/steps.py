"""Cuts an encoder-decoder's `forward` into calls that take a cache of fixed size and return it.

The cache is a list of [1, heads, rows, channels]: the keys and values of each layer's
self-attention, and then those of its cross-attention, which only `Encode` writes.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers.cache_utils import Cache, DynamicLayer, EncoderDecoderCache

Results = tuple[Tensor, ...]  # the logits, and the new value of each tensor that it writes


@dataclass(frozen=True)
class Layout:
    """What one call of a model shows of its cache, and of its encoder's output."""

    own: Sequence[torch.Size]
    cross: Sequence[torch.Size]
    encoded: torch.Size
    output_class: Any

    @classmethod
    @torch.no_grad()
    def of(cls, model: Any, source: Tensor, start: int) -> "Layout":
        encoded = model.get_encoder()(source[None])
        first = torch.tensor([[start]])
        cache = model(encoder_outputs=encoded, decoder_input_ids=first, use_cache=True).cache
        own, cross = (
            [
                x.shape
                for each in part.layers
                if each.is_initialized
                for x in (each.keys, each.values)
            ]
            for part in (cache.self_attention_cache, cache.cross_attention_cache)
        )
        return cls(own, cross, encoded[0].shape, type(encoded))

    def zeros(self, rows: int, source_rows: int | None, dtype: torch.dtype) -> list[Tensor]:
        """Without a spare row, a view of all rows would be contiguous where no other is, and the
        export would not hold for it. `source_rows` is None if every source is as long."""
        shapes = [(*x[:2], rows + 1, x[3]) for x in self.own]
        shapes += ((*x[:2], source_rows + 1 if source_rows else x[2], x[3]) for x in self.cross)
        return [torch.zeros(shape, dtype=dtype) for shape in shapes]


class Step(nn.Module):
    """Its last argument is the cache."""

    def __init__(self, model: nn.Module, layout: Layout) -> None:
        super().__init__()
        self.model = model
        self._own_count, self._width = len(layout.own), layout.encoded[-1]
        self._output_class = layout.output_class
        self.eval()

    def _split(self, cache: list[Tensor]) -> tuple[list[list[Tensor]], list[list[Tensor]]]:
        pairs = [cache[at : at + 2] for at in range(0, len(cache), 2)]
        return pairs[: self._own_count // 2], pairs[self._own_count // 2 :]

    def _scores(
        self, tokens: Tensor, own: Sequence["_Layer"], cross: Sequence[Any], **source: Any
    ) -> Results:
        cache = EncoderDecoderCache(Cache(list(own)), Cache(list(cross)))
        result = self.model(**source, decoder_input_ids=tokens, cache=cache, use_cache=True)
        return result.logits[:, -1], *(tensor for layer in own for tensor in layer.whole)

    def _continued(
        self, tokens: Tensor, own: Sequence["_Layer"], cross: list[list[Tensor]], length: int
    ) -> Results:
        """With its keys in the cache, a model reads only the shape of its encoder's output."""
        batch = tokens.shape[0]
        encoded = self._output_class(last_hidden_state=torch.zeros(batch, length, self._width))
        filled = [_Filled(pair, batch, length) for pair in cross]
        return self._scores(tokens, own, filled, encoder_outputs=encoded)


class Encode(Step):
    """Reads a source, and scores the token that follows `start`."""

    def __init__(self, model: Any, layout: Layout, start: int) -> None:
        super().__init__(model, layout)
        self._start, self._input = start, model.main_input_name

    def forward(self, source: Tensor, cache: list[Tensor]) -> Results:
        own, cross = ([_Layer(pair, 0) for pair in part] for part in self._split(cache))
        first = torch.full((1, 1), self._start)
        logits, *written = self._scores(first, own, cross, **{self._input: source[None]})
        return logits[0], *written, *(tensor for layer in cross for tensor in layer.whole)


class Continue(Step):
    """Reads `tokens`, which follow the first `position`. Every source is as long."""

    def forward(self, tokens: Tensor, position: int, cache: list[Tensor]) -> Results:
        torch._check(position >= 0)
        own, cross = self._split(cache)
        layers = [_Layer(pair, position) for pair in own]
        logits, *written = self._continued(tokens[None], layers, cross, cross[0][0].shape[2])
        return logits[0], *written


class Branch(Step):
    """Reads one token for each of several texts, which may share their beginnings.

    For each text, `rows` has the cache's row for each token, and last a free one for the new token.
    The logits of each text follow those of the last. Of the `prompt`, only the length counts.
    """

    def forward(self, tokens: Tensor, rows: Tensor, prompt: Tensor, cache: list[Tensor]) -> Results:
        own, cross = self._split(cache)
        layers = [_SharedLayer(pair, rows) for pair in own]
        logits, *written = self._continued(tokens[:, None], layers, cross, prompt.shape[0])
        return logits.flatten(), *written


class _Layer(DynamicLayer):  # type: ignore[no-untyped-call]
    """To the model, a cache that holds exactly `length` tokens and grows."""

    def __init__(self, whole: list[Tensor], length: int) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.whole, self._length = whole, length

    def update(
        self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any
    ) -> tuple[Tensor, Tensor]:
        pairs = zip(self.whole, (key_states, value_states), strict=True)
        self.whole = [self._write(old, new.to(old.dtype)) for old, new in pairs]
        self._length += key_states.shape[2]
        self.keys, self.values = (self._read(each).float() for each in self.whole)
        return self.keys, self.values

    def get_seq_length(self) -> int:
        return self._length

    def _write(self, old: Tensor, new: Tensor) -> Tensor:
        return old.slice_scatter(new, 2, self._length, self._length + new.shape[2])

    def _read(self, whole: Tensor) -> Tensor:
        return whole.narrow(2, 0, self._length)


class _SharedLayer(_Layer):  # type: ignore[no-untyped-call]
    def __init__(self, whole: list[Tensor], rows: Tensor) -> None:
        super().__init__(whole, rows.shape[1] - 1)
        self._rows = rows

    def _write(self, old: Tensor, new: Tensor) -> Tensor:
        return old.index_copy(2, self._rows[:, -1], new.transpose(0, 2))

    def _read(self, whole: Tensor) -> Tensor:
        return whole[0][:, self._rows].transpose(0, 1)


class _Filled(_Layer):  # type: ignore[no-untyped-call]
    """Cross-attention's keys and values, which all texts of a batch share."""

    def __init__(self, whole: list[Tensor], batch: int, length: int) -> None:
        super().__init__(whole, length)
        self.keys, self.values = (self._read(x).expand(batch, -1, -1, -1).float() for x in whole)
        self.is_initialized = True
