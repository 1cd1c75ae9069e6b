"""Seeded models of sentence-transformers, with small tokenizers of three kinds."""

import random
import string

import numpy as np
import torch
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.base.modules import Dense, Normalize, Transformer
from sentence_transformers.sentence_transformer.modules import Pooling
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from llm.small_models import END, byte_tokenizer

LIMIT = 81  # more than a batch takes, and odd, so that a pair cannot share it evenly
WIDTH = 32
_SPECIAL = {"cls_token": "<s>", "pad_token": "<pad>", "sep_token": "</s>", "unk_token": "<unk>"}
_WORDS = "the of and to in is that it for was on with as at by".split()

# Weights this large make each token's vector depend on the others.
_COMMON = {
    "vocab_size": 258,
    "hidden_size": WIDTH,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "intermediate_size": 64,
    "max_position_embeddings": 128,
    "initializer_range": 0.3,
    "pad_token_id": 1,
    "bos_token_id": 0,
    "eos_token_id": 2,
}
_SETTINGS = {
    "modernbert": {
        "num_hidden_layers": 2,
        "local_attention": 16,
        "global_attn_every_n_layers": 2,
        "cls_token_id": 0,
        "sep_token_id": 2,
    },
    "t5": {"d_kv": 16, "d_ff": 64},
    "qwen3": {"num_key_value_heads": 1, "head_dim": 16},
}


def word_pieces(has_types=True, **options):
    """It knows no capitals."""
    letters = string.ascii_lowercase + string.digits + string.punctuation
    names = [*_SPECIAL.values(), *_WORDS, *letters, *(f"##{x}" for x in letters)]
    vocabulary = {name: i for i, name in enumerate(names)}
    tokenizer = Tokenizer(models.WordPiece(vocabulary, unk_token="<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    pair = "<s> $A </s> $B:1 </s>:1" if has_types else "<s> $A </s> </s> $B </s>"
    tokenizer.post_processor = processors.TemplateProcessing(
        "<s> $A </s>", pair, [("<s>", 0), ("</s>", 2)]
    )
    inputs = ["input_ids", "attention_mask", *["token_type_ids"] * has_types]
    return _wrapped(tokenizer, model_input_names=inputs, **_SPECIAL | options)


def plain_bytes(**options):
    """It adds no token, so an empty text has none."""
    return _wrapped(byte_tokenizer(), eos_token=END, pad_token=END, **options)


def _wrapped(tokenizer, model_max_length=LIMIT, **options):
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, model_max_length=model_max_length, **options
    )


def save_network(folder, kind, tokenizer, loader=transformers.AutoModelForTextEncoding, **settings):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **_COMMON | _SETTINGS.get(kind, {}) | settings)
    is_known = loader is not transformers.AutoModelForTextEncoding or kind == "t5"
    (loader if is_known else transformers.AutoModel).from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def embedder(network, pooling="mean", *, include_prompt=True, head=False, lowers=False, **options):
    modules = [
        Transformer(network, do_lower_case=lowers),
        Pooling(WIDTH, pooling, include_prompt=include_prompt),
    ]
    if head:
        modules += [Dense(modules[1].get_embedding_dimension(), 24), Normalize()]
    return SentenceTransformer(modules=modules, device="cpu", **options)


def cross_encoder(folder, kind, tokenizer, labels=1, **options):
    loader = transformers.AutoModelForSequenceClassification
    network = save_network(folder, kind, tokenizer, loader, num_labels=labels)
    return CrossEncoder(network, device="cpu", **options)


def saved(model, folder):
    model.save(str(folder), create_model_card=False)
    return folder


def sentences(count, most_words=30, seed=0):
    draw = random.Random(seed)
    words = [*_WORDS, "The", "Ox", "3.5", "é", "(a)"]
    return [" ".join(draw.choices(words, k=draw.randint(0, most_words))) for _ in range(count)]


def assert_alike(got, want):
    np.testing.assert_allclose(got, want, atol=2e-5, rtol=1e-4)
