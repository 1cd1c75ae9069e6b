"""Seeded language models of two layers, saved with a tokenizer that has a token for each byte."""

from dataclasses import replace

import torch
import transformers

from castiron._format.reader import read_bundle
from castiron._runtime.program import from_bundle
from castiron.llm._contents import Contents
from harness.tokens import tokenizer_of_bytes

CONTEXT = 600  # more than one chunk
END, TURN = "<|end|>", "<|turn|>"
TEMPLATE = """{% for message in messages %}
  {% if message.role == 'tool' %}{{ raise_exception('it knows no tools') }}{% endif %}
<|turn|>{{ message.role }}:{% generation %}{{ message.content }}{% endgeneration %}{{ eos_token }}
{% endfor %}
{% if add_generation_prompt %}<|turn|>assistant:{% endif %}"""

# Weights this large make each token depend on all of its context, and keep a text from looping.
_COMMON = {
    "vocab_size": 258,
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 1024,
    "initializer_range": 0.4,
    "bos_token_id": None,
    "eos_token_id": 256,
    "pad_token_id": None,
}
_GATED = {"intermediate_size": 48, "num_key_value_heads": 2, "head_dim": 8}
_WINDOW = {"sliding_window": 16, "layer_types": ["sliding_attention", "full_attention"]}
SETTINGS = {
    "llama": _GATED | {"tie_word_embeddings": True},
    "gpt2": {},
    "qwen3": _GATED,
    "gemma3_text": _GATED | _WINDOW | {"num_key_value_heads": 1, "tie_word_embeddings": False},
}


def byte_tokenizer():
    tokenizer = tokenizer_of_bytes()
    tokenizer.add_special_tokens([END, TURN])
    return tokenizer


def save_tokenizer(folder, template=TEMPLATE):
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=byte_tokenizer(), eos_token=END, chat_template=template
    )
    tokenizer.save_pretrained(folder)
    return tokenizer


def save_model(folder, kind, **settings):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **_COMMON | SETTINGS.get(kind, {}) | settings)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    model.save_pretrained(folder)
    return model


def greedy(model, tokens, count):
    """What transformers generates, by its own cache."""
    made = model.generate(torch.tensor([tokens]), max_new_tokens=count, do_sample=False)
    return made[0, len(tokens) :].tolist()


def changed(program, **changes):
    """The same program, with other Contents."""
    bundle = read_bundle(program._loaded.file)
    contents = replace(Contents.read(bundle.attachments), **changes)
    return from_bundle(replace(bundle, attachments=contents.attachments()))
