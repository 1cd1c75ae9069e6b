"""A compiled model gives sentence-transformers' answers."""

import io
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import castiron
import castiron.llm
from castiron._cli import main
from castiron._runtime.program import Program
from llm.embedding.small_models import LIMIT, assert_alike, sentences

TEXTS = [*sentences(120), *sentences(6, 90, seed=1), "", "  ", "to <pad> the </s>", *["of it"] * 40]


@pytest.mark.parametrize(
    "options", [{}, {"prompt": ""}, {"prompt": "By "}, {"prompt_name": "query"}]
)
def test_embeddings_are_the_librarys(bert, options):
    got = bert.ours.embed(TEXTS, **options)
    assert got.dtype == np.float32
    assert_alike(got, bert.theirs.encode(TEXTS, **options))


def test_vectors_are_cut_before_they_are_normalised(bert):
    want = bert.theirs.encode(TEXTS[:5], truncate_dim=7, normalize_embeddings=True)
    assert_alike(bert.ours.embed(TEXTS[:5], dimensions=7, normalize=True), want)


def test_one_text_no_texts_and_any_iterable(bert):
    model = bert.ours
    assert model.embed("the ox").shape == (model.dimensions,) == (24,)
    assert model.embed([]).shape == (0, 24) and model.rank("a", []) == []
    want = model.embed(TEXTS[:3])
    for texts in (iter(TEXTS[:3]), np.array(TEXTS[:3]), [*model.tokenize(TEXTS[:2]), TEXTS[2]]):
        assert np.array_equal(model.embed(texts), want)


def test_no_token_is_padding(bert, monkeypatch):
    sizes, call = [], Program.__call__
    monkeypatch.setattr(Program, "__call__", lambda *x: sizes.append(x[1].size) or call(*x))
    bert.ours.embed(TEXTS)
    assert sum(sizes) == sum(map(len, bert.ours.tokenize(TEXTS))) and len(sizes) < len(TEXTS) / 2


def test_an_answer_depends_on_neither_neighbours_nor_threads(bert):
    want = castiron.llm.load(bert.file, threads=1).embed(TEXTS)
    assert_alike([bert.ours.embed(text) for text in TEXTS], want)
    with ThreadPoolExecutor(4) as pool:
        assert all(np.array_equal(x, want) for x in pool.map(bert.ours.embed, [TEXTS] * 8))


def test_an_embedding_model_ranks_by_its_similarity(bert):
    theirs, texts = bert.theirs, sentences(9, seed=2)
    want = theirs.similarity(theirs.encode_query("the ox"), theirs.encode_document(texts))[0]
    got = bert.ours.rank("the ox", texts, top_k=4)
    assert [x["corpus_id"] for x in got] == want.argsort(descending=True)[:4].tolist()
    assert_alike([x["score"] for x in got], want.sort(descending=True).values[:4])


def test_a_cross_encoder_scores_and_ranks(reranker):
    ours, theirs = reranker.ours, reranker.theirs
    pairs = list(zip(TEXTS, sentences(len(TEXTS), 60, seed=3), strict=True))
    assert_alike(ours.predict(pairs), theirs.predict(pairs))
    assert_alike(ours.predict(pairs[0], prompt="to "), theirs.predict(pairs[0], prompt="to "))
    assert ours.predict([]).shape == (0,) and ours.predict(pairs[0]).shape == ()
    options = {"top_k": 5, "return_documents": True}
    want = theirs.rank("the ox", TEXTS[:9], **options)
    want = [x | {"score": pytest.approx(x["score"], abs=1e-5)} for x in want]
    assert ours.rank("the ox", TEXTS[:9], **options) == want


@pytest.mark.parametrize(
    ("texts", "options", "message"),
    [
        (["a", "b\ud800"], {}, "text 1 is not valid UTF-8 at character 1"),
        (["a", None], {}, "text 1 must be a string, got NoneType"),
        ([b"a"], {}, "text 0 must be a string, got bytes"),
        (None, {}, "texts must be a list"),
        ([[0, 258]], {}, "ids from 0 to 257"),
        ([("a", "b")], {}, "text 0 must be a string, or a list of ids"),
        ([[0] * (LIMIT + 1)], {}, f"more ids than the {LIMIT}"),
        ("a", {"prompt_name": "other"}, "no prompt named 'other'; the model has 'query'"),
        ("a", {"prompt": "a", "prompt_name": "query"}, "not both"),
        ("a", {"dimensions": 25}, "from 1 to 24"),
        ("a", {"dimensions": 0}, "from 1 to 24"),
    ],
)
def test_bad_texts_are_refused(bert, texts, options, message):
    with pytest.raises(castiron.InputError, match=message):
        bert.ours.embed(texts, **options)


def test_bad_pairs_are_refused(reranker):
    for call, message in {
        lambda: reranker.ours.predict([("a", "b", "c")]): "pair 0 must be two strings",
        lambda: reranker.ours.predict("ab"): "pair 0 must be two strings",
        lambda: reranker.ours.rank("\udc80", ["a"]): "the query is not valid UTF-8",
        lambda: reranker.ours.rank("a", ["a"], top_k=-1): "top_k must be",
    }.items():
        with pytest.raises(castiron.InputError, match=message):
            call()
    with pytest.raises(castiron.LoadError, match="not an embedding model"):
        castiron.llm.EmbeddingModel(castiron.load(reranker.file))


def test_running_imports_no_torch(bert):
    script = (
        "import sys, castiron.llm; castiron.llm.load(sys.argv[1]).embed('a');"
        "sys.exit(bool({'torch', 'transformers'} & sys.modules.keys()))"
    )
    subprocess.run([sys.executable, "-c", script, bert.file], check=True)


def test_the_commands(bert, reranker, tmp_path, capsys, monkeypatch):
    def said(*words, status=0):
        assert main(list(map(str, words))) == status
        return capsys.readouterr()[status]

    texts = ["the ox", "", "of it"]
    (lines := tmp_path / "texts.txt").write_bytes(b"\xef\xbb\xbfthe ox\r\n\rof it\n")
    said("embed", bert.file, "--lines", lines, "-o", tmp_path / "out.npy")
    assert np.array_equal(np.load(tmp_path / "out.npy"), want := bert.ours.embed(texts))
    printed = said("embed", bert.file, "--threads", 1, *texts).splitlines()
    assert np.array_equal(np.float32(list(map(json.loads, printed))), want)

    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(lines.read_bytes())))
    ranking = reranker.ours.rank("it", texts, return_documents=True)
    assert json.loads(said("rank", reranker.file, "--query", "it", "--json")) == ranking
    best = said("rank", reranker.file, "--query", "it", "--top-k", 1, *texts)
    assert best == f"{ranking[0]['score']:8.4f}  {ranking[0]['text']}\n"

    lines.write_bytes(b"a\n\xff")
    assert "line 2 of" in said("embed", bert.file, "--lines", lines, status=1)
    assert "writes a .npy" in said("embed", bert.file, "a", "-o", tmp_path / "a.json", status=1)
    assert "not an embedding model" in said("embed", reranker.file, "a", status=1)
    assert "generates no text" in said("generate", bert.file, "--prompt", "a", status=1)
