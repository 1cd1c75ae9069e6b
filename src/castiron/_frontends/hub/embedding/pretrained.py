"""Loads a model with sentence-transformers, and reads its settings. It runs no code of theirs."""

from typing import Any

import numpy as np
import torch
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.base.modules import Transformer
from sentence_transformers.sentence_transformer.modules import Pooling
from torch import nn

from castiron._frontends.hub.architectures import reading
from castiron._support.errors import CompileError
from castiron._support.hub import HUB_PREFIX
from castiron.llm._embedding.contents import Chat, EmbeddingContents

_DEFAULT_CONTEXT = 8192
_SHORTEST_CONTEXT = 8


def load(source: str, is_cross_encoder: bool) -> Any:
    """In float32."""
    kind = CrossEncoder if is_cross_encoder else SentenceTransformer
    with reading(f"Cannot read the model {source}", "sentence-transformers"):
        model = kind(
            source.removeprefix(HUB_PREFIX),
            device="cpu",
            trust_remote_code=False,
            model_kwargs={"dtype": torch.float32},
            # Its model card would otherwise ask the Hub about the model.
            model_card_data=kind.model_card_data_class(local_files_only=True),
        )
    if not isinstance(model[0], Transformer):
        raise unsupported(source, f"its first module is a {type(model[0]).__name__}")
    if getattr(model[0].config, "quantization_config", None):
        raise CompileError(f"{source} is already quantised. Give the model that it was made from.")
    if not _is_usable(model[0].tokenizer):
        raise CompileError(
            f"{source} has no tokenizer that the tokenizers library can use. Save one beside the "
            "model, with tokenizer.save_pretrained."
        )
    model.float().eval()
    with reading(f"Cannot run the model {source}", "sentence-transformers"):
        missing = _missing_weight(model, ("a", "a") if is_cross_encoder else "a")
    if missing:
        raise CompileError(f"The weights of {source} lack {missing}, which its answers need.")
    return model


def answer(model: Any, item: Any, prompt: str = "") -> np.ndarray:
    """The library's, for a text or a pair."""
    call = model.predict if isinstance(model, CrossEncoder) else model.encode
    return np.ravel(call([item], prompt=prompt, show_progress_bar=False))


def _is_usable(tokenizer: Any) -> bool:
    """Where its files are missing, transformers makes up one that knows only its special tokens."""
    is_fast = hasattr(tokenizer, "backend_tokenizer")
    return is_fast and len(tokenizer) > len(set(tokenizer.all_special_ids))


@torch.no_grad()
def _missing_weight(model: Any, item: Any) -> str | None:
    """transformers makes them up. Many models lack a pooler, and never read its result."""
    if np.isnan(answer(model, item)).any():
        return None
    for name, weight in sorted(model[0].model.named_parameters(), key=lambda named: named[0]):
        if not getattr(weight, "_is_hf_initialized", False):  # it marks those that it reads
            weight.fill_(torch.nan)
            if np.isnan(answer(model, item)).any():
                return str(name)
    return None


def contents_of(model: Any, context: int | None) -> EmbeddingContents:
    """It sets the model's limit to the program's."""
    tokenizer, own = model[0].tokenizer, _own_limit(model)
    if context is not None and (
        type(context) is not int or not _SHORTEST_CONTEXT <= context <= own
    ):
        most = f", and at most the model's {own}" if own < 2**31 else ""
        raise CompileError(
            f"context must be at least {_SHORTEST_CONTEXT} tokens{most}; got {context!r}."
        )
    model.max_seq_length = limit = context or min(own, _DEFAULT_CONTEXT)
    is_cross_encoder = isinstance(model, CrossEncoder)
    return EmbeddingContents(
        tokenizer=tokenizer.backend_tokenizer.to_str(),
        vocabulary=getattr(model[0].config.get_text_config(), "vocab_size", len(tokenizer)),
        is_cross_encoder=is_cross_encoder,
        max_tokens=limit,
        truncates=context is not None or limit == own,
        truncates_left=tokenizer.truncation_side == "left",
        splits_special_tokens=tokenizer.split_special_tokens,
        special_tokens=tokenizer.all_special_ids,
        padding_token=tokenizer.pad_token_id or 0,
        prompts=model.prompts,
        default_prompt=model.prompts.get(model.default_prompt_name, ""),
        pools_prompt=all(x.include_prompt for x in model if isinstance(x, Pooling)),
        dimensions=None if is_cross_encoder else model.truncate_dim,
        similarity=None if is_cross_encoder else model.similarity_fn_name,
        chat=_chat(model[0]) if "message" in model[0].modality_config else None,
    )


def _chat(transformer: Any) -> Chat:
    tokenizer = transformer.tokenizer
    stated = transformer.processing_kwargs.get("chat_template", {})
    return Chat(
        template=tokenizer.get_chat_template(stated.get("chat_template")),
        special_tokens={k: v for k, v in tokenizer.special_tokens_map.items() if type(v) is str},
        variables={"add_generation_prompt": False} | stated,
        is_flat=transformer.input_formatter.message_format == "flat",
        keeps_ending=stated.get("restore_suffix", True),
    )


def _own_limit(model: Any) -> int:
    """A table of positions that has a row for padding starts after that row."""
    stated = model[0].processing_kwargs.get("text", {}).get("max_length") or model.max_seq_length
    rows = [
        table.num_embeddings - table.padding_idx - 1
        for name, table in model.named_modules()
        if "position" in name and isinstance(table, nn.Embedding) and table.padding_idx is not None
    ]
    return int(min([stated, *rows]))


def unsupported(source: str, reason: str) -> CompileError:
    return CompileError(
        f"Cannot compile {source} by name: {reason}. castiron takes a model that is a Transformer "
        "module on text, and then any others of sentence-transformers. For another kind, give its "
        "module and example inputs to castiron.compile."
    )
