"""Saves a small model whose tokens depend on all of its layers, with a token for each byte."""

from pathlib import Path
from typing import Any

import torch
import transformers

from harness.tokens import tokenizer_of_bytes
from sweep.causal.configs import small_config


@torch.no_grad()
def save_model(folder: Path, kind: str, scale: float = 0.3, **changes: Any) -> Any:
    """transformers' own weights are so faint that a wrong mask or expert would change no token."""
    torch.manual_seed(0)
    loader: Any = transformers.AutoModelForCausalLM
    model = loader.from_config(config := small_config(kind, **changes)).eval()
    for weight in model.parameters():
        if weight.is_floating_point():
            noise = torch.randn_like(weight)
            weight.copy_(scale * noise if weight.ndim > 1 else weight + 0.1 * noise)
    model.generation_config = transformers.GenerationConfig()  # type: ignore[no-untyped-call]
    model.save_pretrained(folder)
    if type(model.config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        config.save_pretrained(folder)  # such a model is published with its images' encoder
    save_tokenizer(folder)
    return model


def save_tokenizer(folder: Path) -> None:
    saved: Any = transformers.PreTrainedTokenizerFast
    saved(tokenizer_object=tokenizer_of_bytes()).save_pretrained(folder)
