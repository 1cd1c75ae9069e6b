"""Loads a language model and its tokenizer with transformers. It runs no code of theirs."""

import json
from collections.abc import Callable
from typing import Any

import torch
import transformers
from transformers.quantizers.auto import AutoQuantizationConfig

from castiron._frontends.hub import adapters
from castiron._frontends.hub.architectures import read_config, reading
from castiron._reference.tensors import dtype_of, to_array, to_tensor
from castiron._support.distribution import require_peft
from castiron._support.errors import CompileError
from castiron._support.hub import HUB_PREFIX
from castiron._support.spill import SpillStore
from castiron.llm._contents import Contents
from castiron.llm._settings import listed

_DEFAULT_CONTEXT = 2048
SHORTEST_CONTEXT = 8
_DEFAULT_SETTINGS = {"top_k": 50}  # transformers' other defaults mean off, but for its 20 tokens
_SAME_TEXT = {
    # Of other inputs and outputs
    *("bos_token_id", "pad_token_id", "decoder_start_token_id", "renormalize_logits"),
    *("output_attentions", "output_hidden_states", "output_logits", "output_scores"),
    *("return_dict_in_generate", "transformers_version"),
    # Idle without num_beams
    *("diversity_penalty", "early_stopping", "length_penalty", "num_beam_groups"),
    # For speed or memory
    *("cache_config", "compile_config", "continuous_batching_config", "disable_compile"),
    *("low_memory", "max_cache_len", "prefill_chunk_size", "use_cache"),
    # For speculative decoding
    *("assistant_confidence_threshold", "assistant_early_exit", "assistant_lookbehind"),
    *("is_assistant", "max_matching_ngram_size", "num_assistant_tokens"),
    *("num_assistant_tokens_schedule", "prompt_lookup_num_tokens", "speculation_type"),
    *("target_lookbehind", "use_mtp"),
}


def load(source: str, context: int | None) -> tuple[Any, Contents]:
    """The model, in float32. All that can be refused without its weights is refused first."""
    if base := adapters.base_of(source):
        require_peft()
    config = read_config(base or source)
    context = checked_context(context, config.get_text_config())
    tokenizer = load_tokenizer(base if base and not adapters.has_tokenizer(source) else source)
    model = load_weights(base or source, config, transformers.AutoModelForCausalLM)
    if base:
        model = adapters.merged(model, source, len(tokenizer))
    return model, take_contents(model, tokenizer, context)


def load_weights(
    source: str, config: Any, loader: Any, run: Callable[[Any], torch.Tensor] | None = None
) -> Any:
    """`loader` is an auto class. Weights may be missing if `run(model)` does not read them."""
    name = source.removeprefix(HUB_PREFIX)
    options = _dequantising(source, config)
    with reading(f"Cannot read the weights of {source}"):
        model, found = loader.from_pretrained(
            name, dtype=torch.float32, trust_remote_code=False, output_loading_info=True, **options
        )
    if (missing := sorted(found["missing_keys"])) and not (run and _is_spare(missing, model, run)):
        raise CompileError(
            f"Cannot compile {source} as a {type(model).__name__}: its weights lack {missing[0]}."
        )
    _spill(model.float() if options else model)
    return model.eval()


def _dequantising(source: str, config: Any) -> dict[str, Any]:
    """Some models are published only in MXFP4, which transformers can widen."""
    if not (stated := getattr(config, "quantization_config", None)):
        return {}
    if stated.get("quant_method") != "mxfp4":
        raise CompileError(f"{source} is already quantised. Give the model that it was made from.")
    with reading(f"Cannot read how {source} is quantised"):
        widening = AutoQuantizationConfig.from_dict(stated | {"dequantize": True})
    return {"quantization_config": widening}


def take_contents(model: Any, tokenizer: Any, context: int) -> Contents:
    """The model's generation config moves into them."""
    settings = _settings(model.generation_config)
    model.generation_config = _plain_config()  # so that `generate` is plain
    template = tokenizer.chat_template
    return Contents(
        tokenizer.backend_tokenizer.to_str(),
        context,
        sorted(listed(settings.pop("eos_token_id", None))),
        template.get("default") if isinstance(template, dict) else template,
        {role: text for role, text in tokenizer.special_tokens_map.items() if type(text) is str},
        settings,
        tool_template=template.get("tool_use") if isinstance(template, dict) else None,
        tidies_spaces=_tidies_spaces(tokenizer),
    )


def _tidies_spaces(tokenizer: Any) -> bool:
    """Some kinds of tokenizer ignore the setting."""
    tokens = tokenizer.encode("a . b ' c", add_special_tokens=False)
    plain = tokenizer.decode(tokens, clean_up_tokenization_spaces=False)
    return bool(tokenizer.decode(tokens) != plain)


def _plain_config() -> Any:
    return transformers.GenerationConfig()  # type: ignore[no-untyped-call]


def _settings(config: Any) -> dict[str, Any]:
    """Those that change the text. Like transformers, it passes over names that it does not know."""
    names = vars(_plain_config()).keys() - _SAME_TEXT
    if config.cache_implementation != "quantized":
        names.remove("cache_implementation")
    stated = json.loads(config.to_json_string(use_diff=False, ignore_metadata=True))
    return _DEFAULT_SETTINGS | {k: v for k, v in stated.items() if k in names and v is not None}


@torch.no_grad()
def _is_spare(names: list[str], model: Any, run: Callable[[Any], torch.Tensor]) -> bool:
    """Some weights are only for training."""
    tensors = [
        x for name, x in model.state_dict().items() if name in names and x.is_floating_point()
    ]
    for tensor in tensors:
        tensor.fill_(torch.nan)
    is_finite = bool(run(model).isfinite().all())
    for tensor in tensors:
        tensor.zero_()
    return is_finite


def _spill(model: torch.nn.Module) -> None:
    """In float32, the model and its program would together be more than twice its size."""
    spill = SpillStore()
    for parameter in model.parameters():
        parameter.data = to_tensor(spill.put(to_array(parameter)), dtype_of(parameter.dtype))


def unsupported(source: str, config: Any, reason: str) -> CompileError:
    return CompileError(
        f"Cannot generate text with {source}, a {config.model_type} model: {reason}. castiron "
        "takes causal language models whose only memory is transformers' usual cache. For another "
        "kind, give its module and example inputs to castiron.compile."
    )


def checked_context(context: int | None, config: Any) -> int:
    longest = max(getattr(config, "max_position_embeddings", None) or 0, 0)  # -1 means no limit
    if context is None:
        return min(longest or _DEFAULT_CONTEXT, _DEFAULT_CONTEXT)
    if type(context) is not int or not SHORTEST_CONTEXT <= context <= (longest or context):
        most = f", and at most the model's {longest}" if longest else ""
        raise CompileError(
            f"context must be at least {SHORTEST_CONTEXT} tokens{most}; got {context!r}."
        )
    return context


def load_tokenizer(source: str) -> Any:
    name = source.removeprefix(HUB_PREFIX)
    problem = (
        f"{source} has no tokenizer that the tokenizers library can use. Save one beside the "
        "model, with tokenizer.save_pretrained"
    )
    with reading(problem):
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    # Where its files are missing, transformers makes up one that knows only its special tokens.
    if not hasattr(tokenizer, "backend_tokenizer") or not tokenizer.decode(
        tokenizer.encode("a"), skip_special_tokens=True
    ):
        raise CompileError(f"{problem}.")
    return tokenizer
