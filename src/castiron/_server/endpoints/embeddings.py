"""`/v1/embeddings`, and `/v1/rerank` in the form that Cohere's and Jina's clients send."""

import base64
import json
from collections.abc import Iterator
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field
from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from castiron._server.errors import ApiError
from castiron._server.models import admit
from castiron._server.parameters import List, Parameters, Texts, listed_texts, read_parameters
from castiron.llm import EmbeddingModel, Reranker

_MOST_TEXTS = 2048
_STEP = 32  # texts between one look for the client and the next


class Embedding(Parameters):
    model: str | None = None
    input: Texts
    dimensions: Annotated[int, Field(ge=1)] | None = None
    encoding_format: Literal["float", "base64"] = "float"
    prompt_name: str | None = None
    user: str | None = None  # a label, which changes no answer


class Ranking(Parameters):
    model: str | None = None
    query: str
    documents: Annotated[List[str], Field(min_length=1, max_length=_MOST_TEXTS)]
    top_n: Annotated[int, Field(ge=1)] | None = None
    return_documents: bool = False


async def embed(request: Request) -> Response:
    given = await read_parameters(request, Embedding)
    if len(texts := listed_texts(given.input)) > _MOST_TEXTS:
        raise ApiError(400, f"input has more than {_MOST_TEXTS} texts", "input")
    name, model, ticket = admit(request, given.model, EmbeddingModel)
    rows, count = [""] * len(texts), 0
    async for index, tokens, row in ticket.run([_embedded(model, texts, given)]):
        rows[index], count = row, count + tokens
    rest = {"model": name, "usage": {"prompt_tokens": count, "total_tokens": count}}
    text = f'{{"object":"list","data":[{",".join(rows)}],{json.dumps(rest)[1:]}'
    return Response(text, media_type="application/json")


async def rerank(request: Request) -> Response:
    given = await read_parameters(request, Ranking)
    name, model, ticket = admit(request, given.model, Reranker | EmbeddingModel)
    results = [each async for each in ticket.run([_scored(model, given)])]
    results.sort(key=lambda each: (-each["relevance_score"], each["index"]))
    return JSONResponse({"model": name, "results": results[: given.top_n]})


def _embedded(
    model: EmbeddingModel, texts: list[str | list[int]], given: Embedding
) -> Iterator[tuple[int, int, str]]:
    """Each text's index, count of tokens, and JSON, which would hold up the event loop."""
    ids = model.tokenize(texts, prompt_name=given.prompt_name)
    order = sorted(range(len(ids)), key=lambda i: len(ids[i]))  # those of a length run together
    for start in range(0, len(order), _STEP):
        some = order[start : start + _STEP]
        vectors = model.embed(
            [ids[i] for i in some],
            prompt_name=given.prompt_name,
            dimensions=given.dimensions,
            normalize=given.dimensions is not None,
        )
        for index, vector in zip(some, vectors, strict=True):
            encoded = _encoded(vector, given.encoding_format)
            row = {"object": "embedding", "index": index, "embedding": encoded}
            yield index, len(ids[index]), json.dumps(row, separators=(",", ":"), allow_nan=False)


def _encoded(vector: np.ndarray, form: str) -> Any:
    if form == "float":
        return vector.tolist()
    return base64.b64encode(vector.astype("<f4").tobytes()).decode()


def _scored(model: Reranker | EmbeddingModel, given: Ranking) -> Iterator[dict[str, Any]]:
    for start in range(0, len(given.documents), _STEP):
        for found in model.rank(given.query, given.documents[start : start + _STEP]):
            index = start + found["corpus_id"]
            shown = {"document": {"text": given.documents[index]}} if given.return_documents else {}
            yield {"index": index, "relevance_score": found["score"], **shown}
