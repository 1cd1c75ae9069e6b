"""The classes that `castiron.llm.load` gives for such files."""

import itertools
import numbers
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from castiron._format.reader import read_attachments
from castiron._runtime.program import Program
from castiron._support.distribution import require
from castiron._support.errors import InputError, LoadError
from castiron.llm._embedding.batches import Batches
from castiron.llm._embedding.contents import EmbeddingContents
from castiron.llm._embedding.tokens import TextTokenizer, Tokens
from castiron.llm._text import check_encoding

Texts = str | Iterable[str | Sequence[int]]
Pairs = Iterable[str] | Iterable[Sequence[str]]
Ranking = list[dict[str, Any]]

_TEXTS_AT_ONCE = 8192  # their tokens take far more memory than they do


class _Model:
    def __init__(self, program: Program, is_cross_encoder: bool) -> None:
        contents = EmbeddingContents.read(read_attachments(program._loaded.file))
        if contents is None or contents.is_cross_encoder != is_cross_encoder:
            raise LoadError(
                f"this is not {'a cross-encoder' if is_cross_encoder else 'an embedding model'}. "
                "Make one with `castiron compile hf:OWNER/NAME`, or from a model's folder"
            )
        self._contents, self._tokenizer = contents, tokenizer_for(contents)
        self._batches = Batches(program, contents.padding_token)

    @property
    def max_tokens(self) -> int:
        """The most that it reads of a text or a pair, with the prompt and the special tokens."""
        return self._contents.max_tokens

    @property
    def prompts(self) -> dict[str, str]:
        """The model's own, by name."""
        return dict(self._contents.prompts)

    def _prompt(self, prompt: str | None, name: str | None) -> str:
        if prompt is not None and name is not None:
            raise InputError("give a prompt or a prompt_name, not both")
        if prompt is not None:
            return _checked_text(prompt, "the prompt")
        if name is None:
            return self._contents.default_prompt
        if not isinstance(name, str) or name not in self._contents.prompts:
            known = ", ".join(map(repr, self._contents.prompts)) or "none"
            raise InputError(f"there is no prompt named {name!r}; the model has {known}")
        return self._contents.prompts[name]

    def _run(self, items: list[Any], tokens: Callable[[list[Any]], list[Tokens]]) -> np.ndarray:
        results = np.empty((len(items), self._batches.width), np.float32)
        for start in range(0, len(items), _TEXTS_AT_ONCE):
            some = slice(start, start + _TEXTS_AT_ONCE)
            results[some] = self._batches.run(tokens(items[some]))
        return results


class EmbeddingModel(_Model):
    """Gives the answers of sentence-transformers' `SentenceTransformer`."""

    __module__ = "castiron.llm"

    def __init__(self, program: Program) -> None:
        super().__init__(program, is_cross_encoder=False)

    @property
    def dimensions(self) -> int:
        return min(self._contents.dimensions or self._batches.width, self._batches.width)

    def embed(
        self,
        texts: Texts,
        *,
        prompt: str | None = None,
        prompt_name: str | None = None,
        normalize: bool = False,
        dimensions: int | None = None,
    ) -> np.ndarray:
        """A row of float32 for each text, or one vector for one string.

        `prompt`, or the model's prompt of that name, goes before each text. A text is cut to
        `max_tokens`. In place of a text there may be the ids that `tokenize` gives. `dimensions`
        keeps the first values of each vector, and `normalize` then scales it to a length of 1.
        """
        chosen, width = self._prompt(prompt, prompt_name), self._batches.width
        if dimensions is not None and not (_is_integer(dimensions) and 1 <= dimensions <= width):
            raise InputError(f"dimensions must be an integer from 1 to {width}, got {dimensions!r}")
        vectors = self._run(self._checked(texts), lambda some: self._tokens(some, chosen))
        vectors = np.ascontiguousarray(vectors[:, : dimensions or self.dimensions])
        vectors = _normalised(vectors) if normalize else vectors
        return vectors[0] if isinstance(texts, str) else vectors

    def tokenize(
        self, texts: Texts, *, prompt: str | None = None, prompt_name: str | None = None
    ) -> list[list[int]]:
        """The ids that `embed` reads, in a list for each text."""
        return [
            x.ids for x in self._tokens(self._checked(texts), self._prompt(prompt, prompt_name))
        ]

    def rank(
        self,
        query: str,
        texts: Iterable[str],
        *,
        top_k: int | None = None,
        return_documents: bool = False,
    ) -> Ranking:
        """As `Reranker.rank`, by the model's measure of similarity.

        The query and the texts get the model's prompts named `query` and `document`.
        """
        listed, prompts = _checked_ranking(query, texts, top_k), self._contents.prompts
        wanted = self.embed(query, prompt=prompts.get("query"))
        vectors = self.embed(listed, prompt=prompts.get("document"))
        match self._contents.similarity:
            case "dot":
                scores = vectors @ wanted
            case "euclidean":
                scores = -np.linalg.norm(vectors - wanted, axis=1)
            case "manhattan":
                scores = -np.linalg.norm(vectors - wanted, 1, axis=1)
            case _:
                scores = _normalised(vectors) @ _normalised(wanted)
        return _ranking(scores, listed if return_documents else None, top_k)

    def _tokens(self, items: list[Any], prompt: str) -> list[Tokens]:
        made = iter(self._tokenizer.texts([x for x in items if isinstance(x, str)], prompt))
        return [
            next(made) if isinstance(x, str) else self._tokenizer.given(x, prompt) for x in items
        ]

    def _checked(self, texts: Texts) -> list[str | list[int]]:
        return [
            self._checked_ids(x, f"text {i}") if _is_list(x) else _checked_text(x, f"text {i}")
            for i, x in enumerate(_listed(texts, "texts"))
        ]

    def _checked_ids(self, given: Iterable[Any], what: str) -> list[int]:
        ids = list(itertools.islice(given, self.max_tokens + 1))
        if len(ids) > self.max_tokens:
            raise InputError(f"{what} has more ids than the {self.max_tokens} that the model reads")
        count = self._contents.vocabulary
        if not all(_is_integer(x) and 0 <= x < count for x in ids):
            raise InputError(f"{what} must be a string, or a list of ids from 0 to {count - 1}")
        return list(map(int, ids))


class Reranker(_Model):
    """Gives the answers of sentence-transformers' `CrossEncoder`."""

    __module__ = "castiron.llm"

    def __init__(self, program: Program) -> None:
        super().__init__(program, is_cross_encoder=True)

    def rank(
        self,
        query: str,
        texts: Iterable[str],
        *,
        top_k: int | None = None,
        return_documents: bool = False,
        prompt: str | None = None,
        prompt_name: str | None = None,
    ) -> Ranking:
        """`{"corpus_id": index, "score": score}` for the `top_k` best texts, the best first.

        With `return_documents`, each has its `text` too.
        """
        if (labels := self._batches.width) != 1:
            raise InputError(f"the model gives {labels} scores, and rank needs one: use predict")
        listed = _checked_ranking(query, texts, top_k)
        scores = self.predict([(query, x) for x in listed], prompt=prompt, prompt_name=prompt_name)
        return _ranking(scores, listed if return_documents else None, top_k)

    def predict(
        self, pairs: Pairs, *, prompt: str | None = None, prompt_name: str | None = None
    ) -> np.ndarray:
        """A score for each pair of texts, or a row of them if the model has several labels.

        `prompt`, or the model's prompt of that name, goes before the first of each pair.
        """
        chosen, (listed, is_one) = self._prompt(prompt, prompt_name), _checked_pairs(pairs)
        scores = self._run(listed, lambda some: self._tokenizer.pairs(some, chosen))
        scores = scores[:, 0] if self._batches.width == 1 else scores
        return scores[0] if is_one else scores

    def tokenize(
        self, pairs: Pairs, *, prompt: str | None = None, prompt_name: str | None = None
    ) -> list[list[int]]:
        """The ids that `predict` reads, in a list for each pair."""
        chosen = self._prompt(prompt, prompt_name)
        return [x.ids for x in self._tokenizer.pairs(_checked_pairs(pairs)[0], chosen)]


def tokenizer_for(contents: EmbeddingContents) -> TextTokenizer:
    if not contents.chat:
        return TextTokenizer(contents)
    require("A chat template", "llm", "jinja2", error=LoadError)
    from castiron.llm._embedding.chat_tokens import ChatTokenizer  # it imports Jinja

    return ChatTokenizer(contents)


def _ranking(scores: np.ndarray, texts: list[str] | None, top_k: int | None) -> Ranking:
    best = np.argsort(-scores, kind="stable")[:top_k].tolist()
    return [
        {"corpus_id": i, "score": float(scores[i])} | ({"text": texts[i]} if texts else {})
        for i in best
    ]


def _normalised(vectors: np.ndarray) -> np.ndarray:
    return np.asarray(vectors / np.linalg.norm(vectors, axis=-1, keepdims=True).clip(1e-12))


def _checked_ranking(query: object, texts: object, top_k: Any) -> list[str]:
    _checked_text(query, "the query")
    if top_k is not None and not (_is_integer(top_k) and top_k >= 0):
        raise InputError(f"top_k must be None or an integer from 0 up, got {top_k!r}")
    return [_checked_text(x, f"text {i}") for i, x in enumerate(_listed(texts, "texts"))]


def _checked_pairs(pairs: object) -> tuple[list[tuple[str, str]], bool]:
    """And whether they were one pair alone."""
    listed, checked = _listed(pairs, "pairs"), []
    is_one = bool(listed) and isinstance(listed[0], str)
    for i, pair in enumerate([listed] if is_one else listed):
        if not _is_list(pair) or len(texts := list(itertools.islice(pair, 3))) != 2:
            raise InputError(f"pair {i} must be two strings, as in (query, text)")
        first, second = (_checked_text(x, f"a text of pair {i}") for x in texts)
        checked.append((first, second))
    return checked, is_one


def _checked_text(text: object, what: str) -> str:
    if not isinstance(text, str):
        raise InputError(f"{what} must be a string, got {type(text).__name__}")
    check_encoding(text, what)
    return text


def _listed(given: Any, what: str) -> list[Any]:
    if not (isinstance(given, str) or _is_list(given)):
        raise InputError(f"{what} must be a list, got {type(given).__name__}")
    return [given] if isinstance(given, str) else list(given)


def _is_list(given: object) -> bool:
    is_other = (
        isinstance(given, str | bytes | bytearray | Mapping) or getattr(given, "ndim", 1) == 0
    )
    return isinstance(given, Iterable) and not is_other


def _is_integer(given: object) -> bool:
    return isinstance(given, numbers.Integral) and not isinstance(given, bool)
