"""Shrinks the default configuration of an architecture, and keeps a layer of each of its kinds.

All get the same sizes, so that they share compiled objects. Windows, sparse attention and routing
are set so that they bind within the prompt.
"""

import dataclasses
import re
from typing import Any

import transformers

VOCABULARY = 258
_MOST_LAYERS = 4

# By the whole name of a field. The first that matches counts.
_SIZES = {
    r"(unpadded_|decoder_)?vocab_size(_per_layer_input)?": VOCABULARY,
    r"max_position_embeddings|n_positions|n_ctx|max_seq_len|max_target_positions": 1024,
    r"original_max_position_embeddings": 1024,
    r"hidden_size|d_model|n_embd|emb_dim|word_embed_proj_dim|lru_width": 32,
    r"(input_|output_)?embedding_(size|dim)|\w+_embed_dim|attention_hidden_size": 32,
    r"adapter_(in_dim|out_dim|input_size)": 32,
    r"\w*intermediate_size\w*|\w*ffn_(dim|hidden_size)|d_inner|dff|dim_ff|feed_forward_size": 48,
    r"index\w*_n_heads|index_num_heads": 24,  # with few, scores that a ReLU has zeroed would tie
    r"linear_num_key_heads|\w*num_key_value_heads|num_kv_heads|kv_n_heads": 2,
    r"\w*attention_heads(_per_layer)?|n_heads?|num_heads|linear_num_(value_)?heads": 4,
    r"mamba_n(um)?_heads|mamba_(d_head|head_dim)": 8,
    r"indexer_kv_heads": 1,
    r"indexer_compress_ratio": 4,
    r"qk_head_dim|index\w*_head_dim": 16,
    r"\w*head_dim|d_head|dim_head|kv_channels|attention_head_size": 8,
    r"rotary_dim|\w*(time_step|dt)_rank": 4,
    r"\w*_rank|hc_lowrank|router_hidden_size|hidden_size_per_layer_input": 16,
    r"\w*state_size|mamba_d_state": 8,
    r"(mamba_)?chunk_size": 64,
    r"(sliding_|attention_)?window(_size)?|attention_chunk_size|local_attention": 24,
    r"rel_extent|floor_scale": 24,
    r"log_scaling_n_floor|index_topk|indexer_budget": 64,
    r"num_experts_per_tok|moe_k|moe_top_?k|top_k_experts": 2,
    r"num_(local_)?experts|n_routed_experts|moe_num_experts": 8,
    r"n_groups?|o_groups|zero_expert_num": 2,
    r"topk_group|first_k_dense_replace|num_dense_layers|max_window_layers": 1,
    r"num_kv_shared_layers": 0,
    r"\w+_vocab(_size)?(_base)?": 509,
}
_DEPTHS = r"num_(hidden_|decoder_|encoder_)?layers|n_layers?|(de|en)coder_layers|depth|num_blocks"
_UNSET = r"num_experts(_per_tok)?|n_routed_experts|num_key_value_heads|head_dim|indexer_\w+"


def _layers(*kinds: str) -> dict[str, Any]:
    return {"layer_types": [f"{x}_attention" for x in kinds], "num_hidden_layers": len(kinds)}


_SHARING = _layers("sliding", "full", "sliding") | {"num_kv_shared_layers": 1}
_WINDOW = {"sliding_window": 24}
_ZAMBA = {"num_key_value_heads": 4, "attention_hidden_size": 64, "tie_word_embeddings": True}
_ASSISTANT = {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0}
_ASSISTANT |= {"num_kv_shared_layers": 0}
_ROTARY = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [1, 1, 2]}
# What the rules cannot know, by the type of a model's text config.
_OWN: dict[str, dict[str, Any]] = {
    "bamba": {"attn_layer_indices": [1]},
    "cohere_compass_text": {"rope_parameters": {"full_attention": _ROTARY}},
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0}},
    "deepseek_v4": {"num_key_value_heads": 1, "head_dim": 16, "partial_rotary_factor": 0.5},
    "dory": _layers("sliding", "full")
    | {"n_input_layers": 1, "n_recurrent_layers": 1, "n_output_layers": 0},
    "dots1": {"n_shared_experts": 1},
    "dots3_note_text": _WINDOW
    | dict.fromkeys(("swa_num_attention_heads", "swa_num_key_value_heads"), 4)
    | dict.fromkeys(("swa_q_lora_rank", "swa_kv_lora_rank", "swa_head_dim"), 16)
    | dict.fromkeys(("swa_qk_nope_head_dim", "swa_v_head_dim"), 8),
    "falcon_h1": {"mamba_d_ssm": 64},
    "gemma3n_text": _SHARING
    | {"intermediate_size": 48, "activation_sparsity_pattern": [0.5, 0.0, 0.0]},
    "gemma3n_vision": {"model_args": {"channel_multiplier": 0.1}},
    "gemma4_text": _SHARING | {"global_head_dim": 16},
    "gemma4_unified_text": {"global_head_dim": 16},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "granitemoehybrid": _layers("linear", "full"),
    "inkling2_loop_text": {
        "n_layers_per_attn_res_block": 1,
        "loop_layer_index_start": 1,
        "loop_layer_index_end": 2,
        "loop_num_passes": 2,
    },
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kolibri1_1": _layers("sliding", "indexed")
    | {"kv_source_layers": None, "mlp_only_layers": [0], "head_dim": 16, "index_num_heads": 2},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "mamba2": {"num_heads": 8},
    "minimax_m3_vl_text": _layers("full", "indexed") | {"index_n_heads": 2, "index_block_size": 8},
    "mllama_text_model": {"cross_attention_layers": [1], "num_hidden_layers": 3},
    "phi3": _WINDOW,
    "recurrent_gemma": {"block_types": ["recurrent", "attention"]},
    "reformer": {"axial_pos_embds_dim": [16, 16], "axial_pos_shape": [32, 32]},
    "xlm": {"causal": True},
    "xlstm": {"hidden_size": 128, "embedding_dim": 128, "num_heads": 2},
    "xmod": {"default_language": "en_XX"},
    "zamba": _ZAMBA | {"attention_head_dim": 16, "layers_block_type": ["hybrid", "hybrid"]},
    "zamba2": _ZAMBA,
    "zaya": {"num_experts_per_tok": 1},
}


def small_config(kind: str, **changes: Any) -> Any:
    if kind == "gemma4_assistant":  # its own default is not valid
        changes.setdefault("text_config", small_config("gemma4_text", **_ASSISTANT))
        return transformers.AutoConfig.for_model(kind, **changes)
    default = transformers.AutoConfig.for_model(kind)
    return type(default)(**_settings(default) | changes)


def _settings(default: Any) -> dict[str, Any]:
    names, aliases = (x.name for x in dataclasses.fields(default)), default.attribute_map
    fields = {x: vars(default).get(x, vars(default).get(aliases.get(x))) for x in names}
    depth = next((x for name, x in fields.items() if re.fullmatch(_DEPTHS, name) and x), 0)
    by_layer = {name: x for name, x in fields.items() if type(x) is list and len(x) == depth}
    layers = _one_of_each_kind([x for x in by_layer.values() if x != list(range(depth))])
    settings: dict[str, Any] = {"tie_word_embeddings": False}
    if "is_decoder" in fields:
        settings["is_decoder"] = True
    for name, value in fields.items():
        size = next((n for pattern, n in _SIZES.items() if re.fullmatch(pattern, name)), None)
        if isinstance(value, transformers.PreTrainedConfig):
            settings[name] = type(value)(**_settings(value))
        elif re.fullmatch(_DEPTHS, name):
            settings[name] = len(layers)
        elif name in by_layer and value != list(range(depth)):
            settings[name] = [value[layer] if size is None else size for layer in layers]
        elif size is not None and ((type(value) is int and value) or re.fullmatch(_UNSET, name)):
            settings[name] = size
        elif re.fullmatch("(bos|eos|pad|sep|cls|decoder_start)_token_id", name) and value:
            settings[name] = value if type(value) is int and value < VOCABULARY else VOCABULARY - 2
    if "kv_lora_rank" in fields:  # latent attention has keys for every head
        settings |= {name: 4 for name in settings if name.endswith("num_key_value_heads")}
    return settings | _OWN.get(default.model_type, {})


def _one_of_each_kind(lists: list[list[Any]]) -> list[int]:
    """Few layers, among which each list has all of its values."""
    firsts = sorted({each.index(value) for each in lists for value in each})[:_MOST_LAYERS]
    return firsts if len(firsts) > 1 else [0, 1]
