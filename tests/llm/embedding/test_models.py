"""Several architectures go through the one compiler, and other models are refused."""

import json

import numpy as np
import pytest
import torch
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer.modules import StaticEmbedding

import castiron
from castiron._frontends.hub.repository import hub_kind
from castiron._support.hub import HubKind
from castiron.llm import EmbeddingModel, Reranker
from llm.embedding.small_models import (
    assert_alike,
    cross_encoder,
    embedder,
    plain_bytes,
    save_network,
    saved,
    sentences,
    word_pieces,
)
from llm.embedding.test_tokens import PAIR_TEMPLATE

TEXTS = ["", "a", "to <pad> it", *sentences(40), *sentences(5, 90, seed=1)]


def refusal(source, **options):
    with pytest.raises(castiron.CompileError) as raised:
        castiron.compile(source, **options)
    return str(raised.value)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "pooling"),
    [
        ("mpnet", ("cls", "max")),
        ("xlm-roberta", "weightedmean"),
        ("modernbert", "cls"),
        ("t5", "mean_sqrt_len_tokens"),
        ("qwen3", "lasttoken"),
    ],
)
def test_an_architecture(kind, pooling, tmp_path):
    tokenizer = plain_bytes(padding_side="left") if kind == "qwen3" else word_pieces(False)
    theirs = embedder(save_network(tmp_path, kind, tokenizer), pooling, truncate_dim=30)
    ours = EmbeddingModel(castiron.compile(saved(theirs, tmp_path / "model")))
    # One batch, since the library cannot run one whose texts have no tokens.
    assert_alike(ours.embed(TEXTS), theirs.encode(TEXTS, batch_size=len(TEXTS)))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["xlm-roberta", "qwen3"])
def test_a_cross_encoder(kind, tmp_path):
    if kind == "qwen3":
        (tokenizer := plain_bytes(chat_template=PAIR_TEMPLATE)).add_tokens(["yes", "no"])
        loader = transformers.AutoModelForCausalLM
        theirs = CrossEncoder(save_network(tmp_path, kind, tokenizer, loader, vocab_size=260))
    else:
        theirs = cross_encoder(tmp_path, kind, word_pieces(False), 3, activation_fn=torch.nn.Tanh())
    ours = Reranker(castiron.compile(saved(theirs, tmp_path / "model")))
    pairs = list(zip(TEXTS, TEXTS[::-1], strict=True))
    assert_alike(ours.predict(pairs), theirs.predict(pairs))


@pytest.mark.slow
def test_a_trained_model_in_int8(tmp_path):
    name = "sentence-transformers/all-MiniLM-L6-v2"
    castiron.compile(f"hf:{name}", quantize="int8").save(file := tmp_path / "model.iron")
    theirs = SentenceTransformer(name, device="cpu")
    assert file.stat().st_size < 1.1 * sum(x.numel() for x in theirs.parameters())
    assert np.sum(castiron.llm.load(file).embed(TEXTS) * theirs.encode(TEXTS), 1).min() > 0.99


def test_kinds(tmp_path):
    def kind(name, **settings):
        transformers.BertConfig(architectures=[name], **settings).save_pretrained(tmp_path)
        return hub_kind(tmp_path)

    assert kind("BertModel") is HubKind.EMBEDDING
    assert kind("BertForSequenceClassification", num_labels=1) is HubKind.RERANKING
    (tmp_path / "modules.json").write_text("[]")
    assert kind("BertForMaskedLM") is HubKind.EMBEDDING
    assert "Cannot read the model" in refusal(tmp_path)
    settings = tmp_path / "config_sentence_transformers.json"
    settings.write_text(json.dumps({"model_type": "SparseEncoder"}))
    assert "is a SparseEncoder" in refusal(tmp_path)
    settings.write_text("[")
    assert "Cannot read the config_sentence_transformers.json" in refusal(tmp_path)


def test_what_it_cannot_repeat_is_refused(tmp_path):
    network = save_network(tmp_path / "network", "bert", word_pieces())
    padded = embedder(network)
    padded[0].processing_kwargs = {"text": {"add_special_tokens": False}}
    assert "makes its tokens in a way" in refusal(saved(padded, tmp_path / "padded"))
    weighted = embedder(network, "weightedmean", include_prompt=False)
    assert "give other answers" in refusal(saved(weighted, tmp_path / "weighted"))
    static = SentenceTransformer(modules=[StaticEmbedding(word_pieces(), embedding_dim=8)])
    assert "first module is a StaticEmbedding" in refusal(saved(static, tmp_path / "static"))


def test_a_models_own_code_is_not_run(tmp_path):
    (tmp_path / "own.py").write_text("raise SystemExit")
    module = {"idx": 0, "name": "0", "path": "", "type": "own.Module"}
    (tmp_path / "modules.json").write_text(json.dumps([module]))
    assert "not part of Sentence Transformers" in refusal(tmp_path)


def test_missing_files_are_refused(tmp_path):
    save_network(tmp_path, "bert", word_pieces())
    config = json.loads((tmp_path / "config.json").read_text())
    changes = {"architectures": ["BertForSequenceClassification"], "id2label": {"0": "score"}}
    (tmp_path / "config.json").write_text(json.dumps(config | changes))
    assert "lack classifier.bias" in refusal(tmp_path)
    for file in tmp_path.glob("tokenizer*"):
        file.unlink()
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert "has no tokenizer" in refusal(tmp_path)


def test_wrong_options_are_refused(tmp_path):
    save_network(tmp_path, "bert", word_pieces())
    assert "takes no args" in refusal(tmp_path, cache="float16")
    assert "with no calibration" in refusal(tmp_path, quantize="int8", calibration=[(np.ones(1),)])
    assert "context must be at least 8" in refusal(tmp_path, context=2)
