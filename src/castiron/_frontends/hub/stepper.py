"""Runs a transformers model on a cache of fixed size."""

import contextlib
import copy
import inspect
from typing import Any, Self, TypeVar

import torch
from torch import Tensor, nn

from castiron._frontends.hub.cache_layout import CacheLayout, OpenCache, WatchedCache
from castiron._frontends.hub.recurrences import by_turns, finding_recurrences
from castiron.llm._contents import Contents

M = TypeVar("M", bound=nn.Module)


class Step(nn.Module):
    """Reads `tokens`, which follow the first `position` in `cache`, and scores the next one.

    It returns the new cache and writes nothing, which spares capture a second trace of the model.
    """

    @torch.no_grad()
    def __init__(self, model: Any, prompt: Tensor) -> None:
        super().__init__()
        self.model: Any = _with_same_weights(model)
        self._takes_positions = "position_ids" in inspect.signature(model.forward).parameters
        _fix_rotary_frequencies(self.model)
        used = WatchedCache(model.config)
        with finding_recurrences(self.model, used) as self._recurrences:
            self._logits(prompt, 0, used)
        self.layout = CacheLayout.of(used)
        self.eval()

    def for_export(self) -> Self:
        """Its experts are a batched product, which castiron can read and PyTorch cannot afford."""
        step = _with_same_weights(self)
        step.model.set_experts_implementation("batched_mm")
        return step

    def forward(self, tokens: Tensor, position: int, cache: list[Tensor]) -> tuple[Tensor, ...]:
        torch._check(position >= 0)
        opened, count = OpenCache(self.layout, cache, position), tokens.shape[0]
        with contextlib.ExitStack() as stack:
            if torch.compiler.is_exporting():
                for path, layer in self._recurrences.items():
                    slots = [x for x in self.layout.slots if x.layer == layer and x.is_rewritten]
                    module = self.model.get_submodule(path)
                    stack.enter_context(by_turns(module, opened.cache, slots, count))
            elif count > 1 and position == 0:
                opened.start_afresh()
            elif count > 1 and self._recurrences:
                for at in range(count):
                    logits, *cache = self(tokens[at : at + 1], position + at, cache)
                return logits, *cache
            return self._logits(tokens, position, opened.cache), *opened.tensors()

    def _logits(self, tokens: Tensor, position: int, cache: Any) -> Tensor:
        inputs = {"cache": cache, "use_cache": True, "logits_to_keep": 1}
        if self._takes_positions:  # `generate` gives them, and a model may count otherwise
            inputs["position_ids"] = torch.arange(tokens.shape[0])[None] + position
        logits: Tensor = self.model(tokens[None], **inputs).logits
        return logits[0, -1]


class Stepper(nn.Module):
    """A Step that keeps its cache, and refuses the positions that the program does."""

    def __init__(self, step: Step, contents: Contents, dtype: torch.dtype) -> None:
        super().__init__()
        self.step, self._contents, self._furthest = step, contents, 0
        self.cache = step.layout.zeros(contents.context, dtype)
        self.eval()

    def forward(self, tokens: Tensor, position: int) -> Tensor:
        contents, end = self._contents, position + len(tokens)
        if end > contents.context or not contents.resumable(position, self._furthest):
            raise IndexError(f"the cache cannot take {len(tokens)} tokens at position {position}")
        results: tuple[Tensor, ...] = self.step(tokens, position, self.cache)
        logits, *self.cache = results
        self._furthest = max(self._furthest, end) if position else end
        return logits


def _with_same_weights(module: M) -> M:
    return copy.deepcopy(module, {id(weight): weight for weight in module.parameters()})


def _fix_rotary_frequencies(model: nn.Module) -> None:
    """transformers changes them as a text grows, which would outdate the keys in the cache.

    They stay those of a short text, so the context must end where the model's would change.
    """
    for module in model.modules():
        if kinds := vars(module).get("rope_type"):
            fixed = dict.fromkeys(kinds, "default") if isinstance(kinds, dict) else "default"
            vars(module)["rope_type"] = fixed
