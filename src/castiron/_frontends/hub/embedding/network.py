"""A model's modules as one function of tensors, for texts that all have the same length."""

import copy
from typing import Any

import torch
from sentence_transformers.sentence_transformer.modules import Pooling
from torch import Tensor, nn


class Network(nn.Module):
    """Its modules have the model's own paths, by which messages and `keep_float` name them."""

    def __init__(self, model: Any, is_cross_encoder: bool) -> None:
        super().__init__()
        for name, module in model.named_children():
            self.add_module(name, _without_tokenizer(module) if module is model[0] else module)
        self._stages = [name for name in self._modules if name != "activation_fn"]
        self._is_cross_encoder = is_cross_encoder
        self.activation_fn = model.activation_fn if is_cross_encoder else None
        made = model.preprocess([("a", "a") if is_cross_encoder else "a"])
        self._takes_types = "token_type_ids" in made
        self._options = {name: value for name, value in made.items() if not torch.is_tensor(value)}
        after = self._modules[self._stages[1]] if self._stages[1:] else None
        self._pools_from_start = isinstance(after, Pooling) and after.include_prompt
        self.eval()

    def forward(self, ids: Tensor, types: Tensor, unpooled: Tensor) -> Tensor:
        """`unpooled` says how many of each text's first tokens the pooling leaves out."""
        first, *rest = map(self.get_submodule, self._stages)
        given = {"input_ids": ids} | ({"token_type_ids": types} if self._takes_types else {})
        features = first(self._options | given)
        features["attention_mask"] = (torch.arange(ids.shape[1]) >= unpooled[:, None]).long()
        if self._pools_from_start:  # a fixed place lets the last layer skip the other tokens
            features["cls_token_embeddings"] = features["token_embeddings"][:, 0]
        for module in rest:
            features = module(features)
        result: Tensor = features["scores" if self._is_cross_encoder else "sentence_embedding"]
        result = result if self.activation_fn is None else self.activation_fn(result)
        return result.reshape(ids.shape[0], -1)


def _without_tokenizer(module: nn.Module) -> nn.Module:
    """Each export and each check copies the module, and a tokenizer is slow to copy."""
    bare = copy.copy(module)
    vars(bare).update(processor=None, input_formatter=None)
    return bare
