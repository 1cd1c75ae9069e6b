"""Merges a PEFT adapter into its base model, with the peft library."""

import json
import os
import warnings
from collections import Counter
from pathlib import Path
from typing import Any

import torch

from castiron._frontends.hub.files import find
from castiron._frontends.torch.advice import summary
from castiron._reference.answers import error
from castiron._support.distribution import require_peft
from castiron._support.errors import CompileError
from castiron._support.hub import CONFIG, HUB_PREFIX

_CONFIG = "adapter_config.json"
_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
_TOLERANCE = 1e-3


def base_of(source: str) -> str | None:
    """If `source` is an adapter, the source of the model that it adapts."""
    name = source.removeprefix(HUB_PREFIX)
    if not (path := find(name, _CONFIG)):
        return None
    try:
        base = json.loads(Path(path).read_bytes()).get("base_model_name_or_path")
    except (OSError, ValueError, AttributeError) as failure:
        raise CompileError(f"Cannot read the {_CONFIG} of {source}: {failure}.") from None
    if _is_whole(name) and find(name, CONFIG):
        return source
    for folder in (base, os.path.join(name, base)) if isinstance(base, str) and base else ():
        if os.path.isdir(folder):
            return folder
    if not isinstance(base, str) or not base or base.count("/") > 1 or base[0] in "./":
        raise CompileError(
            f"{source} is an adapter for the model {base!r}, which is no folder here and no name "
            f"on the Hub. Correct base_model_name_or_path in its {_CONFIG}."
        )
    return HUB_PREFIX + base


def _is_whole(folder: str) -> bool:
    """Whether the base's weights lie beside the adapter's."""
    return any(any(Path(folder).glob(x)) for x in ("model*.safetensors", "pytorch_model*.bin"))


def has_tokenizer(source: str) -> bool:
    name = source.removeprefix(HUB_PREFIX)
    return any(find(name, x) for x in ("tokenizer.json", "tokenizer_config.json"))


@torch.no_grad()
def merged(model: Any, source: str, tokens: int) -> Any:
    """`tokens` counts the tokenizer's, which training may have added to."""
    require_peft()
    import peft

    name = source.removeprefix(HUB_PREFIX)
    if not any(find(name, x) for x in _WEIGHTS):
        raise CompileError(f"{source} is an adapter without its weights, {_WEIGHTS[0]}.")
    if tokens > model.get_input_embeddings().num_embeddings and has_tokenizer(source):
        model.resize_token_embeddings(tokens, mean_resizing=False)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("error", ".*missing adapter keys")
            adapted = peft.PeftModel.from_pretrained(model, name, torch_device="cpu").eval()
    except Exception as failure:
        raise CompileError(
            f"The adapter {source} does not fit its base model. peft said: {summary(failure)}"
        ) from failure

    _untie(adapted)
    prompt = torch.arange(8)[None] + 3
    try:
        want = adapted(prompt).logits.numpy()
        model = adapted.merge_and_unload(safe_merge=True)
        is_same = error(model(prompt).logits.numpy(), want) <= _TOLERANCE
    except (AttributeError, NotImplementedError, ValueError):
        is_same = False
    if not is_same:
        raise CompileError(
            f"{source} is a {adapted.active_peft_config.peft_type.value} adapter that cannot be "
            "merged into its base's weights. Train one that can, such as plain LoRA."
        )
    return model


def _untie(adapted: Any) -> None:
    """Merging into an embedding would also change an output layer that is tied to it."""
    names = adapted.named_parameters(remove_duplicate=False)
    uses = Counter(id(weight) for _, weight in names)
    for layer in (getattr(module, "base_layer", None) for module in adapted.modules()):
        if (weight := getattr(layer, "weight", None)) is not None and uses[id(weight)] > 1:
            layer.weight = torch.nn.Parameter(weight.clone())  # type: ignore[union-attr]
