import numpy as np
import openai
import pytest
from server.serving import ask, refusal, serving

from castiron._server.models import load_model

TEXTS = [f"text {number} " + "of it " * (number % 7) for number in range(40)]


@pytest.fixture(scope="module")
def served(bert, reranker):
    with serving(
        {"bert": load_model(bert.file, 1), "cross": load_model(reranker.file, 1)}
    ) as server:
        yield server


@pytest.mark.parametrize("form", [{}, {"encoding_format": "float"}])  # the client asks for base64
def test_embeddings_are_the_models_own(served, bert, form):
    def embed(texts, **options):
        made = served.client.embeddings.create(model="bert", input=texts, **form, **options)
        assert [x.index for x in made.data] == list(range(len(made.data)))
        return np.array([x.embedding for x in made.data]), made.usage.prompt_tokens

    want, ids = bert.theirs.encode(TEXTS), bert.ours.tokenize(TEXTS)
    for texts, count in [(TEXTS, 40), (ids, 40), (TEXTS[0], 1), (ids[0], 1)]:
        vectors, tokens = embed(texts)
        np.testing.assert_allclose(vectors, want[:count], atol=1e-5)
        assert tokens == sum(map(len, ids[:count]))
    short = bert.theirs.encode(
        TEXTS, prompt_name="query", truncate_dim=8, normalize_embeddings=True
    )
    vectors, _ = embed(TEXTS, dimensions=8, extra_body={"prompt_name": "query"})
    np.testing.assert_allclose(vectors, short, atol=1e-5)


@pytest.mark.parametrize(
    "fields",
    [
        {"input": []},
        {"input": [-1]},
        {"input": ["a"] * 2049},
        {"dimensions": 25},
        {"model": "cross"},
    ],
)
def test_what_cannot_be_embedded_is_refused(served, fields):
    with pytest.raises(openai.BadRequestError):
        served.client.embeddings.create(**{"model": "bert", "input": "a"} | fields)


def test_both_kinds_of_model_rerank(served, bert, reranker):
    for name, model in (("bert", bert.ours), ("cross", reranker.ours)):
        body = {"model": name, "query": "it", "documents": TEXTS, "top_n": 35}
        found = served.client.post(
            "/rerank", body=body | {"return_documents": True}, cast_to=object
        )
        want = model.rank("it", TEXTS, top_k=35)
        results = found["results"]
        assert [x["document"]["text"] for x in results] == [TEXTS[x["index"]] for x in results]
        scores = {x["index"]: x["relevance_score"] for x in results}
        assert scores == pytest.approx({x["corpus_id"]: x["score"] for x in want}, abs=1e-5)
        assert list(scores.values()) == sorted(scores.values(), reverse=True)
    assert refusal(ask(served.port, "/v1/rerank", body | {"documents": []}))[0] == 400
